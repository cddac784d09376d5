/* Detects CSV header lines, and maps their fields to columns. */
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "format/csv/csv.h"

#define MAX_NAME_BYTES 128

/* Copies field to header_name, trimmed. The copy is empty if field is too long or contains NUL. */
static const char *
copy_header_name(CsvField field, char *header_name)
{
    const char *name_start = field.text.data;
    const char *name_end = name_start + field.text.length;

    while (name_start < name_end && (*name_start == ' ' || *name_start == '\t'))
        name_start++;
    while (name_start < name_end && (name_end[-1] == ' ' || name_end[-1] == '\t'))
        name_end--;
    if (name_end - name_start >= MAX_NAME_BYTES ||
        memchr(name_start, '\0', name_end - name_start) != NULL)
        name_end = name_start;
    *(char *) mempcpy(header_name, name_start, name_end - name_start) = '\0';
    return header_name;
}

static NameMatch
match_field(const char *header_name, const Field *field)
{
    NameMatch best_match = match_name(header_name, field->name);

    for (int i = 0; i < field->path_count && best_match == MATCH_NONE; i++)
        best_match = match_name(header_name, field->paths[i].text);
    return best_match;
}

static int
find_field_index(const CsvReader *reader, const Field *field)
{
    NameMatch best_match = MATCH_NONE;
    char header_name[MAX_NAME_BYTES];
    int best_index = -1;

    for (int field_index = 0; field_index < reader->field_count; field_index++)
    {
        NameMatch match =
            match_field(copy_header_name(reader->fields[field_index], header_name), field);

        if (match > best_match)
        {
            best_match = match;
            best_index = field_index;
        }
    }
    return best_index;
}

int *
csv_match_header(const CsvReader *reader)
{
    const Layout *layout = reader->decoder->layout;

    if (layout->field_count == 0 || reader->field_count < layout->field_count ||
        reader->field_count > reader->capacity || find_field_index(reader, &layout->fields[0]) < 0)
        return NULL;

    int *field_indexes = arena_alloc(&reader->decoder->arena, layout->field_count * sizeof(int));

    for (int i = 0; i < layout->field_count; i++)
        if ((field_indexes[i] = find_field_index(reader, &layout->fields[i])) < 0)
            return NULL;
    return field_indexes;
}

static bool
is_word_boundary(const char *text, const char *cursor)
{
    return cursor == text || *cursor == '\0' || strchr("_- ", cursor[-1]) ||
           strchr("_- ", *cursor) ||
           (isupper((unsigned char) *cursor) && islower((unsigned char) cursor[-1]));
}

static bool
contains_words(const char *text, const char *words)
{
    for (const char *cursor = text;
         words[0] != '\0' && (cursor = strcasestr(cursor, words)) != NULL; cursor++)
        if (is_word_boundary(text, cursor) && is_word_boundary(text, cursor + strlen(words)))
            return true;
    return false;
}

static bool
is_similar_to_field_name(const Layout *layout, const char *header_name)
{
    if (strpbrk(header_name, "./:@=?") != NULL)
        return false;
    for (const Field *field = layout->fields; field < layout->fields + layout->field_count; field++)
        if (match_field(header_name, field) != MATCH_NONE ||
            (strlen(header_name) > 1 && strlen(field->name) > 1 &&
             (contains_words(header_name, field->name) ||
              contains_words(field->name, header_name))))
            return true;
    return false;
}

bool
csv_resembles_header(const CsvReader *reader)
{
    char header_name[MAX_NAME_BYTES];

    for (int field_index = 0; field_index < reader->field_count; field_index++)
        if (field_index == reader->capacity ||
            !is_similar_to_field_name(reader->decoder->layout,
                                      copy_header_name(reader->fields[field_index], header_name)))
            return false;
    return true;
}
