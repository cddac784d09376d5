#include "postgres.h"

#include "util/clock.h"
#include "util/errors.h"
#include "launcher/failure.h"
#include "launcher/shmem.h"

#define MIN_BACKOFF_MS 100
#define MAX_BACKOFF_MS 5000
#define LOG_INTERVAL_MS 60000
#define MIN_LOG_INTERVAL_MS 1000
#define SERIALIZED_COMMIT_DURATION_MS 60000

/* Returns whether an error with sqlstate may be logged now, and if so records the time. */
static bool
check_log_rate_limit(Job *job, int sqlstate)
{
    bool is_new_error = job->logged_sqlstate != sqlstate || job->state > JOB_PAUSED;

    if (!is_older_than(job->logged_at, is_new_error ? MIN_LOG_INTERVAL_MS : LOG_INTERVAL_MS))
        return false;
    job->logged_at = get_monotonic_time();
    job->logged_sqlstate = sqlstate;
    return true;
}

static void
apply_backoff(Job *job, int sqlstate)
{
    int delay_ms = Min(MIN_BACKOFF_MS << Min(job->failure_count, 10), MAX_BACKOFF_MS);

    job->failure_count++;
    job->failing_worker_mask |= UINT64CONST(1) << my_slot->index;
    job->next_start_at = get_deadline(delay_ms);
    if (sqlstate == ERRCODE_T_R_DEADLOCK_DETECTED)
        job->serialize_commits_until = get_deadline(SERIALIZED_COMMIT_DURATION_MS);
    job_update_state(job);
}

/* Updates the job's state for an error. Returns whether the error should be logged. */
static bool
record_failure(Job *job, int sqlstate, const char *reason)
{
    bool is_permanent =
        sqlstate == ERRCODE_UNCONFIGURED || sqlstate == ERRCODE_INTERVENTION_REQUIRED;

    /* If the job was restarted after this process started, the next process retries first. */
    if (job->state >= JOB_PAUSED || (is_permanent && job->epoch != my_slot->epoch))
        return false;
    copy_reason(job->reason, reason);
    if (sqlstate == ERRCODE_UNCONFIGURED)
    {
        job_set_state(job, JOB_UNCONFIGURED);
        return false;
    }
    copy_reason(job->last_error, reason);
    job->last_error_time = GetCurrentTimestamp();
    if (is_permanent)
        job_set_state(job, JOB_FAILED);
    else
        apply_backoff(job, sqlstate);
    return check_log_rate_limit(job, sqlstate);
}

bool
report_failure(const ErrorData *error)
{
    const char *reason = format_public_reason(error);
    const char *private_error = is_message_public(error) ? "" : format_full_error(error);

    shmem_lock(LW_EXCLUSIVE);

    Job *job = get_own_job();
    bool should_log =
        job ? record_failure(job, error->sqlerrcode, reason) : my_slot->key.kind == KIND_PROBE;

    if (job != NULL)
        copy_reason(job->private_error, private_error);
    shmem_unlock();
    return should_log;
}

bool
should_log_error(const ErrorData *error)
{
    shmem_lock(LW_EXCLUSIVE);

    Job *job = get_own_job();
    bool should_log = job != NULL && check_log_rate_limit(job, error->sqlerrcode);

    shmem_unlock();
    return should_log;
}

void
record_heartbeat(void)
{
    shmem_lock(LW_EXCLUSIVE);
    my_slot->heartbeat_at = get_monotonic_time();
    shmem_unlock();
}

void
report_process_healthy(void)
{
    if (my_slot->is_healthy)
        return;
    shmem_lock(LW_EXCLUSIVE);

    Job *job = get_own_job();

    my_slot->is_healthy = true;
    if (job != NULL)
    {
        job->failing_worker_mask &= ~(UINT64CONST(1) << my_slot->index);
        job->failure_count = job->failing_worker_mask ? job->failure_count : 0;
        job_update_state(job);
    }
    shmem_unlock();
}

void
report_condition(Condition condition, const char *reason)
{
    if (condition == CONDITION_NORMAL && my_slot->condition == CONDITION_NORMAL)
        return;
    shmem_lock(LW_EXCLUSIVE);
    if (my_slot->condition != condition)
        my_slot->condition_since = GetCurrentTimestamp();
    my_slot->condition = condition;
    copy_reason(my_slot->condition_reason, reason ? reason : "");
    shmem_unlock();
}

void
report_publisher_throttled(void)
{
    record_heartbeat();
    report_condition(CONDITION_THROTTLED, "The publisher is throttled by a Kafka quota.");
    shmem_lock(LW_EXCLUSIVE);

    Job *job = get_own_job();

    if (job != NULL)
        job->throttled_at = get_monotonic_time();
    shmem_unlock();
}
