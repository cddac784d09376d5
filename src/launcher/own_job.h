/* A background process's access to the state of its own job, which outlives the process. */
#pragma once

#include "launcher/shmem.h"

typedef struct WorkerFlags
{
    bool serialize_commits; /* after a deadlock, the workers of the pipeline commit one at a time */
    MonotonicTime end_offsets_requested_at; /* wait_for needs end offsets newer than this time */
    bool use_small_fetches;
} WorkerFlags;

WorkerFlags get_worker_flags(void);

/* Sets use_small_fetches for duration_ms. Safe after an error that left an LWLock held. */
void job_enable_small_fetches(int duration_ms);

/* Adds bytes to the job's dead letter size estimate. Returns the new total or UNKNOWN_SIZE. */
int64 job_add_dead_letter_bytes(int64 byte_count);
void job_set_dead_letter_bytes(int64 byte_count);

/* Whether Kafka has throttled this or an earlier publisher within the last max_age_ms. */
bool job_was_throttled(int max_age_ms);

/* The schedule for recommitting a publisher's checkpoints, so that Kafka does not expire them. */
RefreshSchedule job_get_refresh_schedule(void);
void job_set_refresh_schedule(RefreshSchedule schedule);

/*
 * Suspends the job of a publisher that is about to exit. With needs_refresh, the job stays dormant
 * until its next refresh; otherwise the job is removed. A probe then restarts the publisher if an
 * outbox row has just been inserted.
 */
void job_suspend_publisher(bool needs_refresh);
