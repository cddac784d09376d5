#include "postgres.h"

#include "miscadmin.h"

#include "util/clock.h"
#include "launcher/spawn.h"

#define ATTACH_TIMEOUT_MS 10000
#define REAP_TIME_MS 300
#define WARNING_INTERVAL_MS 60000

static MonotonicTime first_failure_at;
static MonotonicTime last_failure_at;

static BackgroundWorker
make_background_worker(const char *process_type, const char *function_name)
{
    /* On a standby, no process starts until promotion. */
    BackgroundWorker worker = {.bgw_flags =
                                   BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
                               .bgw_start_time = BgWorkerStart_RecoveryFinished,
                               .bgw_restart_time = BGW_NEVER_RESTART,
                               .bgw_library_name = "weblog_ingest"};

    snprintf(worker.bgw_type, BGW_MAXLEN, "weblog_ingest %s", process_type);
    strlcpy(worker.bgw_name, worker.bgw_type, BGW_MAXLEN);
    strlcpy(worker.bgw_function_name, function_name, BGW_MAXLEN);
    return worker;
}

void
launcher_register(void)
{
    BackgroundWorker launcher_worker = make_background_worker("launcher", "weblog_launcher_main");

    launcher_worker.bgw_restart_time = 1;
    RegisterBackgroundWorker(&launcher_worker);
}

static Slot *
find_free_slot(void)
{
    foreach_slot (slot)
        if (slot->key.kind == KIND_NONE)
            return slot;
    return NULL;
}

static bool
spawn_process(BackgroundWorker worker, Slot new_slot)
{
    Slot *slot = find_free_slot();

    new_slot.launch_id = ++shmem->launch_count;
    new_slot.launched_at = get_monotonic_time();
    worker.bgw_main_arg = UInt32GetDatum(new_slot.launch_id);
    worker.bgw_notify_pid = MyProcPid;
    if (slot != NULL && RegisterDynamicBackgroundWorker(&worker, NULL))
    {
        *slot = new_slot;
        return true;
    }
    if (is_older_than(last_failure_at, REAP_TIME_MS))
        first_failure_at = new_slot.launched_at;
    last_failure_at = new_slot.launched_at;
    return false;
}

bool
spawn_probe(Oid database_oid)
{
    return spawn_process(make_background_worker("probe", "weblog_probe_main"),
                         (Slot){{KIND_PROBE, database_oid}});
}

bool
spawn_job_process(const Job *job, int worker_index)
{
    BackgroundWorker worker = job->key.kind == KIND_PIPELINE
                                  ? make_background_worker("worker", "weblog_worker_main")
                                  : make_background_worker("publisher", "weblog_publisher_main");

    snprintf(worker.bgw_name, BGW_MAXLEN, "%s %s", pstrdup(worker.bgw_type),
             NameStr(job->key.name));
    return spawn_process(worker, (Slot){job->key, .owner = job->owner,
                                        .generation = job->generation, .epoch = job->epoch,
                                        .index = worker_index, .worker_count = job->worker_count});
}

bool
is_out_of_worker_slots(void)
{
    return !is_older_than(last_failure_at, REAP_TIME_MS) &&
           last_failure_at - first_failure_at >= REAP_TIME_MS * 1000;
}

void
warn_if_out_of_worker_slots(void)
{
    static MonotonicTime warned_at;

    if (!is_out_of_worker_slots() || !is_older_than(warned_at, WARNING_INTERVAL_MS))
        return;
    warned_at = get_monotonic_time();
    ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
            errmsg("weblog_ingest is out of background worker slots"), errhint(WORKER_SLOT_HINT));
}

void
reclaim_unattached_slots(void)
{
    foreach_slot (slot)
        if (slot->key.kind != KIND_NONE && slot->pid == 0 &&
            is_older_than(slot->launched_at, ATTACH_TIMEOUT_MS))
            *slot = (Slot){0};
}
