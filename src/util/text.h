/* String and list functions for parsing settings and options. */
#pragma once

#include "lib/stringinfo.h"
#include "nodes/pg_list.h"
#include "utils/guc.h"

static inline bool
is_nonempty(const char *text)
{
    return text != NULL && text[0] != '\0';
}

/* Returns the value of an environment variable, or "" if it is unset or variable_name is NULL. */
const char *get_environment_variable(const char *variable_name);

/*
 * Splits list_text at any character in separators. Returns the non-empty items, trimmed of
 * whitespace.
 */
List *split_list(const char *list_text, const char *separators);

/* Returns true if the comma-separated list contains item_name, ignoring case. */
bool is_in_list(const char *item_name, const char *list_text);

/* A name and value of an enum option. Arrays end with an entry whose name is NULL. */
typedef struct config_enum_entry EnumOption;

/* Sets *enum_value to the value of option_name, ignoring case. Returns false if option_name is not
 * in options. */
bool find_enum_option(const EnumOption *options, const char *option_name, int *enum_value);

/* Returns the names that are not hidden as a comma-separated list, for an error hint. */
char *format_enum_option_names(const EnumOption *options);

/* Appends item_text to a comma-separated list. */
void append_list_item(StringInfo list_text, const char *item_text);
