#include "postgres.h"

#include "catalog/identity.h"
#include "catalog/pipelines.h"
#include "catalog/system_catalogs.h"
#include "launcher/wake.h"
#include "publisher/recovery/identity.h"

static void
reject_logical_subscriber(void)
{
    if (system_catalogs_is_offsets_subscribed())
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("cannot start pipelines or publishers in a database that receives its "
                       "pipelines by logical replication"),
                errdetail("Each event would be both loaded from Kafka and replicated from the "
                          "source database."),
                errhint("Drop the subscription first."));
}

/*
 * The original database may still be running, and must not be fenced by its copy. Recovery reads
 * the checkpoints of the previous identity once more, to find outbox rows that the original
 * published.
 */
void
identity_adopt_database(void)
{
    if (can_run_publishers())
        return;
    pipeline_lock(PUBLISHERS_RUN_MARK, ExclusiveLock);
    if (can_run_publishers())
        return;
    reject_logical_subscriber();
    identity_generate_new();
    identity_sync_sequences();
    pipeline_mark_changed(PUBLISHERS_RUN_MARK, true);
}
