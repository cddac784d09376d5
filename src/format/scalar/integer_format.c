/*
 * The key format "integer": a big-endian integer of 4 or 8 bytes, as written by Java serializers.
 */
#include "format/decode.h"

static ValidationError
integer_prepare_layout(Layout *layout, bool for_writing)
{
    if (layout->field_count <= 1)
        return (ValidationError){0};
    return (ValidationError){"Define only one key column.",
                             .message = "key_format \"integer\" supports only one key column"};
}

static const char *
integer_decode_key(Decoder *decoder, Bytes message_key)
{
    if (message_key.length != 4 && message_key.length != 8)
        return arena_printf(&decoder->arena, "invalid key length of %d bytes, expected 4 or 8",
                            message_key.length);

    uint64_t integer_bits = message_key.data[0] & 0x80 ? UINT64_MAX : 0;
    Record *record = decoder_add_record(decoder);

    for (int i = 0; i < message_key.length; i++)
        integer_bits = integer_bits << 8 | (unsigned char) message_key.data[i];
    if (decoder->layout->fields[0].value_index != NOT_PROJECTED)
        record->values[decoder->layout->fields[0].value_index] =
            make_number_value((int64_t) integer_bits, VALUE_INTEGER);
    return NULL;
}

/* field_values[0].length is the width of the column type in bytes. */
static Bytes
integer_encode_key(const Layout *layout, const FieldValue *field_values)
{
    int byte_count = field_values[0].length > 4 ? 8 : 4;
    char *key_bytes = layout->allocate(byte_count);

    for (int i = 0; i < byte_count; i++)
        key_bytes[i] = (char) ((uint64_t) field_values[0].number >> (8 * (byte_count - 1 - i)));
    return (Bytes){key_bytes, byte_count};
}

static Format integer_format = {
    .name = "integer",
    .options = "",
    .is_key_only = true,
    .prepare = integer_prepare_layout,
    .decode = integer_decode_key,
    .encode = integer_encode_key,
    .value_encoding = ENCODE_AS_INTEGER,
};

REGISTER_FORMAT(integer_format)
