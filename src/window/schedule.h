/*
 * The tasks that a worker runs between batches if its pipeline has windows or stop_at.
 *
 * Every worker polls the watermarks about ten times a second, for idle_partitions.h. Worker 0 also
 * runs the periods that are due, and finishes the pipeline when it has reached stop_at.
 */
#pragma once

#include "window/idle_partitions.h"

typedef struct Schedule Schedule;

Schedule *schedule_create(const WorkerState *state);

/*
 * Runs the tasks that are due, and returns the maximum delay until the next call, in milliseconds.
 * Exits the process if the pipeline has finished.
 */
long schedule_run_due_tasks(Schedule *schedule, Fetcher *fetcher, IdleTracker *tracker);
