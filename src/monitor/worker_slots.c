#include "postgres.h"

#include "miscadmin.h"
#include "pgstat.h"

#include "catalog/pipelines.h"
#include "catalog/system_catalogs.h"
#include "launcher/job_control.h"
#include "monitor/health.h"
#include "monitor/worker_slots.h"

/* Counts the launcher, and the long-running workers of PostgreSQL and of other extensions. */
static int
count_other_slots(void)
{
    pgstat_clear_backend_activity_snapshot();

    return system_catalogs_count_other_workers();
}

/* This database's pipelines are counted from the table, which has this transaction's changes. */
static int
count_required_slots(List *pipelines)
{
    int required_slot_count = count_processes_of_other_jobs();
    ListCell *cell;

    foreach (cell, pipelines)
    {
        const Pipeline *pipeline = lfirst(cell);
        const JobSummary *summary = get_job_summary(make_pipeline_key(pipeline->name));
        bool is_stopped = is_current_job(pipeline, summary) && summary->job.state >= JOB_PAUSED;

        if (!pipeline->paused && pipeline->generation != NO_GENERATION && !is_stopped)
            required_slot_count += pipeline->worker_count;
    }
    return required_slot_count;
}

int
count_missing_worker_slots(void)
{
    int missing_slot_count =
        count_other_slots() + count_required_slots(pipeline_load_all()) - max_worker_processes;

    return Max(missing_slot_count, 0);
}
