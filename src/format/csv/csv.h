/* Internal interface of the format "csv": one row per line, quoted as in RFC 4180. */
#pragma once

#include "format/decode.h"

typedef enum HeaderMode
{
    HEADER_AUTO_DETECT, /* a line that names every column is a header */
    HEADER_NONE,
    HEADER_FIRST_LINE, /* the first line of each message is always a header */
    HEADER_MATCH       /* like HEADER_FIRST_LINE, but the header must name every column */
} HeaderMode;

/* The parsed table options, stored in Layout.prepared. */
typedef struct Dialect
{
    char delimiter;
    char quote;
    char escape;
    const char *null_string; /* NULL if the table does not have the option */
    HeaderMode header;
} Dialect;

/* Reads a message one line at a time. */
typedef struct CsvReader
{
    Decoder *decoder;
    const Dialect *dialect;
    const char *cursor;
    const char *end;
    int line_number;

    /* Fields of the current line. They point into the message, and exclude the quotes. */
    struct CsvField *fields;
    int capacity;
    int field_count;    /* may exceed capacity; the excess is not stored */
    int nonempty_count; /* fields that are quoted or contain more than spaces */
} CsvReader;

typedef struct CsvField
{
    Bytes text;
    bool is_quoted;
} CsvField;

/* Parses the next line into reader->fields. Returns an error message, or NULL on success. */
const char *csv_read_line(CsvReader *reader);

/* Returns an unescaped copy of field, or VALUE_NULL if it is the unquoted null string. */
FieldValue csv_make_value(const CsvReader *reader, CsvField field);

/* If the current line names every column, returns each column's field index. Otherwise NULL. */
int *csv_match_header(const CsvReader *reader);

/*
 * Returns whether every field of the current line resembles a column name, like client_ip for ip.
 */
bool csv_resembles_header(const CsvReader *reader);

/* Adds a record for each data line. Returns an error message, or NULL on success. */
const char *csv_decode_message(Decoder *decoder, Bytes message_value);

/* Writes a line as Flink's csv format does, byte for byte. */
Bytes csv_encode_row(const Layout *layout, const FieldValue *field_values);
