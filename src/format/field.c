#include <string.h>

#include "format/field.h"

typedef void *(*Allocator)(size_t);

static char
fold_ascii_case(char character)
{
    return character >= 'A' && character <= 'Z' ? (char) (character - 'A' + 'a') : character;
}

/* A leading or trailing character is not a separator: "_id" does not match "id". */
static bool
is_word_separator(const char *cursor, const char *text_start)
{
    return (*cursor == '_' || *cursor == '-' || *cursor == ' ') && cursor > text_start &&
           cursor[1] != '\0';
}

NameMatch
match_name(const char *json_key, const char *field_name)
{
    NameMatch match = MATCH_EXACT;

    for (const char *key_cursor = json_key, *name_cursor = field_name;
         *key_cursor != '\0' || *name_cursor != '\0';)
    {
        if (fold_ascii_case(*key_cursor) == fold_ascii_case(*name_cursor))
        {
            if (*key_cursor != *name_cursor && match == MATCH_EXACT)
                match = MATCH_IGNORING_CASE;
            key_cursor++;
            name_cursor++;
            continue;
        }
        if (is_word_separator(key_cursor, json_key))
            key_cursor++;
        else if (is_word_separator(name_cursor, field_name))
            name_cursor++;
        else
            return MATCH_NONE;
        match = MATCH_IGNORING_SEPARATORS;
    }
    return match;
}

static char *
copy_trimmed_string(const char *text_start, const char *text_end, Allocator allocate)
{
    while (text_start < text_end && *text_start == ' ')
        text_start++;
    while (text_start < text_end && text_end[-1] == ' ')
        text_end--;

    char *trimmed_copy = allocate(text_end - text_start + 1);

    *(char *) mempcpy(trimmed_copy, text_start, text_end - text_start) = '\0';
    return trimmed_copy;
}

/* Returns the closing quote if cursor points to a quoted step such as ["a.b"], or else NULL. */
static const char *
find_closing_quote(const char *cursor)
{
    if (cursor[0] != '[' || (cursor[1] != '"' && cursor[1] != '\''))
        return NULL;
    for (const char *closing_quote = cursor + 2; *closing_quote != '\0'; closing_quote++)
    {
        if (closing_quote[0] == cursor[1] && closing_quote[1] == ']')
            return closing_quote;
        closing_quote += closing_quote[0] == '\\' && closing_quote[1] != '\0';
    }
    return NULL;
}

static char *
unquote_key(const char *key_start, const char *key_end, Allocator allocate)
{
    char *unquoted_key = allocate(key_end - key_start + 1);
    char *output = unquoted_key;

    for (; key_start < key_end; key_start++)
        *output++ = *(key_start += *key_start == '\\');
    *output = '\0';
    return unquoted_key;
}

static void
join_steps(FieldPath *path, Allocator allocate)
{
    for (int step_index = 0; step_index < path->depth; step_index++)
    {
        PathStep *step = &path->steps[step_index];

        step->is_index =
            step->keys[0][0] != '\0' && step->keys[0][strspn(step->keys[0], "0123456789")] == '\0';
        for (int joined_count = 1;
             joined_count < MAX_JOINED_STEPS && step_index + joined_count < path->depth;
             joined_count++)
        {
            const char *last_key = step[joined_count].keys[0];
            char *joined_key =
                allocate(strlen(step->keys[joined_count - 1]) + strlen(last_key) + 2);

            stpcpy(stpcpy(stpcpy(joined_key, step->keys[joined_count - 1]), "."), last_key);
            step->keys[joined_count] = joined_key;
        }
    }
}

static FieldPath
parse_path(const char *path_text, Allocator allocate)
{
    FieldPath path = {path_text, allocate((strlen(path_text) / 2 + 1) * sizeof(PathStep))};
    const char *cursor = path_text + (path_text[0] == '$' && strchr(".[", path_text[1]) != NULL);

    while (*cursor != '\0')
    {
        const char *closing_quote = find_closing_quote(cursor);
        const char *step_end = closing_quote ? closing_quote + 2 : cursor + strcspn(cursor, ".[]");
        const char *step_key = closing_quote ? unquote_key(cursor + 2, closing_quote, allocate)
                                             : copy_trimmed_string(cursor, step_end, allocate);

        if (closing_quote != NULL || step_key[0] != '\0')
            path.steps[path.depth++] = (PathStep){{step_key}};
        cursor = step_end > cursor ? step_end : cursor + 1;
    }

    /* Only "$" selects the whole event. Other text without steps, such as ".", is a literal key. */
    if (path.depth == 0 && path_text[0] != '$')
        path.steps[path.depth++] = (PathStep){{path_text}};
    join_steps(&path, allocate);
    return path;
}

static const char *
find_comma(const char *cursor)
{
    for (; *cursor != '\0' && *cursor != ','; cursor++)
    {
        const char *closing_quote = find_closing_quote(cursor);

        if (closing_quote != NULL)
            cursor = closing_quote;
    }
    return cursor;
}

Field
field_parse(const char *field_text, Allocator allocate)
{
    Field field = {field_text, allocate((strlen(field_text) / 2 + 1) * sizeof(FieldPath)),
                   .value_index = NOT_PROJECTED};

    for (const char *cursor = field_text; *cursor != '\0';)
    {
        const char *path_end = find_comma(cursor);
        const char *path_text = copy_trimmed_string(cursor, path_end, allocate);

        if (path_text[0] != '\0')
            field.paths[field.path_count++] = parse_path(path_text, allocate);
        cursor = path_end + (*path_end == ',');
    }
    return field;
}

bool
field_starts_with(const Field *field, const char *key)
{
    for (int i = 0; i < field->path_count; i++)
    {
        if (field->paths[i].depth == 0)
            return true;
        for (int joined_count = 0;
             joined_count < MAX_JOINED_STEPS && joined_count < field->paths[i].depth;
             joined_count++)
            if (match_name(key, field->paths[i].steps[0].keys[joined_count]) != MATCH_NONE)
                return true;
    }
    return match_name(key, field->name) != MATCH_NONE;
}

bool
field_ends_with(const Field *field, const char *key)
{
    for (int i = 0; i < field->path_count; i++)
        if (field->paths[i].depth > 0 &&
            match_name(key, field->paths[i].steps[field->paths[i].depth - 1].keys[0]) != MATCH_NONE)
            return true;
    return match_name(key, field->name) != MATCH_NONE;
}
