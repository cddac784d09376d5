#include "postgres.h"

#include "utils/datetime.h"
#include "utils/fmgrprotos.h"

#include "util/clock.h"
#include "util/text.h"
#include "format/scalar/datetime.h"
#include "catalog/position_syntax.h"

#define MAX_DIGITS 18
#define MAX_DAYS_AGO 365000

/*
 * Parses the tokens at token_index and token_index + 1 as expected_label and a non-negative
 * integer.
 */
static bool
parse_labeled_number(List *tokens, int token_index, const char *expected_label,
                     int64 *parsed_number)
{
    const char *number_text = list_nth(tokens, token_index + 1);

    *parsed_number = strtoll(number_text, NULL, 10);
    return pg_strcasecmp(list_nth(tokens, token_index), expected_label) == 0 &&
           strlen(number_text) <= MAX_DIGITS &&
           number_text[strspn(number_text, "0123456789")] == '\0';
}

/* Parses a list such as "partition:0,offset:42;partition:1,offset:300". */
static bool
parse_offsets(const char *position_text, StartPosition *start_position)
{
    List *tokens = split_list(position_text, ":,;");

    if (tokens == NIL || list_length(tokens) % 4 != 0)
        return false;
    for (int token_index = 0; token_index < list_length(tokens); token_index += 4)
    {
        StartOffset *start_offset = palloc(sizeof(StartOffset));
        int64 partition_number;

        if (!parse_labeled_number(tokens, token_index, "partition", &partition_number) ||
            partition_number > PG_INT32_MAX ||
            !parse_labeled_number(tokens, token_index + 2, "offset", &start_offset->offset))
            return false;
        start_offset->partition = (int32) partition_number;
        start_position->offsets = lappend(start_position->offsets, start_offset);
    }
    return true;
}

/* The words of a keyword may be separated by a hyphen, an underscore or a space. */
static bool
parse_keyword(const char *position_text, StartPosition *start_position)
{
    static const EnumOption keywords[] = {{"earliest", START_EARLIEST},
                                          {"earliest-offset", START_EARLIEST},
                                          {"latest", START_LATEST},
                                          {"latest-offset", START_LATEST},
                                          {"group-offsets", START_GROUP},
                                          {"skip-missing", START_SKIP_MISSING},
                                          {0}};
    List *tokens = split_list(position_text, "-_ ");
    int start_kind;

    if (tokens == NIL || list_length(tokens) > 2)
        return false;
    position_text = list_length(tokens) == 1
                        ? linitial(tokens)
                        : psprintf("%s-%s", (char *) linitial(tokens), (char *) lsecond(tokens));
    if (!find_enum_option(keywords, position_text, &start_kind))
        return false;
    start_position->kind = start_kind;
    return true;
}

/*
 * Parses "now" or a time such as "7 days ago". A number without a unit is rejected, because
 * DecodeInterval would read it as seconds.
 */
static bool
parse_relative_time(const char *position_text, Microseconds *unix_time)
{
    char field_buffer[256];
    char *date_fields[MAXDATEFIELDS];
    int field_types[MAXDATEFIELDS];
    int field_count;
    int decoded_type;
    struct pg_itm_in interval_fields;
    Interval interval;

    if (ParseDateTime(position_text, field_buffer, sizeof field_buffer, date_fields, field_types,
                      MAXDATEFIELDS, &field_count) != 0)
        return false;
    *unix_time = GetCurrentTimestamp() - UNIX_EPOCH_USECS;
    if (field_count == 1 && strcmp(date_fields[0], "now") == 0)
        return true;
    if (field_count < 3 || strcmp(date_fields[field_count - 1], "ago") != 0 ||
        field_types[field_count - 2] == DTK_NUMBER || strchr(position_text, '-') != NULL ||
        DecodeInterval(date_fields, field_types, field_count - 1, INTERVAL_FULL_RANGE,
                       &decoded_type, &interval_fields) != 0 ||
        decoded_type != DTK_DELTA || itmin2interval(&interval_fields, &interval) != 0 ||
        interval.month * 31.0 + interval.day + (double) interval.time / USECS_PER_DAY >
            MAX_DAYS_AGO)
        return false;
    *unix_time = DatumGetTimestamp(DirectFunctionCall2(timestamp_mi_interval,
                                                       TimestampGetDatum(GetCurrentTimestamp()),
                                                       IntervalPGetDatum(&interval))) -
                 UNIX_EPOCH_USECS;
    return true;
}

bool
parse_start_position(const char *position_text, StartPosition *start_position)
{
    Microseconds microseconds = 0;

    *start_position = (StartPosition){START_OFFSETS};
    if (parse_keyword(position_text, start_position) ||
        parse_offsets(position_text, start_position))
        return true;
    if (strcmp(position_text, "0") == 0)
        microseconds = 0;
    else if (!parse_relative_time(position_text, &microseconds) &&
             datetime_parse(position_text, strlen(position_text), &microseconds) != NULL)
        return false;
    *start_position = (StartPosition){START_TIME, (int64) (Max(microseconds + 999, 0) / 1000)};
    return true;
}
