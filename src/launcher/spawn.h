/*
 * Registers background workers. The launcher holds the shared-memory lock to start processes or
 * reclaim slots.
 */
#pragma once

#include "postmaster/bgworker.h"

#include "launcher/shmem.h"

#define WORKER_SLOT_HINT "Increase max_worker_processes and restart the server."

/* Registers the launcher as a static background worker. Call it from _PG_init. */
void launcher_register(void);

/* These return false if no background worker slot is free. */
bool spawn_probe(Oid database_oid);
bool spawn_job_process(const Job *job, int worker_index);

/* Whether starts have failed for longer than the postmaster needs to reap a process. */
bool is_out_of_worker_slots(void);
void warn_if_out_of_worker_slots(void);

/* Frees the slots of processes that did not attach within ATTACH_TIMEOUT_MS. */
void reclaim_unattached_slots(void);
