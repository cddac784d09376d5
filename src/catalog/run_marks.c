#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/guc.h"

#include "catalog/query.h"
#include "catalog/run_marks.h"

int64
pipeline_get_generation(const char *pipeline_name)
{
    Rows rows = execute_catalog_query(
        "SELECT generation FROM weblog_ingest.run_marks"
        " WHERE pipeline = $1 AND database = $2 AND CASE WHEN $1 = ''"
        "  THEN EXISTS (SELECT FROM weblog_ingest.identity)"
        "  ELSE EXISTS (SELECT FROM weblog_ingest.pipelines WHERE name = $1) END",
        make_text_arg(pipeline_name), make_oid_arg(MyDatabaseId));

    return rows.count > 0 ? get_int64_column(rows, 0, "generation") : NO_GENERATION;
}

/*
 * The generation is the full transaction ID, which is never reused, even after DROP EXTENSION.
 * session_replication_role is set to "origin", because the trigger keep_subscriber_paused treats
 * any session with the value "replica" as a logical replication worker.
 */
void
pipeline_start_generation(const char *pipeline_name, bool may_run)
{
    if (!may_run && pipeline_get_generation(pipeline_name) == NO_GENERATION)
        return;

    int guc_nest_level = NewGUCNestLevel();

    set_config_option("session_replication_role", "origin", PGC_SUSET, PGC_S_SESSION,
                      GUC_ACTION_SAVE, true, 0, false);
    execute_catalog_query(
        "INSERT INTO weblog_ingest.run_marks VALUES ($1, $2, $3) ON CONFLICT (pipeline)"
        " DO UPDATE SET database = $2, generation = $3, changed_at = now(), finished = false",
        make_text_arg(pipeline_name), make_oid_arg(MyDatabaseId),
        make_int64_arg((int64) U64FromFullTransactionId(GetTopFullTransactionId())));
    AtEOXact_GUC(false, guc_nest_level);
}

void
pipeline_mark_finished(const char *pipeline_name)
{
    execute_catalog_query("UPDATE weblog_ingest.run_marks SET finished = true WHERE pipeline = $1",
                          make_text_arg(pipeline_name));
}

bool
can_run_publishers(void)
{
    return pipeline_get_generation(PUBLISHERS_RUN_MARK) != NO_GENERATION;
}
