/* Typed SQL values: parameters of catalog queries, and arguments and results of SQL functions. */
#pragma once

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "util/clock.h"
#include "util/message.h"

typedef struct Arg
{
    Oid type;
    Datum value;
    bool is_null;
} Arg;

/* Expands to the count and the array of its arguments. */
#define ARGS(...)                                                                                  \
    lengthof(((Arg[]) {__VA_ARGS__})), (Arg[])                                                     \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }

/* Returns a null value if text is NULL. */
static inline Arg
make_text_arg(const char *text)
{
    return (Arg) {TEXTOID, text ? CStringGetTextDatum(text) : 0, text == NULL};
}

static inline Arg
make_int32_arg(int32 integer_value)
{
    return (Arg) {INT4OID, Int32GetDatum(integer_value)};
}

static inline Arg
make_int64_arg(int64 integer_value)
{
    return (Arg) {INT8OID, Int64GetDatum(integer_value)};
}

static inline Arg
make_bool_arg(bool boolean_value)
{
    return (Arg) {BOOLOID, BoolGetDatum(boolean_value)};
}

static inline Arg
make_timestamp_arg(TimestampTz timestamp)
{
    return (Arg) {TIMESTAMPTZOID, TimestampTzGetDatum(timestamp)};
}

/* Returns a null value if timestamp is 0. */
static inline Arg
make_nullable_time_arg(TimestampTz timestamp)
{
    return (Arg) {TIMESTAMPTZOID, TimestampTzGetDatum(timestamp), timestamp == 0};
}

static inline Arg
make_oid_arg(Oid oid)
{
    return (Arg) {OIDOID, ObjectIdGetDatum(oid)};
}

/* Returns a copy of arg with its null flag set to is_null. */
static inline Arg
set_null_if(bool is_null, Arg arg)
{
    return (Arg) {arg.type, arg.value, is_null};
}

/* Returns a bytea value, which is null if bytes.data is NULL. */
static inline Arg
make_bytes_arg(Bytes bytes)
{
    if (bytes.data == NULL)
        return (Arg) {BYTEAOID, 0, true};
    return (Arg) {BYTEAOID, PointerGetDatum(cstring_to_text_with_len(bytes.data, bytes.length))};
}

/* Returns a timestamptz value, which is null if the Kafka timestamp is missing or invalid. */
static inline Arg
make_kafka_time_arg(int64 epoch_ms)
{
    TimestampTz timestamp = 0;
    bool is_valid = convert_kafka_timestamp(epoch_ms, &timestamp);

    return (Arg) {TIMESTAMPTZOID, TimestampTzGetDatum(timestamp), !is_valid};
}
