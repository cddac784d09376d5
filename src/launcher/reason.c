#include "postgres.h"

#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "postmaster/bgworker.h"

#include "util/error_text.h"
#include "util/errors.h"
#include "convert/value.h"
#include "launcher/reason.h"

#define CORE_DOMAIN PG_TEXTDOMAIN("postgres")
#define MAX_FULL_ERROR_BYTES 2000

/*
 * The linker's --wrap sends each ereport of this library here, which sets the message domain that
 * identifies our errors. Redefining TEXTDOMAIN would depend on an #include in every file.
 */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
extern typeof(errstart) __real_errstart, __wrap_errstart, __wrap_errstart_cold;

[[gnu::used]] bool
__wrap_errstart(int error_level, const char *text_domain)
{
    return __real_errstart(error_level, OWN_MESSAGE_DOMAIN);
}

[[gnu::used]] bool
__wrap_errstart_cold(int error_level, const char *text_domain)
{
    return __real_errstart(error_level, OWN_MESSAGE_DOMAIN);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static bool
has_prefix(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool
is_data_exception(const ErrorData *error)
{
    return ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_DATA_EXCEPTION;
}

/* With these SQLSTATEs, the server's messages name only objects and resources. */
static bool
is_data_free_sqlstate(int sqlstate)
{
    switch (ERRCODE_TO_CATEGORY(sqlstate))
    {
        case ERRCODE_CARDINALITY_VIOLATION:
        case ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION:
        case ERRCODE_INVALID_TRANSACTION_STATE:
        case ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION:
        case ERRCODE_TRANSACTION_ROLLBACK:
        case ERRCODE_WITH_CHECK_OPTION_VIOLATION:
        case ERRCODE_INSUFFICIENT_RESOURCES:
        case ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE:
        case ERRCODE_OPERATOR_INTERVENTION:
            return true;
        default:
            return sqlstate == ERRCODE_INSUFFICIENT_PRIVILEGE ||
                   sqlstate == ERRCODE_WRONG_OBJECT_TYPE || sqlstate == ERRCODE_GENERATED_ALWAYS ||
                   sqlstate == ERRCODE_STRING_DATA_RIGHT_TRUNCATION ||
                   sqlstate == ERRCODE_SEQUENCE_GENERATOR_LIMIT_EXCEEDED ||
                   sqlstate == ERRCODE_IO_ERROR || sqlstate == ERRCODE_DATA_CORRUPTED ||
                   sqlstate == ERRCODE_INDEX_CORRUPTED;
    }
}

/*
 * Whether error refers to the stored SQL text of a pipeline, window or function, as opposed to
 * dynamic SQL built from values. The first line of error->context identifies the caller of the
 * statement. With a translated context, only a pipeline's statement is recognized.
 */
static bool
is_about_stored_statement(const ErrorData *error)
{
    const char *error_context = error->context;

    if (error->internalpos == 0 && error->cursorpos == 0)
        return false;
    if (error_context == NULL || has_prefix(error_context, "pipeline \""))
        return true;
    if (strstr(error_context, "EXECUTE") || strstr(error_context, " at OPEN") ||
        strstr(error_context, " at RETURN QUERY"))
        return false;

    const char *innermost_frame = pnstrdup(error_context, strcspn(error_context, "\n"));

    if (has_prefix(innermost_frame, "SQL function \""))
        return strstr(innermost_frame, "\" during ") != NULL;
    return has_prefix(innermost_frame, "PL/pgSQL function ") &&
           (strstr(innermost_frame, " at SQL statement") ||
            strstr(innermost_frame, " at PERFORM") ||
            strstr(innermost_frame, " at FOR over SELECT rows"));
}

/* message_id is the untranslated format. RAISE and remote errors pass their whole text as "%s". */
bool
is_message_public(const ErrorData *error)
{
    const char *message_format = error->message_id;

    if (error->domain == NULL) /* a struct that this library has filled in */
        return true;
    if (strcmp(error->domain, OWN_MESSAGE_DOMAIN) == 0)
        return !is_data_exception(error) || error->sqlerrcode == ERRCODE_INVALID_PARAMETER_VALUE ||
               is_redacted_value_error(error) || strchr(message_format, '%') == NULL;
    if (message_format == NULL || strcmp(message_format, "%s") == 0)
        return false;
    if (strchr(message_format, '%') == NULL ||
        strcmp(message_format, "record \"%s\" has no field \"%s\"") == 0)
        return true;
    if (strcmp(error->domain, CORE_DOMAIN) != 0)
        return false;

    /* Without a context, the error was raised outside any statement. */
    return is_data_free_sqlstate(error->sqlerrcode) || is_about_stored_statement(error) ||
           (error->context == NULL && error->internalquery == NULL && !is_data_exception(error));
}

/* Prevents a name from a message or a remote server from injecting a log line. */
static char *
escape_control_characters(const char *text)
{
    StringInfoData escaped_text;

    initStringInfo(&escaped_text);
    for (; *text != '\0'; text++)
        if ((unsigned char) *text < ' ' || *text == '\x7f')
            appendStringInfo(&escaped_text, "\\x%02x", *text);
        else
            appendStringInfoChar(&escaped_text, *text);
    return escaped_text.data;
}

static char *
format_public_message(const ErrorData *error)
{
    const char *condition_name = error_get_condition_name(error->sqlerrcode);
    const char *public_message = error->message;

    if (!is_message_public(error))
        public_message = psprintf("SQL statement failed with %s (SQLSTATE %s)",
                                  condition_name ? condition_name : "an error",
                                  unpack_sql_state(error->sqlerrcode));
    return escape_control_characters(error_position[0] == '\0'
                                         ? public_message
                                         : psprintf("%s (%s)", public_message, error_position));
}

static char *
format_public_hint(const ErrorData *error)
{
    if (!is_message_public(error))
        return "The error's text may quote data, so only the pipeline's owner can see it, by "
               "calling weblog_ingest.diagnose.";
    return error->hint ? escape_control_characters(error->hint) : NULL;
}

static char *
append_sentence(char *text, const char *sentence)
{
    size_t text_length = strlen(text);
    bool has_period = text_length > 0 && text[text_length - 1] == '.';

    return sentence ? psprintf("%s%s %s", text, has_period ? "" : ".", sentence) : text;
}

char *
format_public_reason(const ErrorData *error)
{
    return append_sentence(format_public_message(error), format_public_hint(error));
}

char *
format_full_error(const ErrorData *error)
{
    const char *error_text =
        append_sentence(append_sentence(error->message, error->detail), error->hint);

    return pnstrdup(error_text,
                    pg_mbcliplen(error_text, (int) strlen(error_text), MAX_FULL_ERROR_BYTES));
}

void
log_public_error(const ErrorData *error)
{
    const char *hint = format_public_hint(error);

    ereport(WARNING, errcode(error->sqlerrcode),
            errmsg("%s: %s", MyBgworkerEntry->bgw_name, format_public_message(error)),
            hint ? errhint("%s", hint) : 0, errhidecontext(true));
}
