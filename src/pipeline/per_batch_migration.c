#include "postgres.h"

#include "util/errors.h"
#include "catalog/pipelines.h"
#include "executor/batching.h"
#include "executor/owner.h"
#include "executor/statements.h"
#include "pipeline/per_batch_migration.h"

typedef struct Migration
{
    const Pipeline *pipeline;
    bool per_batch;
} Migration;

/* Applies the rule of 0.2.0: a query of 0.1.0 runs per batch if it groups or compares messages. */
static void
infer_per_batch(void *migration_pointer)
{
    Migration *migration = migration_pointer;
    CallerState caller_state = switch_to_owner(migration->pipeline);
    QueryProperties properties = analyze_query_properties(
        statements_prepare(migration->pipeline->query, "pipeline", 0, NULL)->queries);

    restore_caller(caller_state);
    migration->per_batch = properties.has_grouping || properties.comparing_construct != NULL;
}

void
migrate_per_batch(const char *pipeline_name)
{
    const Pipeline *pipeline = pipeline_load(pipeline_name);

    if (pipeline == NULL || !pipeline->needs_per_batch_migration)
        return;

    /* A query that cannot be parsed now keeps its last mode, which in 0.1.0 was always per batch.
     */
    Migration migration = {pipeline, !pipeline->last_ran_per_message};

    run_and_roll_back(infer_per_batch, &migration);
    pipeline_update_column(pipeline_name, "per_batch", make_bool_arg(migration.per_batch));
}
