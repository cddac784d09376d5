#include "postgres.h"

#include "miscadmin.h"

#include "launcher/own_job.h"

WorkerFlags
get_worker_flags(void)
{
    WorkerFlags flags = {0};

    shmem_lock(LW_SHARED);

    const Job *job = get_own_job();

    if (job != NULL)
        flags = (WorkerFlags){!is_deadline_reached(job->serialize_commits_until),
                              job->end_offsets_requested_at,
                              !is_deadline_reached(job->small_fetches_until)};
    shmem_unlock();
    return flags;
}

void
job_enable_small_fetches(int duration_ms)
{
    LWLockReleaseAll();
    shmem_lock(LW_EXCLUSIVE);

    Job *job = get_own_job();

    if (job != NULL)
        job->small_fetches_until = get_deadline(duration_ms);
    shmem_unlock();
}

int64
job_add_dead_letter_bytes(int64 byte_count)
{
    int64 total_bytes = UNKNOWN_SIZE;

    shmem_lock(LW_EXCLUSIVE);

    Job *job = get_own_job();

    if (job != NULL && job->dead_letter_bytes != UNKNOWN_SIZE)
        total_bytes = job->dead_letter_bytes += byte_count;
    shmem_unlock();
    return total_bytes;
}

void
job_set_dead_letter_bytes(int64 byte_count)
{
    shmem_lock(LW_EXCLUSIVE);

    Job *job = get_own_job();

    if (job != NULL)
        job->dead_letter_bytes = byte_count;
    shmem_unlock();
}

bool
job_was_throttled(int max_age_ms)
{
    shmem_lock(LW_SHARED);

    const Job *job = get_own_job();
    bool was_throttled = job != NULL && !is_older_than(job->throttled_at, max_age_ms);

    shmem_unlock();
    return was_throttled;
}

RefreshSchedule
job_get_refresh_schedule(void)
{
    RefreshSchedule schedule = {PG_INT64_MAX, .is_interval_current = true};

    shmem_lock(LW_SHARED);

    const Job *job = get_own_job();

    if (job != NULL)
        schedule = job->refresh;
    shmem_unlock();
    return schedule;
}

void
job_set_refresh_schedule(RefreshSchedule schedule)
{
    shmem_lock(LW_EXCLUSIVE);

    Job *job = get_own_job();

    if (job != NULL)
        job->refresh = schedule;
    shmem_unlock();
}

void
job_suspend_publisher(bool needs_refresh)
{
    shmem_lock(LW_EXCLUSIVE);

    Job *job = job_find(&my_slot->key);

    if (job != NULL && needs_refresh)
        job->dormant_until = job->refresh.due_at;
    else if (job != NULL)
        job->key = (JobKey){KIND_NONE};
    shmem_request_probe(MyDatabaseId, 0);
    shmem_unlock();
}
