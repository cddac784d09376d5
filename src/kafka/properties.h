/* Lists of librdkafka properties, and validation of those that users set. */
#pragma once

#include "nodes/pg_list.h"

typedef struct Property
{
    const char *name;
    const char *value;
} Property;

/* Appends a property, unless property_value is NULL or empty. */
List *property_add(List *properties, const char *property_name, const char *property_value);

/* Returns the last value of property_name, or NULL. */
const char *property_get(List *properties, const char *property_name);

/* Parses name=value pairs into *properties. Returns an error message (a sentence), or NULL. */
char *properties_parse(const char *properties_text, List **properties);

double property_get_number(List *properties, const char *property_name, double default_value);
List *property_add_number(List *properties, const char *property_name, double property_value);

/* Adjusts the properties whose values librdkafka would reject as inconsistent with another. */
List *properties_reconcile(List *properties);
