#include "postgres.h"

#include <signal.h>

#include "access/twophase.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/builtins.h"

#include "util/clock.h"
#include "catalog/settings.h"
#include "launcher/shmem.h"

#define SHMEM_NAME "weblog_ingest"
#define ROUTINE_PROBE_INTERVAL_MS 10000

Shmem *shmem = NULL;
Slot *my_slot = NULL;

static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static Size
get_shmem_size(void)
{
    return sizeof(Shmem) + pipeline_settings.max_pipelines * (sizeof(Job) + sizeof(ProbeRequest)) +
           max_worker_processes * sizeof(Slot);
}

static void
request_shared_memory(void)
{
    if (next_request_hook != NULL)
        next_request_hook();
    RequestAddinShmemSpace(get_shmem_size());
    RequestNamedLWLockTranche(SHMEM_NAME, 1);
}

static void
initialize_shared_memory(void)
{
    bool is_initialized;

    if (next_startup_hook != NULL)
        next_startup_hook();
    LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
    shmem = ShmemInitStruct(SHMEM_NAME, get_shmem_size(), &is_initialized);
    if (!is_initialized)
    {
        memset(shmem, 0, get_shmem_size());
        shmem->lock = &GetNamedLWLockTranche(SHMEM_NAME)->lock;
        shmem->job_count = pipeline_settings.max_pipelines;
        shmem->slot_count = max_worker_processes;
        shmem->jobs = (Job *) (shmem + 1);
        shmem->requests = (ProbeRequest *) (shmem->jobs + shmem->job_count);
        shmem->slots = (Slot *) (shmem->requests + shmem->job_count);
    }
    LWLockRelease(AddinShmemInitLock);
}

void
shmem_init(void)
{
    next_request_hook = shmem_request_hook;
    shmem_request_hook = request_shared_memory;
    next_startup_hook = shmem_startup_hook;
    shmem_startup_hook = initialize_shared_memory;
}

JobKey
make_pipeline_key(const char *pipeline_name)
{
    JobKey key = {KIND_PIPELINE, MyDatabaseId};

    namestrcpy(&key.name, pipeline_name);
    return key;
}

JobKey
make_publisher_key(const char *server_name, Oid mapped_role)
{
    JobKey key = {KIND_PUBLISHER, MyDatabaseId, mapped_role};

    namestrcpy(&key.name, server_name);
    return key;
}

bool
job_key_equals(const JobKey *left_key, const JobKey *right_key)
{
    return left_key->kind == right_key->kind && left_key->database == right_key->database &&
           left_key->mapped_role == right_key->mapped_role &&
           strcmp(NameStr(left_key->name), NameStr(right_key->name)) == 0;
}

Job *
job_find(const JobKey *key)
{
    foreach_job (job)
        if (job_key_equals(&job->key, key))
            return job;
    return NULL;
}

Job *
job_find_free(void)
{
    foreach_job (job)
        if (job->key.kind == KIND_NONE)
            return job;
    return NULL;
}

Job *
job_find_or_add(const JobKey *key)
{
    Job *job = job_find(key);

    if (job != NULL)
        return job;
    if ((job = job_find_free()) != NULL)
        *job = (Job){*key, .worker_count = 1, .since = GetCurrentTimestamp(),
                     .state_changed_at = get_monotonic_time(), .dead_letter_bytes = UNKNOWN_SIZE};
    else
        shmem->jobs_overflowed = true;
    return job;
}

bool
job_end_dormancy(Job *job)
{
    if (job->dormant_until == 0)
        return false;
    job->dormant_until = 0;
    job->state_changed_at = get_monotonic_time();
    return true;
}

void
job_set_state(Job *job, JobState state)
{
    if (job->state == state)
        return;
    job->since = GetCurrentTimestamp();
    job->state_changed_at = get_monotonic_time();
    job->state = state;
}

bool
is_slot_current(const Slot *slot, const Job *job)
{
    return job_key_equals(&slot->key, &job->key) && slot->generation == job->generation &&
           slot->worker_count == job->worker_count && !slot->must_stop;
}

void
job_update_state(Job *job)
{
    int healthy_count = 0;

    if (job->state >= JOB_PAUSED)
        return;
    foreach_slot (slot)
        healthy_count += is_slot_current(slot, job) && slot->is_healthy;
    if (job->failing_worker_mask != 0 || job->is_waiting_for_slot)
        job_set_state(job, JOB_RETRYING);
    else
        job_set_state(job, healthy_count == job->worker_count ? JOB_RUNNING : JOB_STARTING);
}

void
job_restart(Job *job, JobState state)
{
    job->epoch++;
    job->failing_worker_mask = 0;
    job->is_waiting_for_slot = false;
    job->failure_count = 0;
    job->next_start_at = 0;
    job->dead_letter_bytes = UNKNOWN_SIZE;
    if (job->state != JOB_RUNNING || state != JOB_STARTING)
        job_set_state(job, state);
    job_update_state(job);
}

ProbeRequest *
probe_request_find(Oid database_oid)
{
    foreach_request (request)
        if (request->database == database_oid)
            return request;
    return NULL;
}

bool
probe_request_add(Oid database_oid, int delay_ms)
{
    ProbeRequest *request = probe_request_find(database_oid);

    if (request == NULL && (request = probe_request_find(InvalidOid)) == NULL)
        return false;
    *request =
        (ProbeRequest){database_oid, .is_invalidated = true, .due_at = get_deadline(delay_ms)};
    return true;
}

void
shmem_request_probe(Oid database_oid, int delay_ms)
{
    if (!probe_request_add(database_oid, delay_ms))
        shmem->probe_all_databases = true;
    shmem_wake_launcher();
}

/* A process clears its slot before it exits, so slot->pid is never a reused PID. */
void
slot_terminate_process(Slot *slot)
{
    int pid = slot->pid;

    slot->must_stop = true;
    if (pid == 0)
        return;
    kill(pid, SIGTERM);
    kill(pid, SIGCONT);
}

void
shmem_wake_launcher(void)
{
    if (shmem->launcher_latch != NULL)
        SetLatch(shmem->launcher_latch);
}

void
shmem_wake_processes(const JobKey *key)
{
    foreach_slot (slot)
        if (job_key_equals(&slot->key, key) && slot->latch != NULL)
            SetLatch(slot->latch);
}

Job *
get_own_job(void)
{
    Job *job = job_find(&my_slot->key);

    return job != NULL && job->generation == my_slot->generation ? job : NULL;
}

static void
remove_jobs(Oid database_oid)
{
    foreach_job (job)
        if (job->key.database == database_oid)
            job->key = (JobKey){KIND_NONE};
}

void
probe_request_finish(bool has_extension)
{
    ProbeRequest *request = probe_request_find(MyDatabaseId);

    if (!has_extension)
        remove_jobs(MyDatabaseId);
    if (request == NULL || request->is_invalidated)
        return;
    *request = (ProbeRequest){InvalidOid};
    if (has_extension && max_prepared_xacts > 0)
        *request = (ProbeRequest){MyDatabaseId, .is_routine = true,
                                  .due_at = get_deadline(ROUTINE_PROBE_INTERVAL_MS)};
}

void
copy_reason(char *reason_buffer, const char *reason)
{
    strlcpy(reason_buffer, reason,
            pg_mbcliplen(reason, (int) strlen(reason), REASON_BYTES - 1) + 1);
}
