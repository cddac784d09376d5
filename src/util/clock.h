/*
 * Clocks. Every timeout, deadline and age uses the monotonic clock, because the wall clock can be
 * stepped. The wall clock is only for event times, Kafka's timestamps and display.
 */
#pragma once

#include <time.h>

#include "utils/timestamp.h"

#define UNIX_EPOCH_USECS ((int64) (UNIX_EPOCH_JDATE - POSTGRES_EPOCH_JDATE) * USECS_PER_DAY)

/*
 * Microseconds on CLOCK_MONOTONIC, which all processes of the server share. Zero is at least a year
 * in the past, so a field that was never set has expired.
 */
typedef int64 MonotonicTime;

static inline MonotonicTime
get_monotonic_time(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec + SECS_PER_YEAR) * USECS_PER_SEC + now.tv_nsec / 1000;
}

static inline MonotonicTime
get_deadline(int64 timeout_ms)
{
    return get_monotonic_time() + timeout_ms * 1000;
}

static inline bool
is_deadline_reached(MonotonicTime deadline)
{
    return get_monotonic_time() >= deadline;
}

static inline bool
is_older_than(MonotonicTime time, int64 age_ms)
{
    return time < get_deadline(-age_ms);
}

static inline long
get_elapsed_ms(MonotonicTime start_time)
{
    return (get_monotonic_time() - start_time) / 1000;
}

/* Returns the time until deadline, rounded up, or 0 once deadline is reached. */
static inline long
get_remaining_ms(MonotonicTime deadline)
{
    int64 remaining_us = deadline - get_monotonic_time();

    return remaining_us > 0 ? (remaining_us + 999) / 1000 : 0;
}

/* Returns the wall-clock time with the same age as time, for display, or 0 if time is 0. */
static inline TimestampTz
convert_monotonic_time(MonotonicTime time)
{
    return time == 0 ? 0 : time - get_monotonic_time() + GetCurrentTimestamp();
}

/* Rounds dividend down to a multiple of divisor, also if dividend is negative. */
static inline int64
round_down_to_multiple(int64 dividend, int64 divisor)
{
    return dividend - (dividend % divisor + divisor) % divisor;
}

/* Returns milliseconds since the Unix epoch, rounded down. */
static inline int64
convert_to_kafka_timestamp(TimestampTz timestamp)
{
    return round_down_to_multiple(timestamp, 1000) / 1000 - UNIX_EPOCH_USECS / 1000;
}

/* Returns false if epoch_ms is negative (no timestamp), or out of range for timestamptz. */
static inline bool
convert_kafka_timestamp(int64 epoch_ms, TimestampTz *timestamp)
{
    if (epoch_ms < 0 || epoch_ms > PG_INT64_MAX / 1000)
        return false;
    *timestamp = epoch_ms * 1000 + UNIX_EPOCH_USECS;
    return IS_VALID_TIMESTAMP(*timestamp);
}
