/* Converts between UTF-8, the encoding of Kafka messages, and the database encoding. */
#pragma once

#include "util/message.h"

#define REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

/*
 * Converts bytes to a palloc'd string in the database encoding. Invalid and unconvertible
 * characters are replaced instead of raising an error.
 */
char *convert_from_utf8_lossy(Bytes bytes);

/* Convert text to UTF-8. The result points to text itself if no conversion is needed. */
Bytes convert_to_utf8(const char *text, int text_length);
Bytes convert_cstring_to_utf8(const char *text);
