/* The probe: a short-lived process that synchronizes the launcher's jobs with one database. */
#include "postgres.h"

#include "miscadmin.h"

#include "catalog/outbox_marks.h"
#include "catalog/pipelines.h"
#include "launcher/process.h"
#include "launcher/transaction.h"

PGDLLEXPORT void weblog_probe_main(Datum launch_id);

static bool
is_job_in_pipelines(const Job *job, List *pipelines)
{
    ListCell *cell;

    foreach (cell, pipelines)
        if (strcmp(((Pipeline *) lfirst(cell))->name, NameStr(job->key.name)) == 0)
            return true;
    return false;
}

static void
update_pipeline_job(const Pipeline *pipeline)
{
    JobKey key = make_pipeline_key(pipeline->name);
    Job *job = job_find_or_add(&key);
    bool is_paused =
        pipeline->paused || pipeline->is_finished || pipeline->generation == NO_GENERATION;

    if (job == NULL || (job->generation == pipeline->generation && job->owner == pipeline->owner &&
                        job->worker_count == pipeline->worker_count))
        return;
    job->generation = pipeline->generation;
    job->owner = pipeline->owner;
    job->worker_count = pipeline->worker_count;
    job_restart(job, is_paused ? JOB_PAUSED : JOB_STARTING);
}

static void
probe_database(void)
{
    ListCell *cell;

    transaction_begin();

    List *pipelines = pipeline_load_all();
    List *publishers = can_run_publishers() ? outbox_marks_list_required_publishers() : NIL;

    transaction_commit();
    shmem_lock(LW_EXCLUSIVE);
    foreach_job (job)
        if (job->key.kind == KIND_PIPELINE && job->key.database == MyDatabaseId &&
            !is_job_in_pipelines(job, pipelines))
            job->key = (JobKey){KIND_NONE};
    foreach (cell, pipelines)
        update_pipeline_job(lfirst(cell));

    /* An idle publisher suspends or removes its own job, so none is removed here. */
    foreach (cell, publishers)
    {
        const RequiredPublisher *publisher = lfirst(cell);
        JobKey key = make_publisher_key(publisher->server, publisher->mapped_role);
        Job *job = job_find_or_add(&key);

        if (job != NULL && publisher->has_work)
            job_end_dormancy(job);
    }
    probe_request_finish(true);
    shmem_unlock();
}

void
weblog_probe_main(Datum launch_id)
{
    process_main(launch_id, probe_database);
}
