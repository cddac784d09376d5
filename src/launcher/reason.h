/*
 * The text of an error, as the views and the server log show it.
 *
 * pg_monitor reads those, and must not see the data of messages or tables. An error can quote a
 * value under any SQLSTATE, so its message is shown only if it is known to quote none. Otherwise
 * the reason names the condition, and only the pipeline's owner can read the full text.
 */
#pragma once

/* Whether the primary message of error is known to contain no message or table data. */
bool is_message_public(const ErrorData *error);

/* Returns the public message and hint, with control characters escaped. */
char *format_public_reason(const ErrorData *error);

/* Returns the unredacted message, detail and hint. Only the pipeline's owner may read them. */
char *format_full_error(const ErrorData *error);

/* Logs the public message and hint as a warning. */
void log_public_error(const ErrorData *error);
