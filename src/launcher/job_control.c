#include "postgres.h"

#include "miscadmin.h"

#include "launcher/job_control.h"

void
terminate_job_processes(const JobKey *key)
{
    foreach_slot (slot)
        if (job_key_equals(&slot->key, key))
            slot_terminate_process(slot);
}

void
terminate_database_processes(Oid database_oid, int restart_delay_ms)
{
    shmem_lock(LW_EXCLUSIVE);
    foreach_slot (slot)
    {
        if (slot->key.kind == KIND_NONE || slot->key.database != database_oid)
            continue;
        slot_terminate_process(slot);
        shmem_request_probe(database_oid, restart_delay_ms);
    }
    shmem_unlock();
}

void
request_end_offsets(const char *pipeline_name, MonotonicTime min_time)
{
    JobKey key = make_pipeline_key(pipeline_name);

    shmem_lock(LW_EXCLUSIVE);

    Job *job = job_find(&key);

    if (job != NULL && job->end_offsets_requested_at < min_time)
    {
        job->end_offsets_requested_at = min_time;
        shmem_wake_processes(&key);
    }
    shmem_unlock();
}

List *
get_job_pids(JobKey key)
{
    List *pids = NIL;

    shmem_lock(LW_SHARED);
    foreach_slot (slot)
        if (job_key_equals(&slot->key, &key))
            pids = lappend_int(pids, slot->pid);
    shmem_unlock();
    return pids;
}

int
count_processes_of_other_jobs(void)
{
    int process_count = 0;

    shmem_lock(LW_SHARED);
    foreach_job (job)
        if (job->key.kind != KIND_NONE && job->state < JOB_PAUSED &&
            is_deadline_reached(job->dormant_until) &&
            (job->key.kind != KIND_PIPELINE || job->key.database != MyDatabaseId))
            process_count += job->worker_count;
    shmem_unlock();
    return process_count;
}
