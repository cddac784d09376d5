#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "utils/guc.h"
#include "utils/snapmgr.h"

#include "catalog/version.h"
#include "launcher/process.h"
#include "launcher/transaction.h"

void
transaction_begin(void)
{
    MemoryContext context = CurrentMemoryContext;

    SetCurrentStatementStartTimestamp();
    StartTransactionCommand();
    MemoryContextSwitchTo(context);
    PushActiveSnapshot(GetTransactionSnapshot());
    if (!catalog_try_open())
        process_exit_normally();
}

void
transaction_commit(void)
{
    MemoryContext context = CurrentMemoryContext;

    /* An offset sent to Kafka must belong to a commit that survives a crash or a failover. */
    if (synchronous_commit < SYNCHRONOUS_COMMIT_ON)
        set_config_option("synchronous_commit", "on", PGC_SUSET, PGC_S_SESSION, GUC_ACTION_LOCAL,
                          true, 0, false);
    PopActiveSnapshot();
    process_is_committing = true;
    CHECK_FOR_INTERRUPTS();
    CommitTransactionCommand();
    process_is_committing = false;
    MemoryContextSwitchTo(context);
    CHECK_FOR_INTERRUPTS();
    pgstat_report_stat(false);
    pgstat_report_activity(STATE_IDLE, NULL);
}

void
transaction_abort(void)
{
    MemoryContext context = CurrentMemoryContext;

    AbortOutOfAnyTransaction();
    MemoryContextSwitchTo(context);
}
