/*
 * The launcher keeps the required processes running. It is not connected to a database.
 *
 * Shared memory (shmem.h) has a job for each pipeline and each publisher, and a slot for each
 * process. A probe is a short-lived process that connects to one database and synchronizes the jobs
 * with its tables. A probe is requested when a change commits, when a worker detects that its
 * pipeline has changed, and for all databases when the launcher starts. Each iteration of the
 * launcher stops obsolete processes, starts the probes that are due, and starts missing processes.
 *
 * A job has one of these states:
 *
 *   starting      Its processes are launched, and not all have reported healthy yet.
 *   running       All its processes have reported healthy.
 *   retrying      A process has failed. The next starts after a backoff that doubles up to 5
 *                 seconds.
 *   paused        A user has paused it, or the database is a copy. No process starts.
 *   unconfigured  A setting is missing. No process starts until a reload or a change.
 *   failed        Operator intervention is required. No process starts until a reload or a change.
 *
 * Invariants:
 *
 * - Only the launcher starts processes, and none restarts automatically, so every failure is
 *   subject to backoff.
 * - Probes can rebuild everything in shared memory, so a crash loses no state.
 * - No worker of a new generation starts while one of the old generation is running. Exactly-once
 *   does not depend on this: the pipeline's lock and the offsets fence a stale worker
 *   (worker/commit.c).
 * - Probes and publishers have priority over pipeline workers for background worker slots.
 * - A database's jobs start no process while a probe of it is pending, as they may be out of date.
 */
#include "postgres.h"

#include <signal.h>

#include "access/heapam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "util/clock.h"
#include "compat.h"
#include "catalog/settings.h"
#include "launcher/spawn.h"

#define BUSY_WAIT_MS 50
#define IDLE_WAIT_MS 1000
#define PROBE_RETRY_MS 5000
#define STOP_TIMEOUT_MS 5000
#define EVICTION_INTERVAL_MS 500

/* Probes run serially to save worker slots, unless a probe exceeds this duration. */
#define SERIAL_PROBE_TIMEOUT_MS 1000

PGDLLEXPORT void weblog_launcher_main(Datum unused_argument);

/* OIDs of the databases that probe_all_databases has not yet queued a probe request for. */
static List *unprobed_databases;

/*
 * Returns the OIDs of connectable databases. Skips templates, because a connection to one makes
 * CREATE DATABASE fail.
 */
static List *
list_databases(void)
{
    MemoryContext context = CurrentMemoryContext;
    List *database_oids = NIL;
    HeapTuple tuple;

    StartTransactionCommand();
    (void) GetTransactionSnapshot();
    MemoryContextSwitchTo(context);

    Relation database_catalog = table_open(DatabaseRelationId, AccessShareLock);
    TableScanDesc scan = table_beginscan_catalog(database_catalog, 0, NULL);

    while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
    {
        Form_pg_database database = (Form_pg_database) GETSTRUCT(tuple);

        if (database->datallowconn && !database->datistemplate &&
            !database_is_invalid_form(database))
            database_oids = lappend_oid(database_oids, database->oid);
    }
    table_endscan(scan);
    table_close(database_catalog, AccessShareLock);
    CommitTransactionCommand();
    MemoryContextSwitchTo(context);
    return database_oids;
}

static void
remove_dropped_databases(List *database_oids, MonotonicTime listed_at)
{
    foreach_job (job)
        if (job->key.kind != KIND_NONE && !list_member_oid(database_oids, job->key.database))
            job->key = (JobKey){KIND_NONE};

    /* A request that is due after listed_at may be for a newly created database. */
    foreach_request (request)
        if (request->database && request->due_at < listed_at &&
            !list_member_oid(database_oids, request->database))
            request->database = InvalidOid;
}

static void
enqueue_database_probes(List *database_oids)
{
    if (shmem->probe_all_databases)
    {
        MemoryContext old_context = MemoryContextSwitchTo(TopMemoryContext);

        list_free(unprobed_databases);
        unprobed_databases = list_copy(database_oids);
        MemoryContextSwitchTo(old_context);
        shmem->probe_all_databases = false;
    }

    int free_request_count = shmem->job_count / 4 + 1;

    foreach_request (request)
        free_request_count -= request->database && !request->is_routine;
    while (unprobed_databases != NIL && free_request_count-- > 0 &&
           probe_request_add(llast_oid(unprobed_databases), 0))
        unprobed_databases = list_delete_last(unprobed_databases);
}

static bool
may_start_probe(Oid database_oid)
{
    foreach_slot (slot)
        if (slot->key.kind == KIND_PROBE &&
            (slot->key.database == database_oid ||
             !is_older_than(slot->launched_at, SERIAL_PROBE_TIMEOUT_MS)))
            return false;
    return true;
}

/* Records that a probe or a publisher has found no free worker slot. See evict_worker. */
static bool is_slot_reserved;

/* Starts the probes that are due. Returns whether a start is still pending. */
static bool
start_probes(void)
{
    bool has_pending_start = false;

    shmem->is_probe_waiting_for_slot = false;
    foreach_request (request)
    {
        if (!request->database)
            continue;
        has_pending_start = has_pending_start || !request->is_routine;
        if (!is_deadline_reached(request->due_at) || !may_start_probe(request->database))
            continue;
        if (!spawn_probe(request->database))
        {
            shmem->is_probe_waiting_for_slot = is_out_of_worker_slots();
            is_slot_reserved |= !request->is_routine;
            return true;
        }
        request->is_invalidated = false;
        request->due_at = get_deadline(PROBE_RETRY_MS);
    }
    return has_pending_start;
}

static bool
should_job_run(const Job *job)
{
    return job != NULL && job->key.kind != KIND_NONE && job->state < JOB_PAUSED &&
           pipeline_settings.enabled && is_deadline_reached(job->dormant_until);
}

static void
request_stop(Slot *slot)
{
    slot->must_stop = true;
    slot->stop_requested_at = get_monotonic_time();
    if (slot->latch != NULL)
        SetLatch(slot->latch);
}

/*
 * A process that has not exited after STOP_TIMEOUT_MS is terminated, as it blocks its replacement.
 */
static void
stop_obsolete_processes(void)
{
    foreach_slot (slot)
    {
        if (slot->key.kind < KIND_PIPELINE)
            continue;

        const Job *job = job_find(&slot->key);

        if (!slot->must_stop && (!should_job_run(job) || !is_slot_current(slot, job)))
            request_stop(slot);
        else if (slot->stop_requested_at != 0 &&
                 is_older_than(slot->stop_requested_at, STOP_TIMEOUT_MS))
            slot_terminate_process(slot);
    }
}

/*
 * Returns whether a process of job has this worker index. Also returns true while any process of
 * job is stopping, so that generations never overlap.
 */
static bool
is_worker_index_in_use(const Job *job, int worker_index)
{
    foreach_slot (slot)
        if (job_key_equals(&slot->key, &job->key) &&
            (slot->index == worker_index || slot->must_stop))
            return true;
    return false;
}

/* Starts the missing processes of job. Returns whether a start is still pending. */
static bool
start_processes(Job *job)
{
    const ProbeRequest *request = probe_request_find(job->key.database);
    bool may_start = is_deadline_reached(job->next_start_at) && (!request || request->is_routine);
    bool has_pending_start = false;
    bool has_start_failed = false;

    for (int worker_index = 0; worker_index < job->worker_count && !has_start_failed;
         worker_index++)
    {
        if (is_worker_index_in_use(job, worker_index))
            continue;
        has_start_failed = may_start && ((is_slot_reserved && job->key.kind == KIND_PIPELINE) ||
                                         !spawn_job_process(job, worker_index));
        is_slot_reserved |= has_start_failed && job->key.kind == KIND_PUBLISHER;
        has_pending_start = has_pending_start || has_start_failed || !may_start;
    }
    if (may_start)
        job->is_waiting_for_slot = has_start_failed && is_out_of_worker_slots();
    job_update_state(job);
    return has_pending_start;
}

static bool
start_jobs(JobKind kind)
{
    bool has_pending_start = false;

    foreach_job (job)
        if (job->key.kind == kind && should_job_run(job) && start_processes(job))
            has_pending_start = true;
    return has_pending_start;
}

/*
 * Stops the most recently launched worker to free its slot. Workers run indefinitely, so they could
 * otherwise starve a publisher or a probe. The pipeline reports that no slot is available, and gets
 * the next free one.
 */
static void
evict_worker(void)
{
    static MonotonicTime slot_freed_at;
    Slot *newest_slot = NULL;

    foreach_slot (slot)
    {
        if (slot->key.kind == KIND_PROBE || slot->must_stop)
            slot_freed_at = get_monotonic_time();
        if (slot->key.kind == KIND_PIPELINE &&
            (newest_slot == NULL || slot->launched_at > newest_slot->launched_at))
            newest_slot = slot;
    }
    /* The postmaster releases the slot of a process shortly after its exit. */
    if (newest_slot == NULL || !is_older_than(slot_freed_at, EVICTION_INTERVAL_MS))
        return;
    request_stop(newest_slot);
    slot_freed_at = get_monotonic_time();
}

/* A job that did not fit in the job array is added by a probe, so all databases are probed. */
static void
retry_overflowed_jobs(void)
{
    if (!shmem->jobs_overflowed || job_find_free() == NULL)
        return;
    shmem->jobs_overflowed = false;
    shmem->probe_all_databases = true;
}

/* Runs one iteration of the launcher. Returns whether a process start is still pending. */
static bool
reconcile_processes(void)
{
    MonotonicTime listed_at = get_monotonic_time();
    List *database_oids = list_databases();

    shmem_lock(LW_EXCLUSIVE);
    remove_dropped_databases(database_oids, listed_at);
    retry_overflowed_jobs();
    enqueue_database_probes(database_oids);
    reclaim_unattached_slots();
    stop_obsolete_processes();

    is_slot_reserved = false;

    bool has_pending_start = start_probes();

    has_pending_start |= start_jobs(KIND_PUBLISHER);
    has_pending_start |= start_jobs(KIND_PIPELINE);
    if (is_slot_reserved && is_out_of_worker_slots())
        evict_worker();
    shmem_unlock();
    warn_if_out_of_worker_slots();
    return has_pending_start;
}

/* Reloaded settings may fix the cause of a failure, or change the number of workers. */
static void
restart_jobs_after_reload(void)
{
    shmem_lock(LW_EXCLUSIVE);
    foreach_job (job)
    {
        if (job->key.kind == KIND_NONE || job->state == JOB_PAUSED)
            continue;
        if (job->state == JOB_RETRYING)
            job->next_start_at = 0;
        else
            job_restart(job, JOB_STARTING);
        shmem_request_probe(job->key.database, 0);
    }

    /* A new process ignores the postmaster's SIGHUP until it has installed its own handler. */
    foreach_slot (slot)
    {
        slot->must_reload = slot->key.kind != KIND_NONE;
        if (slot->pid != 0)
            kill(slot->pid, SIGHUP);
    }
    shmem_unlock();
}

static void
set_launcher_latch(int exit_code, Datum latch_datum)
{
    shmem_lock(LW_EXCLUSIVE);
    shmem->launcher_latch = (Latch *) DatumGetPointer(latch_datum);
    shmem->probe_all_databases = true;
    shmem_unlock();
}

void
weblog_launcher_main(Datum unused_argument)
{
    MemoryContext iteration_context =
        AllocSetContextCreate(TopMemoryContext, "launcher loop", ALLOCSET_DEFAULT_SIZES);

    pqsignal(SIGHUP, SignalHandlerForConfigReload);
    pqsignal(SIGTERM, die);
    before_shmem_exit(set_launcher_latch, PointerGetDatum(NULL));
    BackgroundWorkerUnblockSignals();
    BackgroundWorkerInitializeConnection(NULL, NULL, 0);
    set_launcher_latch(0, PointerGetDatum(MyLatch));
    for (;;)
    {
        MemoryContextSwitchTo(iteration_context);
        if (ConfigReloadPending)
        {
            ConfigReloadPending = false;
            ProcessConfigFile(PGC_SIGHUP);
            restart_jobs_after_reload();
        }
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
                  reconcile_processes() ? BUSY_WAIT_MS : IDLE_WAIT_MS, PG_WAIT_EXTENSION);
        ResetLatch(MyLatch);
        CHECK_FOR_INTERRUPTS();
        MemoryContextReset(iteration_context);
    }
}
