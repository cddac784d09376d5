/* Descriptions of an error that do not depend on lc_messages. */
#pragma once

/* The domain of the errors that this library raises. launcher/reason.c sets it. */
#define OWN_MESSAGE_DOMAIN "weblog_ingest"

/* The condition name of an SQLSTATE, such as "division_by_zero". NULL if PostgreSQL has none. */
const char *error_get_condition_name(int sqlstate);

/*
 * Returns the primary message of error in English, or the translated message if the translation
 * cannot be reversed.
 */
const char *error_get_untranslated_message(const ErrorData *error);
