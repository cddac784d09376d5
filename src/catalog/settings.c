#include "postgres.h"

#include "miscadmin.h"
#include "utils/guc.h"

#include "util/text.h"
#include "catalog/query.h"
#include "catalog/settings.h"
#include "catalog/position_syntax.h"

PipelineSettings pipeline_settings;

const EnumOption on_error_names[] = {
    {"dead_letter", ON_ERROR_DEAD_LETTER}, {"null", ON_ERROR_NULL}, {"stop", ON_ERROR_STOP}, {0}};

static bool
check_startup_mode(char **new_value, void **extra_data, GucSource source)
{
    StartPosition start_position;

    if (parse_start_position(*new_value, &start_position) &&
        start_position.kind != START_SKIP_MISSING)
        return true;
    GUC_check_errhint(START_POSITION_HINT);
    return false;
}

static void
define_int_setting(const char *setting_name, const char *description, int *setting_variable,
                   int default_value, int min_value, int max_value, int unit_flag)
{
    DefineCustomIntVariable(setting_name, description, NULL, setting_variable, default_value,
                            min_value, max_value, PGC_SUSET, unit_flag, NULL, NULL, NULL);
}

static void
define_pipeline_defaults(PipelineSettings *settings)
{
    DefineCustomStringVariable("weblog_ingest.group_id",
                               "Sets the consumer group of the built-in pipeline weblog.", NULL,
                               &settings->group_id, get_environment_variable("KAFKA_GROUP"),
                               PGC_SUSET, 0, NULL, NULL, NULL);
    DefineCustomStringVariable("weblog_ingest.startup_mode",
                               "Sets the position at which a new pipeline starts reading.", NULL,
                               &settings->startup_mode, "group-offsets", PGC_SUSET, 0,
                               check_startup_mode, NULL, NULL);
    DefineCustomEnumVariable("weblog_ingest.on_error", "Sets the action for an invalid message.",
                             NULL, &settings->on_error, ON_ERROR_DEAD_LETTER, on_error_names,
                             PGC_SUSET, 0, NULL, NULL, NULL);
    define_int_setting("weblog_ingest.workers", "Sets the number of workers per pipeline.",
                       &settings->worker_count, 1, 1, MAX_WORKERS, 0);
    define_int_setting("weblog_ingest.batch_size",
                       "Sets the maximum number of messages per transaction.",
                       &settings->batch_size, 10000, 1, MAX_BATCH_SIZE, 0);
    define_int_setting("weblog_ingest.batch_timeout",
                       "Sets the maximum time to wait for a batch to fill.",
                       &settings->batch_timeout_ms, 20, 0, MAX_BATCH_TIMEOUT_MS, GUC_UNIT_MS);
    define_int_setting("weblog_ingest.max_dead_letter_size",
                       "Sets the size of dead letters above which a pipeline fails.",
                       &settings->max_dead_letter_kb, 1024 * 1024, 0, PG_INT32_MAX, GUC_UNIT_KB);
    define_int_setting("weblog_ingest.dead_letter_retention",
                       "Sets the age at which dead letters are deleted; 0 disables deletion.",
                       &settings->dead_letter_retention_s, 0, 0, PG_INT32_MAX, GUC_UNIT_S);
}

void
pipeline_define_settings(void)
{
    DefineCustomBoolVariable("weblog_ingest.enabled", "Enables pipelines and publishers.", NULL,
                             &pipeline_settings.enabled, true, PGC_SIGHUP, 0, NULL, NULL, NULL);
    if (process_shared_preload_libraries_in_progress)
        DefineCustomIntVariable(
            "weblog_ingest.max_pipelines",
            "Sets the maximum number of pipelines and publishers in all databases.", NULL,
            &pipeline_settings.max_pipelines, 256, 1, 10000, PGC_POSTMASTER, 0, NULL, NULL, NULL);
    define_pipeline_defaults(&pipeline_settings);
    define_int_setting(
        "weblog_ingest.stall_timeout",
        "Sets the time without progress after which a pipeline with a backlog is stalled.",
        &pipeline_settings.stall_timeout_ms, 30000, 100, MAX_BATCH_TIMEOUT_MS, GUC_UNIT_MS);
}

void
apply_database_settings(void)
{
    Rows rows = execute_catalog_query(
        "SELECT split_part(s, '=', 1) AS name, substr(s, strpos(s, '=') + 1) AS value"
        " FROM pg_db_role_setting, unnest(setconfig) s"
        " WHERE setdatabase = $1 AND setrole = 0 AND s LIKE 'weblog\\_ingest.%'",
        make_oid_arg(MyDatabaseId));

    for (int i = 0; i < rows.count; i++)
        set_config_option(get_text_column(rows, i, "name"), get_text_column(rows, i, "value"),
                          PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, WARNING, false);
}
