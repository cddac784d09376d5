/* The format "raw": the whole value is one column, and a tombstone is NULL. */
#include "format/decode.h"

static ValidationError
raw_prepare_layout(Layout *layout, bool for_writing)
{
    if (layout->field_count <= 1)
        return (ValidationError){0};
    if (layout->is_key)
        return (ValidationError){"Use key_format 'json' for a key with multiple fields.",
                                 .message = "key_format \"raw\" supports only one key column"};
    return (ValidationError){
        "Set option \"metadata\" on the other columns, or use format 'json' or 'csv'.",
        .message = "format \"raw\" supports only one value column"};
}

static const char *
raw_decode_message(Decoder *decoder, Bytes message_value)
{
    Record *record = decoder_add_record(decoder);
    const Layout *layout = decoder->layout;

    if (layout->field_count > 0 && layout->fields[0].value_index != NOT_PROJECTED &&
        message_value.data != NULL)
        record->values[layout->fields[0].value_index] =
            copy_text_value(&decoder->arena, message_value.data, message_value.length, VALUE_BYTES);
    return NULL;
}

static Bytes
raw_encode_row(const Layout *layout, const FieldValue *field_values)
{
    return layout->field_count > 0 ? (Bytes){field_values[0].text, field_values[0].length}
                                   : (Bytes){0};
}

static Format raw_format = {
    .name = "raw",
    .options = "",
    .prepare = raw_prepare_layout,
    .decode = raw_decode_message,
    .encode = raw_encode_row,
    .value_encoding = ENCODE_AS_BYTES,
};

REGISTER_FORMAT(raw_format)
