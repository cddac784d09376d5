/*
 * The publisher: the background process that publishes the outbox for one Kafka login.
 *
 * PostgreSQL and Kafka cannot commit atomically. So an INSERT into a topic only writes outbox rows,
 * and this process publishes the committed rows. The rows for one topic are an outbox queue
 * (queue.h). The scheduler (scheduler.h) selects a queue, and sender.c runs three steps:
 *
 *   claim    Durably record the ids of the oldest rows, with new checkpoint metadata (claim.h).
 *   send     In one Kafka transaction, write their messages, the checkpoint with that metadata
 *            (checkpoint.h), and the source offsets that they cover (published_offsets.h).
 *   delete   Delete the rows, and store the new checkpoint in the database.
 *
 * The process can be killed at any point. The next process recovers each queue before it sends
 * anything (recovery/recovery.c). It first opens a producer with the same transactional id, which
 * fences the old producer and makes Kafka complete or abort its transaction. Then it checks that no
 * other server has superseded this one (recovery/ownership.h), and reads the checkpoint:
 *
 *   Matches the open claim     The claimed rows were published, and are deleted.
 *   Matches the stored one     They were not published, and are claimed again.
 *   Ahead of the database      The database was restored. Batches that the published offsets
 *                              cover are deleted. Other rows that may be in the topic stop the
 *                              queue (recovery/in_doubt.h).
 *   Missing                    It expired despite the periodic refreshes (refresh.h). The queue
 *                              stops if a claim is open, or if the server has restarted since it
 *                              wrote the checkpoint.
 *
 * Invariants:
 *
 * - Every message is sent under a durable claim, and no claim is opened under a checkpoint that is
 *   old enough to expire.
 * - A producer commits no message unless the queue was recovered after the producer was opened.
 * - The rows of one worker transaction are published in one Kafka transaction.
 * - If a row may or may not have been published, the queue stops until resume_publishing is called.
 *
 * The process exits after IDLE_EXIT_TIMEOUT_MS without work. The launcher starts it again for a new
 * outbox row or for the next refresh.
 */
#include "postgres.h"

#include "commands/vacuum.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "pgstat.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "catalog/outbox_marks.h"
#include "catalog/pipelines.h"
#include "launcher/own_job.h"
#include "launcher/process.h"
#include "launcher/transaction.h"
#include "publisher/refresh.h"
#include "publisher/scheduler.h"

#define IDLE_WAIT_MS 500
#define IDLE_EXIT_TIMEOUT_MS 10000
#define VACUUM_THRESHOLD_BYTES (64 << 20)

/* The Kafka login whose queues this process publishes. */
static const char *server_name;
static Oid mapped_role;

PGDLLEXPORT void weblog_publisher_main(Datum launch_argument);

/*
 * Autovacuum runs at most once a minute by default, which can leave gigabytes of dead rows. This
 * runs its own transactions, and skips the table if another session has a conflicting lock.
 */
static void
vacuum_outbox(void)
{
    VacuumStmt vacuum_statement = {
        T_VacuumStmt,
        list_make2(makeDefElem("skip_locked", NULL, -1),
                   makeDefElem("truncate", (Node *) makeString("false"), -1)),
        list_make1(makeVacuumRelation(outbox_make_range_var(), InvalidOid, NIL)), true};
    MemoryContext context = PortalContext = CurrentMemoryContext;

    transaction_begin();
    ExecVacuum(make_parsestate(NULL), &vacuum_statement, true);
    MemoryContextSwitchTo(context);
    PortalContext = NULL;
    PushActiveSnapshot(GetTransactionSnapshot());
    transaction_commit();
}

static List *
list_refreshable_topics(void)
{
    transaction_begin();

    List *topics =
        can_run_publishers() ? outbox_marks_list_refreshable_topics(server_name, mapped_role) : NIL;

    transaction_commit();
    return topics;
}

static void
schedule_due_refreshes(void)
{
    List *topics = refresh_start_if_due() ? list_refreshable_topics() : NIL;

    for (int i = 0; i < list_length(topics); i++)
        scheduler_request_refresh(list_nth(topics, i));
}

/* If a row is inserted concurrently, the probe after the exit restarts the job. */
[[noreturn]] static void
exit_idle_publisher(void)
{
    bool has_checkpoints = list_refreshable_topics() != NIL;

    if (scheduler_stats.unvacuumed_bytes > 0)
        vacuum_outbox();
    job_suspend_publisher(has_checkpoints);
    process_exit_normally();
}

static void
wait_for_work(void)
{
    pgstat_report_stat(true);
    WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, IDLE_WAIT_MS,
              PG_WAIT_EXTENSION);
    ResetLatch(MyLatch);
}

static void
run_publisher(void)
{
    server_name = pstrdup(NameStr(my_slot->key.name));
    mapped_role = my_slot->key.mapped_role;
    scheduler_init(server_name, mapped_role);

    MemoryContext iteration_context =
        AllocSetContextCreate(CurrentMemoryContext, "publisher iteration", ALLOCSET_DEFAULT_SIZES);

    for (MemoryContextSwitchTo(iteration_context); !process_must_stop();
         MemoryContextReset(iteration_context))
    {
        schedule_due_refreshes();

        bool has_served = scheduler_serve_next_queue();

        has_served |= scheduler_refresh_next_queue();
        if (scheduler_stats.unvacuumed_bytes >= VACUUM_THRESHOLD_BYTES)
        {
            vacuum_outbox();
            scheduler_stats.unvacuumed_bytes = 0;
        }
        if (!has_served && is_older_than(scheduler_stats.last_pending_at, IDLE_EXIT_TIMEOUT_MS))
            exit_idle_publisher();
        if (!has_served)
            wait_for_work();
    }
}

void
weblog_publisher_main(Datum launch_argument)
{
    process_main(launch_argument, run_publisher);
}
