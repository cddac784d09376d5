#include "postgres.h"

#include "util/errors.h"
#include "catalog/crash_witnesses.h"
#include "catalog/system_catalogs.h"
#include "executor/unlogged.h"

char *
find_unlogged_target(const PipelineQuery *query)
{
    return system_catalogs_find_unlogged_table(query->targets);
}

void
check_unlogged_targets(const PipelineQuery *query)
{
    const Pipeline *pipeline = query->pipeline;
    const char *truncated_target = crash_witnesses_find_truncated_target(pipeline->name);

    if (truncated_target != NULL)
        ereport(
            ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
            errmsg("unlogged table %s was truncated by a crash or failover", truncated_target),
            errhint("Call start to continue without its rows, and use ALTER TABLE ... SET LOGGED "
                    "to prevent further loss. To reload the messages that Kafka retains, run: %s",
                    pipeline_format_call(pipeline, "seek", "'earliest-offset'")));
    crash_witnesses_record_target(pipeline->name, find_unlogged_target(query));
}

void
clear_unlogged_target_error(const char *pipeline_name)
{
    crash_witnesses_clear_truncated_target(pipeline_name);
}
