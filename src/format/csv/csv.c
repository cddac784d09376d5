/* Registers the format "csv", and validates its options. */
#include <string.h>
#include <strings.h>

#include "format/csv/csv.h"

/* Returns '\0' if the option is not a single ASCII character, or is a line terminator. */
static char
get_character_option(const Layout *layout, const char *option_name, char default_value)
{
    const char *option_value = layout_get_option(layout, option_name);

    if (option_value == NULL)
        return default_value;
    if (strcmp(option_value, "\\t") == 0)
        return '\t';
    return strlen(option_value) != 1 || option_value[0] & 0x80 || strchr("\r\n", option_value[0])
               ? '\0'
               : option_value[0];
}

static bool
parse_header_mode(const char *option_value, HeaderMode *mode)
{
    static const struct
    {
        const char *name;
        HeaderMode mode;
    } header_modes[] = {{"true", HEADER_FIRST_LINE}, {"on", HEADER_FIRST_LINE},
                        {"1", HEADER_FIRST_LINE},    {"false", HEADER_NONE},
                        {"off", HEADER_NONE},        {"0", HEADER_NONE},
                        {"match", HEADER_MATCH}};

    for (size_t i = 0; option_value != NULL && i < sizeof header_modes / sizeof *header_modes; i++)
        if (strcasecmp(option_value, header_modes[i].name) == 0)
            *mode = header_modes[i].mode;
    return option_value == NULL || *mode != HEADER_AUTO_DETECT;
}

static ValidationError
csv_prepare_layout(Layout *layout, bool for_writing)
{
    Dialect *dialect = layout->prepared = layout->allocate(sizeof(Dialect));

    *dialect = (Dialect){get_character_option(layout, "delimiter", ','),
                         get_character_option(layout, "quote", '"'),
                         .null_string = layout_get_option(layout, "null")};
    dialect->escape = get_character_option(layout, "escape", dialect->quote);
    if (dialect->quote == '\0' || dialect->escape == '\0')
        return (ValidationError){
            "Use a single ASCII character other than a newline or carriage return.",
            dialect->quote ? "escape" : "quote"};
    if (dialect->delimiter == '\0' || dialect->delimiter == dialect->quote)
        return (ValidationError){
            "Use a single ASCII character other than the quote character, a newline "
            "or a carriage return.",
            layout_get_option(layout, "delimiter") ? "delimiter" : "quote"};
    if (dialect->null_string != NULL &&
        strpbrk(dialect->null_string,
                (char[]){dialect->delimiter, dialect->quote, '\r', '\n', '\0'}))
        return (ValidationError){
            "Use a string that does not contain the delimiter, the quote character, "
            "a newline or a carriage return.",
            "null"};
    if (!parse_header_mode(layout_get_option(layout, "header"), &dialect->header))
        return (ValidationError){"Valid values are true, false, match.", "header"};
    if (layout->is_key)
        dialect->header = HEADER_NONE;
    return (ValidationError){0};
}

static Format csv_format = {
    .name = "csv",
    .options = "delimiter, header, null, quote, escape",
    .is_text = true,
    .prepare = csv_prepare_layout,
    .decode = csv_decode_message,
    .encode = csv_encode_row,
    .value_encoding = ENCODE_AS_TEXT,
};

REGISTER_FORMAT(csv_format)
