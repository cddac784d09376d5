/* Splits CSV text into lines and fields. */
#include <string.h>

#include "format/csv/csv.h"

/* Exceeds the maximum number of columns in a PostgreSQL table. */
#define MAX_STORED_FIELDS 4096

static bool
is_field_end(const CsvReader *reader, const char *cursor)
{
    return cursor == reader->end || *cursor == reader->dialect->delimiter || *cursor == '\n' ||
           *cursor == '\r';
}

static const char *
skip_spaces(const CsvReader *reader, const char *cursor)
{
    while (!is_field_end(reader, cursor) && *cursor == ' ')
        cursor++;
    return cursor;
}

static bool
is_escape(const Dialect *dialect, const char *cursor, const char *text_end)
{
    return *cursor == dialect->escape && cursor + 1 < text_end &&
           (cursor[1] == dialect->quote || cursor[1] == dialect->escape);
}

static const char *
find_closing_quote(const CsvReader *reader, const char *cursor)
{
    for (; cursor < reader->end; cursor++)
    {
        if (is_escape(reader->dialect, cursor, reader->end))
            cursor++;
        else if (*cursor == reader->dialect->quote)
            return cursor;
    }
    return NULL;
}

static const char *
read_field(CsvReader *reader, CsvField *field)
{
    const char *field_start = reader->cursor;
    const char *content_start = skip_spaces(reader, field_start);

    if (content_start < reader->end && *content_start == reader->dialect->quote)
    {
        const char *closing_quote = find_closing_quote(reader, content_start + 1);

        if (closing_quote == NULL)
            return "unterminated quoted field";
        reader->cursor = skip_spaces(reader, closing_quote + 1);
        reader->nonempty_count++;
        *field =
            (CsvField){{content_start + 1, (int32_t) (closing_quote - content_start - 1)}, true};
        if (is_field_end(reader, reader->cursor))
            return NULL;
        return closing_quote[-1] == '\\' ? "unexpected text after closing quote; if quotes are "
                                           "escaped with a backslash, set option \"escape\""
                                         : "unexpected text after closing quote";
    }
    while (!is_field_end(reader, reader->cursor))
        reader->cursor++;
    reader->nonempty_count += content_start < reader->cursor;
    *field = (CsvField){{field_start, (int32_t) (reader->cursor - field_start)}};
    return NULL;
}

static void
append_field(CsvReader *reader, CsvField field)
{
    if (reader->field_count == reader->capacity && reader->capacity < MAX_STORED_FIELDS)
    {
        int new_capacity = reader->capacity * 2 + reader->decoder->layout->field_count + 1;
        CsvField *new_fields =
            arena_alloc(&reader->decoder->arena, new_capacity * sizeof(CsvField));

        for (int i = 0; i < reader->field_count; i++)
            new_fields[i] = reader->fields[i];
        reader->fields = new_fields;
        reader->capacity = new_capacity;
    }
    if (reader->field_count < reader->capacity)
        reader->fields[reader->field_count] = field;
    reader->field_count++;
}

const char *
csv_read_line(CsvReader *reader)
{
    char delimiter = reader->dialect->delimiter;

    reader->field_count = reader->nonempty_count = 0;
    reader->line_number++;
    while (delimiter == reader->dialect->delimiter)
    {
        CsvField field;
        const char *error_message = read_field(reader, &field);

        if (error_message != NULL)
            return error_message;
        append_field(reader, field);
        delimiter = '\n';
        if (reader->cursor < reader->end)
            delimiter = *reader->cursor++;
    }
    if (delimiter == '\r' && reader->cursor < reader->end && *reader->cursor == '\n')
        reader->cursor++;
    return NULL;
}

FieldValue
csv_make_value(const CsvReader *reader, CsvField field)
{
    const char *null_string = reader->dialect->null_string ? reader->dialect->null_string : "";
    const char *text_end = field.text.data + field.text.length;

    if (!field.is_quoted && (size_t) field.text.length == strlen(null_string) &&
        memcmp(field.text.data, null_string, field.text.length) == 0)
        return (FieldValue){.kind = VALUE_NULL};

    FieldValue field_value =
        copy_text_value(&reader->decoder->arena, field.text.data, field.text.length, VALUE_STRING);

    if (!field.is_quoted ||
        memchr(field.text.data, reader->dialect->escape, field.text.length) == NULL)
        return field_value;
    field_value.length = 0;
    for (const char *cursor = field.text.data; cursor < text_end; cursor++)
        field_value.text[field_value.length++] =
            *(cursor += is_escape(reader->dialect, cursor, text_end));
    field_value.text[field_value.length] = '\0';
    return field_value;
}
