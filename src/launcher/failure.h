/* Reports the failures and progress of a background process to the launcher and the views. */
#pragma once

#include "launcher/reason.h"
#include "launcher/shmem.h"

/* Sets the job's state and backoff for error. Returns whether the error should be logged. */
bool report_failure(const ErrorData *error);

/*
 * Whether to log an error that does not change the job's state. A repeated SQLSTATE is logged once
 * per minute.
 */
bool should_log_error(const ErrorData *error);

/*
 * Records evidence of progress: a commit, a response from Kafka, or a publisher's pass over its
 * outbox. A process without a heartbeat for stall_timeout is stalled, wherever it is blocked.
 */
void record_heartbeat(void);

/* Marks this process as healthy after it completes work, which resets its job's backoff. */
void report_process_healthy(void);

/* Sets the condition of this process, such as throttled or stalled. reason may be NULL. */
void report_condition(Condition condition, const char *reason);

/* Reports that this publisher is throttled. The time is stored in the job, for later processes. */
void report_publisher_throttled(void);
