/* Converts the lines of a CSV message to records, and skips header lines. */
#include <string.h>

#include "format/csv/csv.h"

typedef struct LineMapping
{
    const int *field_indexes; /* each column's index in a line; NULL until a header is read */
    int field_count;          /* expected number of fields per line */
    bool has_read_line;       /* a non-empty line has been read */
} LineMapping;

static void
skip_raw_line(CsvReader *reader)
{
    while (reader->cursor < reader->end && *reader->cursor != '\n' && *reader->cursor != '\r')
        reader->cursor++;
    csv_read_line(reader);
}

/*
 * Skips comment and title lines, but only if a header follows, because otherwise they may be data.
 * Titles are not skipped for a single-column table, where every line would match.
 */
static void
skip_to_header(CsvReader *reader)
{
    CsvReader lookahead_reader = *reader;
    int max_title_fields = reader->decoder->layout->field_count > 1;

    while (lookahead_reader.cursor < lookahead_reader.end)
    {
        CsvReader saved_reader = lookahead_reader;

        if (*lookahead_reader.cursor == '#')
            skip_raw_line(&lookahead_reader);
        else if (csv_read_line(&lookahead_reader) != NULL)
            break;
        else if (lookahead_reader.nonempty_count > max_title_fields)
        {
            if (saved_reader.cursor > reader->cursor && csv_match_header(&lookahead_reader) != NULL)
                *reader = saved_reader;
            break;
        }
    }
    reader->fields = lookahead_reader.fields;
    reader->capacity = lookahead_reader.capacity;
}

static const char *
add_row(CsvReader *reader, const LineMapping *mapping)
{
    const Layout *layout = reader->decoder->layout;

    if (reader->field_count != mapping->field_count)
        return arena_printf(&reader->decoder->arena, "found %d fields, but the %s has %d",
                            reader->field_count, mapping->field_indexes ? "header" : "table",
                            mapping->field_count);

    Record *record = decoder_add_record(reader->decoder);

    if (record == NULL)
        return decoder_report_row_limit(reader->decoder);
    for (int i = 0; i < layout->field_count; i++)
        if (layout->fields[i].value_index != NOT_PROJECTED)
            record->values[layout->fields[i].value_index] = csv_make_value(
                reader, reader->fields[mapping->field_indexes ? mapping->field_indexes[i] : i]);
    return NULL;
}

static const char *
process_first_line(CsvReader *reader, const LineMapping *mapping)
{
    switch (reader->dialect->header)
    {
        case HEADER_MATCH:
            return "header does not contain all column names, but option \"header\" is 'match'";
        case HEADER_FIRST_LINE:
            return reader->cursor < reader->end ? NULL
                                                : "option \"header\" is true, but the only line "
                                                  "does not contain all column names";
        case HEADER_AUTO_DETECT:
            if (csv_resembles_header(reader))
                return "line resembles a header, but does not contain all column names; set option "
                       "\"header\" to true or false";
            /* fall through */
        default:
            return add_row(reader, mapping);
    }
}

/*
 * A line of only delimiters is a row of NULLs if the message has no other line. Otherwise the line
 * is a blank spreadsheet row, and is skipped.
 */
static bool
is_empty_line(const CsvReader *reader, const LineMapping *mapping)
{
    bool is_whole_message = reader->line_number == 1 && reader->cursor == reader->end;

    return reader->nonempty_count == 0 &&
           !(is_whole_message && reader->field_count == mapping->field_count &&
             reader->field_count > 1);
}

static const char *
process_line(CsvReader *reader, LineMapping *mapping)
{
    if (is_empty_line(reader, mapping))
        return NULL;

    const int *field_indexes =
        reader->dialect->header == HEADER_NONE ? NULL : csv_match_header(reader);
    bool is_first_line = !mapping->has_read_line;

    mapping->has_read_line = true;
    if (field_indexes == NULL)
        return is_first_line ? process_first_line(reader, mapping) : add_row(reader, mapping);
    *mapping = (LineMapping){field_indexes, reader->field_count, true};
    return NULL;
}

static const char *
get_delimiter_hint(const CsvReader *reader, const char *line_start)
{
    static const char candidate_delimiters[] = ",;\t|";
    static const char *const hints[] = {
        "; if fields are separated by commas, set option \"delimiter\"",
        "; if fields are separated by semicolons, set option \"delimiter\"",
        "; if fields are separated by tabs, set option \"delimiter\"",
        "; if fields are separated by vertical bars, set option \"delimiter\""};

    for (int i = 0;
         (reader->field_count <= 1 || reader->field_count < reader->decoder->layout->field_count) &&
         candidate_delimiters[i] != '\0';
         i++)
        if (candidate_delimiters[i] != reader->dialect->delimiter &&
            memchr(line_start, candidate_delimiters[i], reader->end - line_start))
            return hints[i];
    return "";
}

static bool
is_in_table_order(const Layout *layout, const LineMapping *mapping)
{
    for (int i = 0; mapping->field_indexes != NULL && i < layout->field_count; i++)
        if (mapping->field_indexes[i] != i)
            return false;
    return true;
}

const char *
csv_decode_message(Decoder *decoder, Bytes message_value)
{
    CsvReader reader = {decoder, decoder->layout->prepared, message_value.data,
                        message_value.data + message_value.length};
    LineMapping mapping = {.field_count = decoder->layout->field_count};

    if (reader.dialect->header != HEADER_NONE &&
        (memchr(message_value.data, '\n', message_value.length) ||
         memchr(message_value.data, '\r', message_value.length)))
        skip_to_header(&reader);
    while (reader.cursor < reader.end)
    {
        const char *line_start = reader.cursor;
        const char *error_message = csv_read_line(&reader);

        if (error_message == NULL)
            error_message = process_line(&reader, &mapping);
        if (error_message != NULL)
            return arena_printf(&decoder->arena, "invalid CSV in line %d: %s%s", reader.line_number,
                                error_message, get_delimiter_hint(&reader, line_start));
    }

    /* A header applies only to its own message, so rows in later messages would be misread. */
    if (decoder->result.count == 0 && !is_in_table_order(decoder->layout, &mapping))
        return "CSV message contains only a header, whose column order differs from the table";
    return NULL;
}
