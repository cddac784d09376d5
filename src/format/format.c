#include <string.h>
#include <strings.h>

#include "format/format.h"

static Format *formats;

void
format_register(Format *format)
{
    Format **next_link = &formats;

    while (*next_link != NULL && strcmp((*next_link)->name, format->name) < 0)
        next_link = &(*next_link)->next;
    format->next = *next_link;
    *next_link = format;
}

const Format *
get_first_format(void)
{
    return formats;
}

const Format *
format_find(const char *format_name)
{
    const Format *format = formats;

    while (format != NULL && strcasecmp(format->name, format_name) != 0)
        format = format->next;
    return format;
}

const char *
layout_get_option(const Layout *layout, const char *option_name)
{
    for (const Option *option = layout->options; option && option->name; option++)
        if (strcmp(option->name, option_name) == 0)
            return option->value;
    return NULL;
}
