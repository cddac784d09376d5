/* Encodes a row as a JSON object, nesting the members according to the field paths. */
#include <json-c/json.h>
#include <string.h>

#include "format/json/json.h"

typedef struct Member
{
    const char *name;
    const char *label; /* the quoted name and a colon; empty for the root */
    int value_index;   /* NOT_PROJECTED for an object */
    struct Member *members;
    struct Member *next;
} Member;

static const char *
make_member_label(const Layout *layout, const char *member_name)
{
    /* An escaped character needs at most six bytes. */
    char *label = layout->allocate(strlen(member_name) * 6 + sizeof "\"\":");
    json_object *json_string = json_object_new_string(member_name);

    stpcpy(
        stpcpy(label, json_object_to_json_string_ext(json_string, JSON_C_TO_STRING_NOSLASHESCAPE)),
        ":");
    json_object_put(json_string);
    return label;
}

static Member *
find_or_add_member(const Layout *layout, Member *parent_member, const char *member_name)
{
    Member **next_link = &parent_member->members;

    while (*next_link != NULL && strcmp((*next_link)->name, member_name) != 0)
        next_link = &(*next_link)->next;
    if (*next_link == NULL)
    {
        *next_link = layout->allocate(sizeof(Member));
        **next_link = (Member){member_name, make_member_label(layout, member_name), NOT_PROJECTED};
    }
    return *next_link;
}

ValidationError
json_prepare_encoding(Layout *layout)
{
    Member *root_member = layout->prepared = layout->allocate(sizeof(Member));

    *root_member = (Member){.label = "", .value_index = NOT_PROJECTED};
    for (int i = 0; i < layout->field_count; i++)
    {
        const Field *field = &layout->fields[i];
        const FieldPath *path = field->paths; /* only the first alternative is written */
        int path_depth = field->path_count > 0 ? path->depth : 1;
        Member *member = root_member;

        for (int step_index = 0; step_index < path_depth && step_index < MAX_JSON_DEPTH &&
                                 member->value_index == NOT_PROJECTED;
             step_index++)
            member = find_or_add_member(layout, member,
                                        field->path_count > 0 ? path->steps[step_index].keys[0]
                                                              : field->name);
        if (member->value_index != NOT_PROJECTED || member->members != NULL ||
            path_depth > MAX_JSON_DEPTH)
            return (ValidationError){"Insert into a foreign table whose columns have distinct, "
                                     "non-overlapping field paths.",
                                     .message =
                                         "field path of a column overlaps another field path, or "
                                         "exceeds the maximum nesting depth"};
        member->value_index = i;
    }
    return (ValidationError){0};
}

static size_t
compute_max_length(const Member *member, const FieldValue *field_values)
{
    size_t max_length = strlen(member->label) + sizeof "null";

    if (member->value_index != NOT_PROJECTED)
        max_length += field_values[member->value_index].length;
    for (member = member->members; member != NULL; member = member->next)
        max_length += compute_max_length(member, field_values);
    return max_length;
}

static char *
write_member(char *output, const Member *member, const FieldValue *field_values)
{
    output = stpcpy(output, member->label);
    if (member->value_index != NOT_PROJECTED)
    {
        FieldValue field_value = field_values[member->value_index];

        return field_value.kind == VALUE_NULL
                   ? stpcpy(output, "null")
                   : mempcpy(output, field_value.text, field_value.length);
    }
    *output++ = '{';
    for (member = member->members; member != NULL; member = member->next)
    {
        output = write_member(output, member, field_values);
        if (member->next != NULL)
            *output++ = ',';
    }
    *output++ = '}';
    return output;
}

Bytes
json_encode_row(const Layout *layout, const FieldValue *field_values)
{
    char *json = layout->allocate(compute_max_length(layout->prepared, field_values));

    return (Bytes){json, (int32_t) (write_member(json, layout->prepared, field_values) - json)};
}
