#include <string.h>

#include "format/field_value.h"

FieldValue
allocate_text_value(Arena *arena, size_t text_length, FieldValueKind kind)
{
    char *text =
        (char *) arena_alloc(arena, VALUE_HEADER_BYTES + text_length + 1) + VALUE_HEADER_BYTES;

    text[text_length] = '\0';
    return (FieldValue){{text}, (int32_t) text_length, kind};
}

FieldValue
copy_text_value(Arena *arena, const char *text, size_t text_length, FieldValueKind kind)
{
    FieldValue field_value = allocate_text_value(arena, text_length, kind);

    memcpy(field_value.text, text, text_length);
    return field_value;
}
