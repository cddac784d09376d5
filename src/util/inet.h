/* Converts an Address to an inet Datum. Separate from address.h, which must stay thread-safe. */
#pragma once

#include "util/address.h"

Datum make_inet_datum(const Address *address);
