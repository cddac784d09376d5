#include "postgres.h"

#include "common/base64.h"
#include "nodes/pg_list.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/jsonb.h"

#include "util/encoding.h"
#include "compat.h"
#include "convert/headers.h"

static void
append_header_value(StringInfo json, Bytes header_value)
{
    if (header_value.data == NULL)
    {
        appendStringInfoString(json, "null");
        return;
    }

    const char *value_text = convert_from_utf8_lossy(header_value);
    Bytes reencoded_value = convert_cstring_to_utf8(value_text);

    if (reencoded_value.length == header_value.length &&
        memcmp(reencoded_value.data, header_value.data, header_value.length) == 0)
    {
        escape_json(json, value_text);
        return;
    }

    int base64_capacity = pg_b64_enc_len(header_value.length);
    char *base64_text = palloc(base64_capacity + 1);

    base64_text[pg_b64_encode((const void *) header_value.data, header_value.length, base64_text,
                              base64_capacity)] = '\0';
    appendStringInfo(json, "{\"base64\": \"%s\"}", base64_text);
}

static int
compare_headers(const ListCell *left_cell, const ListCell *right_cell)
{
    const Header *left_header = lfirst(left_cell);
    const Header *right_header = lfirst(right_cell);
    int name_order = strcmp(left_header->name, right_header->name);

    return name_order != 0 ? name_order
                           : (left_header > right_header) - (left_header < right_header);
}

static bool
has_header_name(List *headers, int header_index, const char *header_name)
{
    return header_index >= 0 && header_index < list_length(headers) &&
           strcmp(((Header *) list_nth(headers, header_index))->name, header_name) == 0;
}

char *
format_headers_as_json(const Message *message)
{
    Header *headers = NULL;
    int header_count = message_get_headers(message, &headers);
    List *sorted_headers = NIL;
    StringInfo json = makeStringInfo();

    for (int i = 0; i < header_count; i++)
        sorted_headers = lappend(sorted_headers, &headers[i]);
    list_sort(sorted_headers, compare_headers);
    appendStringInfoChar(json, '{');
    for (int i = 0; i < header_count; i++)
    {
        const Header *header = list_nth(sorted_headers, i);
        bool is_first_value = !has_header_name(sorted_headers, i - 1, header->name);
        bool is_last_value = !has_header_name(sorted_headers, i + 1, header->name);

        appendStringInfoString(json, i > 0 ? ", " : "");
        if (is_first_value)
        {
            escape_json(json,
                        convert_from_utf8_lossy((Bytes){header->name, (int) strlen(header->name)}));
            appendStringInfoString(json, is_last_value ? ": " : ": [");
        }
        append_header_value(json, header->value);
        appendStringInfoString(json, is_last_value && !is_first_value ? "]" : "");
    }
    appendStringInfoChar(json, '}');
    return json->data;
}

/* Returns the string in {"base64": "..."}, or NULL if jsonb_value has another form. */
static JsonbValue *
get_base64_string(const JsonbValue *jsonb_value)
{
    if (jsonb_value->type != jbvBinary || !JsonContainerIsObject(jsonb_value->val.binary.data) ||
        JsonContainerSize(jsonb_value->val.binary.data) != 1)
        return NULL;

    JsonbValue *base64_string = getKeyJsonValueFromContainer(jsonb_value->val.binary.data, "base64",
                                                             (int) strlen("base64"), NULL);

    return base64_string != NULL && base64_string->type == jbvString ? base64_string : NULL;
}

static Bytes
decode_base64_string(const JsonbValue *base64_string, Bytes header_name)
{
    int decoded_capacity = pg_b64_dec_len(base64_string->val.string.len);
    char *decoded_bytes = palloc(decoded_capacity + 1);
    int decoded_length = pg_b64_decode(base64_string->val.string.val, base64_string->val.string.len,
                                       (void *) decoded_bytes, decoded_capacity);

    if (decoded_length < 0)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("invalid base64 data in the value of Kafka header \"%s\"",
                       convert_from_utf8_lossy(header_name)),
                errhint("Use encode(bytes, 'base64') for the value of the \"base64\" key."));
    return (Bytes){decoded_bytes, decoded_length};
}

static Bytes
convert_header_value(JsonbValue *jsonb_value, Bytes header_name)
{
    if (jsonb_value->type == jbvNull)
        return (Bytes){0};
    if (jsonb_value->type == jbvString)
        return convert_to_utf8(jsonb_value->val.string.val, jsonb_value->val.string.len);
    if (get_base64_string(jsonb_value) != NULL)
        return decode_base64_string(get_base64_string(jsonb_value), header_name);

    Jsonb *jsonb = JsonbValueToJsonb(jsonb_value);
    const char *json_text = JsonbToCString(NULL, &jsonb->root, (int) VARSIZE(jsonb));

    return convert_cstring_to_utf8(json_text);
}

/*
 * Returns the header values that one JSON value represents. An array of two or more strings, nulls
 * or base64 objects, as format_headers_as_json produces, is a repeated header. Any other value is
 * one header.
 */
static List *
split_header_values(JsonbValue *jsonb_value)
{
    List *header_values = NIL;

    if (jsonb_value->type != jbvBinary || !JsonContainerIsArray(jsonb_value->val.binary.data) ||
        JsonContainerSize(jsonb_value->val.binary.data) < 2)
        return list_make1(jsonb_value);
    for (uint32 i = 0; i < JsonContainerSize(jsonb_value->val.binary.data); i++)
    {
        JsonbValue *element = getIthJsonbValueFromContainer(jsonb_value->val.binary.data, i);

        if (element->type != jbvString && element->type != jbvNull &&
            get_base64_string(element) == NULL)
            return list_make1(jsonb_value);
        header_values = lappend(header_values, element);
    }
    return header_values;
}

static int
load_headers_from_jsonb(const Message *message, Header **headers)
{
    Jsonb *headers_object = message->origin;
    JsonbIterator *iterator = JsonbIteratorInit(&headers_object->root);
    StringInfo header_buffer = makeStringInfo();
    JsonbIteratorToken token;
    JsonbValue jsonb_value;
    Bytes header_name = {0};
    ListCell *cell;

    while ((token = JsonbIteratorNext(&iterator, &jsonb_value, true)) != WJB_DONE)
    {
        if (token == WJB_KEY)
            header_name = convert_to_utf8(jsonb_value.val.string.val, jsonb_value.val.string.len);
        if (token != WJB_VALUE)
            continue;
        foreach (cell, split_header_values(&jsonb_value))
        {
            Header header = {pnstrdup(header_name.data, header_name.length),
                             convert_header_value(lfirst(cell), header_name)};

            appendBinaryStringInfo(header_buffer, (const char *) &header, sizeof header);
        }
    }
    *headers = (Header *) header_buffer->data;
    return header_buffer->len / (int) sizeof(Header);
}

/* Returns the type of the top-level value of jsonb, as jsonb_typeof does. */
static const char *
get_jsonb_type_name(Jsonb *jsonb)
{
    JsonbValue root_value = {.type = jbvBinary, .val.binary.data = &jsonb->root};

    return JsonbTypeName(&root_value);
}

void
headers_set_from_jsonb(Message *message, Datum jsonb_datum)
{
    Jsonb *headers_object = DatumGetJsonbP(jsonb_datum);

    if (!JB_ROOT_IS_OBJECT(headers_object))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("Kafka message headers must be a JSON object, not a JSON %s",
                       get_jsonb_type_name(headers_object)),
                errhint("Specify the headers as {\"name\": \"value\"}."));
    message->origin = headers_object;
    message->load_headers = load_headers_from_jsonb;
}
