/* Parses a position in a topic: a keyword, a time or offsets, as in startup_mode and seek. */
#pragma once

#include "nodes/pg_list.h"

#define START_POSITION_HINT                                                                        \
    "Use earliest-offset, latest-offset, group-offsets, a time such as 2026-03-04T05:06:07Z or 7 " \
    "days ago, or offsets such as partition:0,offset:42;partition:1,offset:300."

typedef enum StartKind
{
    START_EARLIEST,
    START_LATEST,
    START_GROUP,
    START_SKIP_MISSING, /* for seek: moves only partitions whose next records have expired */
    START_TIME,
    START_OFFSETS
} StartKind;

typedef struct StartOffset
{
    int32 partition;
    int64 offset;
} StartOffset;

typedef struct StartPosition
{
    StartKind kind;
    int64 time;    /* for START_TIME: milliseconds since the Unix epoch */
    List *offsets; /* for START_OFFSETS: a list of StartOffset */
} StartPosition;

/* Parses position_text into *start_position. Returns false if position_text is not a valid
 * position. */
bool parse_start_position(const char *position_text, StartPosition *start_position);
