/* Parses numeric times and durations exactly. A double cannot represent nanoseconds since 1970. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Wide enough for any PostgreSQL date in microseconds. */
typedef __int128 Microseconds;

#define MICROSECONDS_PER_SECOND INT64_C(1000000)
#define MICROSECONDS_PER_DAY (86400 * MICROSECONDS_PER_SECOND)

/* Units of numeric times, as nanoseconds per unit. */
#define UNIT_NONE 0
#define UNIT_NANOSECONDS INT64_C(1)
#define UNIT_MICROSECONDS INT64_C(1000)
#define UNIT_MILLISECONDS INT64_C(1000000)
#define UNIT_SECONDS INT64_C(1000000000)
#define UNIT_DAYS (86400 * UNIT_SECONDS)

/*
 * Parses text as a number of units, with an optional sign, fraction and exponent, and rounds down
 * to microseconds. Very large values saturate instead of overflowing. Returns false if text is not
 * a number.
 */
bool parse_number_as_microseconds(const char *text, size_t text_length, int64_t unit_nanoseconds,
                                  Microseconds *microseconds);

/* Parses a Go duration, such as -1h30m0s or 1.5ms. Returns false if text has another syntax. */
bool parse_go_duration(const char *text, size_t text_length, Microseconds *microseconds);
