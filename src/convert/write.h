/* Converts a Datum to the FieldValue, in UTF-8, that a format's encode callback expects. */
#pragma once

#include "executor/tuptable.h"
#include "fmgr.h"
#include "lib/stringinfo.h"

#include "convert/projection.h"

/* A column with its cached output functions. */
typedef struct WriteColumn
{
    const Column *column;
    Oid type; /* the base type, for a domain */
    bool is_array;
    FmgrInfo output_function;
    FmgrInfo to_json;
} WriteColumn;

WriteColumn *write_column_create(const Column *column);

/* Returns whether column is NULL in row_slot. Raises an error if that violates a NOT NULL
 * constraint. */
bool check_column_is_null(const WriteColumn *column, const TupleTableSlot *row_slot);

/*
 * Returns the value of column in row_slot, in value_encoding. The text is in the current
 * memory context or in row_slot, and has neither a terminating NUL nor space for a varlena header.
 */
FieldValue write_field_value(WriteColumn *column, const TupleTableSlot *row_slot,
                             ValueEncoding value_encoding);
