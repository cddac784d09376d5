#include "postgres.h"

#include "parser/scansup.h"

#include "util/text.h"

const char *
get_environment_variable(const char *variable_name)
{
    const char *variable_value = variable_name ? getenv(variable_name) : NULL;

    return variable_value ? variable_value : "";
}

List *
split_list(const char *list_text, const char *separators)
{
    List *items = NIL;

    while (*list_text != '\0')
    {
        size_t item_length = strcspn(list_text, separators);
        const char *item_start = list_text;
        const char *item_end = list_text + item_length;

        while (item_start < item_end && scanner_isspace(*item_start))
            item_start++;
        while (item_start < item_end && scanner_isspace(item_end[-1]))
            item_end--;
        if (item_start < item_end)
            items = lappend(items, pnstrdup(item_start, item_end - item_start));
        list_text += item_length + (list_text[item_length] != '\0');
    }
    return items;
}

bool
is_in_list(const char *item_name, const char *list_text)
{
    List *items = split_list(list_text, ",");

    for (int i = 0; i < list_length(items); i++)
        if (pg_strcasecmp(item_name, list_nth(items, i)) == 0)
            return true;
    return false;
}

bool
find_enum_option(const EnumOption *options, const char *option_name, int *enum_value)
{
    while (options->name != NULL && pg_strcasecmp(options->name, option_name) != 0)
        options++;
    *enum_value = options->val;
    return options->name != NULL;
}

char *
format_enum_option_names(const EnumOption *options)
{
    StringInfoData option_names;

    initStringInfo(&option_names);
    for (; options->name != NULL; options++)
        if (!options->hidden)
            append_list_item(&option_names, options->name);
    return option_names.data;
}

void
append_list_item(StringInfo list_text, const char *item_text)
{
    appendStringInfo(list_text, "%s%s", list_text->len > 0 ? ", " : "", item_text);
}
