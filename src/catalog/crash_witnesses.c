#include "postgres.h"

#include "catalog/crash_witnesses.h"
#include "catalog/query.h"

char *
crash_witnesses_find_truncated_target(const char *pipeline_name)
{
    Rows rows = execute_catalog_query(
        "SELECT unlogged_target FROM weblog_ingest.run_marks"
        " WHERE pipeline = $1 AND unlogged_target IS NOT NULL"
        " AND NOT EXISTS (SELECT FROM weblog_ingest.crash_witnesses WHERE pipeline = $1)",
        make_text_arg(pipeline_name));

    return rows.count > 0 ? get_text_column(rows, 0, "unlogged_target") : NULL;
}

void
crash_witnesses_record_target(const char *pipeline_name, const char *target_table_name)
{
    execute_catalog_query(
        "WITH updated_run_marks AS (UPDATE weblog_ingest.run_marks SET unlogged_target = $2"
        "  WHERE pipeline = $1 AND unlogged_target IS DISTINCT FROM $2)"
        " INSERT INTO weblog_ingest.crash_witnesses SELECT $1 WHERE $2 IS NOT NULL"
        " ON CONFLICT DO NOTHING",
        make_text_arg(pipeline_name), make_text_arg(target_table_name));
}

void
crash_witnesses_clear_truncated_target(const char *pipeline_name)
{
    execute_catalog_query(
        "UPDATE weblog_ingest.run_marks SET unlogged_target = NULL WHERE pipeline = $1"
        " AND NOT EXISTS (SELECT FROM weblog_ingest.crash_witnesses WHERE pipeline = $1)",
        make_text_arg(pipeline_name));
}
