#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "catalog/pipelines.h"
#include "launcher/wake.h"

/* A rollback to a savepoint does not reset these variables, because a spurious wakeup is cheap. */
static bool must_wake_launcher;
static List *publishers_to_wake; /* of JobKey, in the transaction's memory */

static void
wake_pending_processes(void)
{
    ListCell *cell;

    shmem_lock(LW_EXCLUSIVE);
    foreach (cell, publishers_to_wake)
    {
        shmem_wake_processes(lfirst(cell));

        /* No probe is requested: it would delay the database's other jobs at every commit. */
        Job *job = job_find(lfirst(cell));

        if (job != NULL ? job_end_dormancy(job) : job_find_or_add(lfirst(cell)) != NULL)
            shmem_wake_launcher();
    }
    if (must_wake_launcher)
        shmem_request_probe(MyDatabaseId, 0);
    shmem_unlock();
}

/* COMMIT PREPARED wakes no process. Routine probes detect its changes. */
static void
handle_transaction_end(XactEvent event, void *unused_argument)
{
    if (event == XACT_EVENT_COMMIT && (must_wake_launcher || publishers_to_wake != NIL))
        wake_pending_processes();
    if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
    {
        must_wake_launcher = false;
        publishers_to_wake = NIL;
    }
}

void
wake_init(void)
{
    RegisterXactCallback(handle_transaction_end, NULL);
}

void
wake_launcher_at_commit(void)
{
    must_wake_launcher = true;
}

void
wake_publisher_at_commit(const JobKey *key)
{
    ListCell *cell;

    foreach (cell, publishers_to_wake)
        if (job_key_equals(lfirst(cell), key))
            return;

    MemoryContext old_context = MemoryContextSwitchTo(TopTransactionContext);

    publishers_to_wake = lappend(publishers_to_wake, memcpy(palloc(sizeof *key), key, sizeof *key));
    MemoryContextSwitchTo(old_context);
}

void
pipeline_mark_changed(const char *pipeline_name, bool may_run)
{
    pipeline_start_generation(pipeline_name, may_run);
    wake_launcher_at_commit();
}
