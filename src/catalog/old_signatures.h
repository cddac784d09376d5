/*
 * The function signatures that dumps of 0.1.0 and 0.2.0 name in their GRANT statements.
 * sql/install/6-old-dumps.sql defines the functions that this module calls.
 */
#pragma once

/* argument_types is a comma-separated list of type names, as format_type prints them. */
bool is_old_signature(const char *function_name, const char *argument_types);

/* Converts EXECUTE grants on the extension's functions to the current privileges. */
void migrate_function_grants(void);
