/*
 * Parses array, range and composite literals. Their input functions would convert the elements by
 * PostgreSQL's rules, which accept ambiguous dates such as 04/03/2026 or "now".
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "util/encoding.h"
#include "convert/converter.h"

/* item_text is in the server encoding, or is NULL for a null item. */
static NullableDatum
convert_literal_item(Converter *converter, const char *item_text)
{
    return convert_field_value(
        converter, item_text ? make_field_value(convert_cstring_to_utf8(item_text), VALUE_STRING)
                             : (FieldValue){0});
}

static Datum
parse_array_literal(Converter *converter, FieldValue field_value)
{
    ArrayType *text_array = DatumGetArrayTypeP(OidInputFunctionCall(
        F_ARRAY_IN, convert_to_server_encoding(field_value).text, TEXTOID, -1));
    Datum *element_values;
    bool *null_flags;
    int element_count;
    int16 type_length;
    bool by_value;
    char alignment;

    deconstruct_array(text_array, TEXTOID, -1, false, TYPALIGN_INT, &element_values, &null_flags,
                      &element_count);
    for (int i = 0; i < element_count; i++)
    {
        NullableDatum element =
            convert_literal_item(converter->child_converters[0],
                                 null_flags[i] ? NULL : TextDatumGetCString(element_values[i]));

        element_values[i] = element.value;
        null_flags[i] = element.isnull;
    }
    get_typlenbyvalalign(converter->element_type, &type_length, &by_value, &alignment);
    return PointerGetDatum(construct_md_array(
        element_values, null_flags, ARR_NDIM(text_array), ARR_DIMS(text_array),
        ARR_LBOUND(text_array), converter->element_type, type_length, by_value, alignment));
}

/*
 * Reads and unquotes one range bound or composite attribute; both use the same quoting. Advances
 * *cursor to the first unquoted character in delimiters. Returns NULL if it consumed no input.
 */
static char *
read_literal_item(const char **cursor, const char *delimiters)
{
    const char *item_start = *cursor;
    StringInfo item_text = makeStringInfo();
    bool is_quoted = false;

    for (; **cursor != '\0' && (is_quoted || strchr(delimiters, **cursor) == NULL); ++*cursor)
    {
        if ((**cursor == '\\' && (*cursor)[1] != '\0') ||
            (is_quoted && **cursor == '"' && (*cursor)[1] == '"'))
            appendStringInfoChar(item_text, *++*cursor);
        else if (**cursor == '"')
            is_quoted = !is_quoted;
        else
            appendStringInfoChar(item_text, **cursor);
    }
    return *cursor == item_start ? NULL : item_text->data;
}

static Datum
parse_composite_literal(Converter *converter, FieldValue field_value)
{
    int attribute_count = converter->row_type->natts;
    Datum *attribute_values = palloc0(attribute_count * sizeof(Datum));
    bool *null_flags =
        memset(palloc(attribute_count * sizeof(bool)), true, attribute_count * sizeof(bool));
    const char *cursor = convert_to_server_encoding(field_value).text;
    char expected_delimiter = '(';
    int i = 0;

    for (cursor += strspn(cursor, " ");
         i < attribute_count &&
         (converter->child_converters[i] == NULL || *cursor == expected_delimiter);
         i++)
    {
        if (converter->child_converters[i] == NULL)
            continue;
        cursor++;

        NullableDatum attribute_datum =
            convert_literal_item(converter->child_converters[i], read_literal_item(&cursor, ",)"));

        attribute_values[i] = attribute_datum.value;
        null_flags[i] = attribute_datum.isnull;
        expected_delimiter = ',';
    }
    if (i < attribute_count || *cursor != ')' || cursor[1 + strspn(cursor + 1, " ")] != '\0')
        reject_value(
            ERRCODE_INVALID_TEXT_REPRESENTATION,
            "value is neither a JSON object nor a record literal with the type's attributes",
            field_value);
    return HeapTupleGetDatum(heap_form_tuple(converter->row_type, attribute_values, null_flags));
}

/* The output of numeric, date/time and interval types needs no escaping inside quotes. */
static void
append_range_bound(StringInfo literal, Converter *converter, const char **cursor)
{
    NullableDatum bound_datum = convert_literal_item(converter, read_literal_item(cursor, ",)]"));
    Oid output_function;
    bool is_varlena;

    getTypeOutputInfo(converter->type, &output_function, &is_varlena);
    if (!bound_datum.isnull)
        appendStringInfo(literal, "\"%s\"",
                         OidOutputFunctionCall(output_function, bound_datum.value));
}

/* Rewrites each bound in canonical form. The range's input function validates the other syntax. */
static Datum
parse_range_literal(Converter *converter, FieldValue field_value)
{
    StringInfo literal = makeStringInfo();

    for (const char *cursor = convert_to_server_encoding(field_value).text; *cursor != '\0';)
    {
        bool is_range_start = *cursor == '[' || *cursor == '(';

        appendStringInfoChar(literal, *cursor++);
        if (!is_range_start)
            continue;
        append_range_bound(literal, converter->child_converters[0], &cursor);
        if (*cursor != ',')
            continue;
        appendStringInfoChar(literal, *cursor++);
        append_range_bound(literal, converter->child_converters[0], &cursor);
    }
    return InputFunctionCall(&converter->input_function, literal->data, converter->input_io_param,
                             converter->typmod);
}

Datum
parse_container_literal(Converter *converter, FieldValue field_value)
{
    if (converter->container == CONTAINER_COMPOSITE)
        return parse_composite_literal(converter, field_value);

    const Converter *element_converter = converter->child_converters[0];

    /* box[] uses a semicolon as its delimiter, and int2vector does not use array syntax. */
    if (converter->container == CONTAINER_ARRAY && element_converter->type != BOXOID &&
        converter->input_function.fn_oid == F_ARRAY_IN)
        return parse_array_literal(converter, field_value);
    if (converter->container == CONTAINER_RANGE &&
        strchr("DTN", element_converter->category) != NULL)
        return parse_range_literal(converter, field_value);
    return call_input_function(converter, field_value);
}
