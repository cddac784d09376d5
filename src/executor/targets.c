#include "postgres.h"

#include "executor/spi.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"

#include "catalog/system_catalogs.h"
#include "executor/owner.h"
#include "executor/targets.h"

static bool
select_any_row(const Pipeline *pipeline, Oid table_oid)
{
    CallerState caller_state = switch_to_owner(pipeline);
    const char *table_name = quote_qualified_identifier(
        get_namespace_name(get_rel_namespace(table_oid)), get_rel_name(table_oid));

    SPI_connect();
    SPI_execute(psprintf("SELECT FROM %s LIMIT 1", table_name), false, 1);

    bool has_row = SPI_processed > 0;

    SPI_finish();
    restore_caller(caller_state);
    return has_row;
}

static bool
may_have_rows(const Pipeline *pipeline, Oid table_oid)
{
    if (is_topic_table(table_oid))
        return true;
    if (pg_class_aclcheck(table_oid, pipeline->owner, ACL_SELECT) == ACLCHECK_OK &&
        check_enable_rls(table_oid, pipeline->owner, true) != RLS_ENABLED)
        return select_any_row(pipeline, table_oid);

    /* The owner cannot read all rows, so only a table without pages is known to be empty. */
    return system_catalogs_may_have_rows(table_oid);
}

bool
query_could_duplicate_rows(const PipelineQuery *query)
{
    ListCell *cell;

    foreach (cell, query->targets)
        if (may_have_rows(query->pipeline, lfirst_oid(cell)))
            return true;

    /* The tables that a function writes are unknown. Assume rows if the pipeline has offsets. */
    return query->targets == NIL && query->pipeline->is_positioned;
}
