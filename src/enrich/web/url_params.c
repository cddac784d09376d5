/* The SQL function url_params. */
#include "postgres.h"

#include <ctype.h>

#include "nodes/pg_list.h"
#include "utils/builtins.h"
#include "utils/jsonb.h"

#include "util/encoding.h"
#include "enrich/web/url.h"

/* Further parameters are ignored, which bounds the memory used per URL. */
#define MAX_PARAMETERS 1000

PG_FUNCTION_INFO_V1(weblog_url_params);

/* Percent-encoded bytes are UTF-8. All other bytes are already in the database encoding. */
static JsonbValue *
decode_query_component(const char *cursor, const char *component_end)
{
    JsonbValue *jsonb_string = palloc(sizeof(JsonbValue));
    char *decoded_bytes = palloc(component_end - cursor + 1);
    StringInfo decoded_text = makeStringInfo();

    while (cursor < component_end)
    {
        int byte_count = 0;

        for (; component_end - cursor >= 3 && cursor[0] == '%' &&
               isxdigit((unsigned char) cursor[1]) && isxdigit((unsigned char) cursor[2]);
             cursor += 3)
            hex_decode(cursor + 1, 2, &decoded_bytes[byte_count++]);
        if (byte_count > 0)
            appendStringInfoString(decoded_text,
                                   convert_from_utf8_lossy((Bytes){decoded_bytes, byte_count}));
        else
        {
            appendStringInfoChar(decoded_text, (char) (*cursor == '+' ? ' ' : *cursor));
            cursor++;
        }
    }
    *jsonb_string = (JsonbValue){jbvString, .val.string = {decoded_text->len, decoded_text->data}};
    return jsonb_string;
}

/* Returns the query string of url_text, which is a URL or a bare query string, or NULL. */
static const char *
extract_query(char *url_text)
{
    bool is_query = url_text[strcspn(url_text, "=/?:#")] == '=';

    return is_query ? pnstrdup(url_text, strcspn(url_text, "#")) : url_split(url_text).query;
}

Datum
weblog_url_params(PG_FUNCTION_ARGS)
{
    const char *cursor = extract_query(text_to_cstring(PG_GETARG_TEXT_PP(0)));
    JsonbParseState *parse_state = NULL;
    List *parameters = NIL;

    while (cursor != NULL && *(cursor += strspn(cursor, "&")) != '\0' &&
           list_length(parameters) < MAX_PARAMETERS)
    {
        parameters = lappend(parameters, (char *) cursor);
        cursor += strcspn(cursor, "&");
    }
    pushJsonbValue(&parse_state, WJB_BEGIN_OBJECT, NULL);

    /* jsonb keeps the last value of a duplicate key, so reverse the order to keep the first. */
    for (int i = list_length(parameters) - 1; i >= 0; i--)
    {
        const char *parameter_start = list_nth(parameters, i);
        const char *name_end = parameter_start + strcspn(parameter_start, "=&");

        pushJsonbValue(&parse_state, WJB_KEY, decode_query_component(parameter_start, name_end));
        pushJsonbValue(&parse_state, WJB_VALUE,
                       decode_query_component(name_end + (*name_end == '='),
                                              parameter_start + strcspn(parameter_start, "&")));
    }
    PG_RETURN_JSONB_P(JsonbValueToJsonb(pushJsonbValue(&parse_state, WJB_END_OBJECT, NULL)));
}
