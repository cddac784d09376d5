/* Wakes the background processes when the transaction that made a change commits. */
#pragma once

#include "launcher/shmem.h"

void wake_init(void);
void wake_launcher_at_commit(void);
void wake_publisher_at_commit(const JobKey *key);

/*
 * Starts a new generation of the pipeline, and wakes the launcher at commit. A restored pipeline
 * gets a generation only with may_run.
 */
void pipeline_mark_changed(const char *pipeline_name, bool may_run);
