#include "postgres.h"

#include "lib/stringinfo.h"
#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "storage/fd.h"
#include "utils/memutils.h"

#include "util/error_text.h"

#define MAX_FORMAT_ARGUMENTS 16

typedef struct Condition
{
    int sqlstate;
    char name[NAMEDATALEN];
} Condition;

/* A piece of a printf format: literal text, and the conversion that follows it. */
typedef struct FormatSegment
{
    char *literal;
    int argument_index; /* -1 at the end of the format */
} FormatSegment;

/* The server exports no table of condition names, but it installs the file that defines them. */
static List *
read_conditions(void)
{
    char share_directory[MAXPGPATH];
    char line[256];
    List *conditions = NIL;

    get_share_path(my_exec_path, share_directory);

    FILE *file = AllocateFile(psprintf("%s/errcodes.txt", share_directory), "r");

    if (file == NULL)
        return NIL;
    while (fgets(line, sizeof line, file) != NULL)
    {
        char sqlstate_text[6];
        Condition condition;

        if (sscanf(line, "%5[0-9A-Z] E ERRCODE_%*s %63s", sqlstate_text, condition.name) != 2 ||
            strlen(sqlstate_text) != 5)
            continue;
        condition.sqlstate = MAKE_SQLSTATE(sqlstate_text[0], sqlstate_text[1], sqlstate_text[2],
                                           sqlstate_text[3], sqlstate_text[4]);
        conditions =
            lappend(conditions, memcpy(palloc(sizeof condition), &condition, sizeof condition));
    }
    FreeFile(file);
    return conditions;
}

const char *
error_get_condition_name(int sqlstate)
{
    static List *conditions;
    static bool is_loaded;
    ListCell *cell;

    if (!is_loaded)
    {
        MemoryContext previous_context = MemoryContextSwitchTo(TopMemoryContext);

        conditions = read_conditions();
        is_loaded = true;
        MemoryContextSwitchTo(previous_context);
    }
    foreach (cell, conditions)
        if (((Condition *) lfirst(cell))->sqlstate == sqlstate)
            return ((Condition *) lfirst(cell))->name;
    return NULL;
}

/* Consumes one segment of *format_string. Conversions without a position ("%2$s") take *next_index.
 */
static FormatSegment
parse_format_segment(const char **format_string, int *next_index)
{
    const char *cursor = *format_string;
    StringInfoData literal;

    initStringInfo(&literal);
    for (; *cursor != '\0' && (*cursor != '%' || cursor[1] == '%'); cursor += 1 + (*cursor == '%'))
        appendStringInfoChar(&literal, *cursor);
    if (*cursor++ == '\0')
        return (FormatSegment){literal.data, -1};

    bool has_position = cursor[strspn(cursor, "0123456789")] == '$';
    int argument_index = has_position ? (int) strtol(cursor, NULL, 10) - 1 : (*next_index)++;

    cursor += strspn(cursor, "0123456789$.*+-#hlz");
    *format_string = cursor + (*cursor != '\0');
    return (FormatSegment){literal.data, argument_index};
}

/*
 * Extracts the arguments with which format_string produced message. Returns false if message does
 * not match format_string.
 */
static bool
extract_arguments(const char *format_string, const char *message, char **arguments)
{
    int next_index = 0;
    FormatSegment segment = parse_format_segment(&format_string, &next_index);

    if (strncmp(message, segment.literal, strlen(segment.literal)) != 0)
        return false;
    while (segment.argument_index >= 0 && segment.argument_index < MAX_FORMAT_ARGUMENTS)
    {
        const char *argument_start = message + strlen(segment.literal);
        int argument_index = segment.argument_index;

        segment = parse_format_segment(&format_string, &next_index);
        message = segment.argument_index < 0 && segment.literal[0] == '\0'
                      ? argument_start + strlen(argument_start)
                      : strstr(argument_start, segment.literal);
        if (message == NULL)
            return false;
        arguments[argument_index] = pnstrdup(argument_start, message - argument_start);
    }
    return segment.argument_index < 0;
}

/* message_id is the English format, but the arguments survive only inside the translated text. */
const char *
error_get_untranslated_message(const ErrorData *error)
{
    const char *format_string = error->message_id;
    char *arguments[MAX_FORMAT_ARGUMENTS] = {0};
    int next_index = 0;
    StringInfoData message;

    if (format_string == NULL ||
        !extract_arguments(dgettext(error->domain, format_string), error->message, arguments))
        return error->message;
    initStringInfo(&message);
    for (;;)
    {
        FormatSegment segment = parse_format_segment(&format_string, &next_index);

        appendStringInfoString(&message, segment.literal);
        if (segment.argument_index < 0)
            return message.data;
        if (segment.argument_index >= MAX_FORMAT_ARGUMENTS ||
            arguments[segment.argument_index] == NULL)
            return error->message;
        appendStringInfoString(&message, arguments[segment.argument_index]);
    }
}
