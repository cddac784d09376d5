/* Registers the format "json": an object, an array of objects, or concatenated objects. */
#include <strings.h>

#include "format/json/json.h"

static ValidationError
json_prepare_layout(Layout *layout, bool for_writing)
{
    const char *decimals_option = layout_get_option(layout, "decimals");

    if (decimals_option != NULL && strcasecmp(decimals_option, "base64") != 0 &&
        strcasecmp(decimals_option, "text") != 0)
        return (ValidationError){"Valid values are base64, text.", "decimals"};
    return for_writing ? json_prepare_encoding(layout) : (ValidationError){0};
}

static Format json_format = {
    .name = "json",
    .options = "decimals",
    .is_text = true,
    .prepare = json_prepare_layout,
    .decode = json_decode_message,
    .encode = json_encode_row,
    .value_encoding = ENCODE_AS_JSON,
};

REGISTER_FORMAT(json_format)
