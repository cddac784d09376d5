/* Encodes the rows that are inserted into a topic table as Kafka messages. */
#pragma once

#include "executor/tuptable.h"

#include "convert/projection.h"

typedef struct Encoder Encoder;

/*
 * Allocates an encoder in the current memory context. Raises an error if the table's format or
 * envelope is read-only, or if the format cannot write the table's columns.
 */
Encoder *encoder_create(const RowFormat *format, const Connection *connection, const char *topic);

/*
 * Returns a message that is allocated in the current memory context and may point into row_slot.
 * Raises an error for a value that cannot be encoded. For Avro, it may send requests to the schema
 * registry.
 */
Message encode_row(Encoder *encoder, TupleTableSlot *row_slot);
