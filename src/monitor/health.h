/*
 * Decides the state of a pipeline, a publisher or an output topic. The views, diagnose and wait_for
 * only report it.
 *
 * Health is observed, not self-reported: a process needs a recent heartbeat, and what is known to
 * be missing from a pipeline's result is read from our tables, so that it survives a restart.
 * Nothing here waits for Kafka.
 */
#pragma once

#include "launcher/summary.h"
#include "catalog/outbox.h"
#include "catalog/pipelines.h"

typedef enum HealthState
{
    HEALTH_STARTING,
    HEALTH_RUNNING,
    HEALTH_IDLE, /* only of a topic in outbox_status that has nothing to publish */
    HEALTH_DEGRADED,
    HEALTH_REJECTING,
    HEALTH_STALLED,
    HEALTH_RETRYING,
    /* No process runs in the following states. */
    HEALTH_PAUSED,
    HEALTH_FINISHED,
    HEALTH_UNCONFIGURED,
    HEALTH_FAILED
} HealthState;

typedef struct Health
{
    HealthState state;
    const char *reason; /* may be NULL; quotes nothing from a message */
    TimestampTz since;  /* 0 if unknown */
} Health;

/* The value of the column "state". */
const char *get_health_state_name(HealthState state);

/* Whether processes may run in this state. */
bool is_active_state(HealthState state);

/*
 * pipeline is NULL if it has been dropped, or the extension awaits its update. summary is that of
 * its job.
 */
Health get_pipeline_health(const Pipeline *pipeline, const JobSummary *summary);
Health get_publisher_health(const JobSummary *summary);

/*
 * Combines the stored state of queue_summary with the health of its publisher. Checks no
 * privileges.
 */
Health get_topic_health(const QueueSummary *queue_summary);

/* Whether the job in shared memory is that of the pipeline's current definition. */
bool is_current_job(const Pipeline *pipeline, const JobSummary *summary);
