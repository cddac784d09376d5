/* Operations of a user's session on the jobs and processes in shared memory. */
#pragma once

#include "launcher/shmem.h"

/* Terminates the processes of a job. Acquires no lock, so a signal handler may call it. */
void terminate_job_processes(const JobKey *key);

/* Terminates the extension's processes in database_oid, and delays restarts by restart_delay_ms. */
void terminate_database_processes(Oid database_oid, int restart_delay_ms);

/* Signals the pipeline's workers to request end offsets, unless they did so after min_time. */
void request_end_offsets(const char *pipeline_name, MonotonicTime min_time);

/* Returns the PIDs of the job's processes as an integer List. */
List *get_job_pids(JobKey key);

/* Returns the number of processes that all jobs require, excluding this database's pipelines. */
int count_processes_of_other_jobs(void);
