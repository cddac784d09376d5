#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"

#include "util/encoding.h"

/* Appends the longest prefix of bytes that is convertible, and returns its length in bytes. */
static int
append_convertible_prefix(StringInfo output, Bytes bytes)
{
    int database_encoding = GetDatabaseEncoding();
    int valid_length = pg_encoding_verifymbstr(PG_UTF8, bytes.data, bytes.length);

    if (database_encoding == PG_UTF8 || database_encoding == PG_SQL_ASCII)
    {
        appendBinaryStringInfo(output, bytes.data, valid_length);
        return valid_length;
    }

    /* Conversion needs catalog access, so outside a transaction only ASCII is kept. */
    if (!IsTransactionState())
    {
        int ascii_length = 0;

        while (ascii_length < valid_length && !IS_HIGHBIT_SET(bytes.data[ascii_length]))
            appendStringInfoChar(output, bytes.data[ascii_length++]);
        return ascii_length;
    }

    int output_capacity = valid_length * MAX_CONVERSION_GROWTH + 1;

    enlargeStringInfo(output, output_capacity);
    int converted_bytes = pg_do_encoding_conversion_buf(
        FindDefaultConversionProc(PG_UTF8, database_encoding), PG_UTF8, database_encoding,
        (unsigned char *) bytes.data, valid_length, (unsigned char *) output->data + output->len,
        output_capacity, true);
    output->len += (int) strlen(output->data + output->len);
    return converted_bytes;
}

char *
convert_from_utf8_lossy(Bytes bytes)
{
    StringInfoData output;

    initStringInfo(&output);
    for (int byte_offset = 0; byte_offset < bytes.length;)
    {
        /* Limiting the chunk size keeps the run time linear when there are many replacements. */
        Bytes chunk = {bytes.data + byte_offset, Min(bytes.length - byte_offset, 256)};
        int consumed_bytes = append_convertible_prefix(&output, chunk);

        if (consumed_bytes == 0)
        {
            appendStringInfoString(&output,
                                   GetDatabaseEncoding() == PG_UTF8 ? REPLACEMENT_CHARACTER : "?");
            consumed_bytes = Max(1, pg_encoding_verifymbchar(PG_UTF8, chunk.data, chunk.length));
        }
        byte_offset += consumed_bytes;
    }
    return output.data;
}

Bytes
convert_to_utf8(const char *text, int text_length)
{
    const char *utf8_text = pg_server_to_any(text, text_length, PG_UTF8);

    return (Bytes){utf8_text, utf8_text == text ? text_length : (int) strlen(utf8_text)};
}

Bytes
convert_cstring_to_utf8(const char *text)
{
    return convert_to_utf8(text, (int) strlen(text));
}
