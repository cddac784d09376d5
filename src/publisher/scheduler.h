/*
 * Decides which outbox queue a publisher serves next, and isolates the queues' failures.
 *
 * Each queue has its own producer, and the queues are served round-robin. While one waits for a
 * broker, the others are served by nested calls from that wait (serve_queues_during_wait), so that
 * an unavailable topic delays no other. An error closes only the producer of its queue, is recorded
 * in outbox_marks, and is not raised to the caller. Call these functions outside a transaction.
 */
#pragma once

#include "util/clock.h"

typedef struct SchedulerStats
{
    MonotonicTime last_pending_at; /* when a queue last had pending work */
    int64 unvacuumed_bytes;        /* estimated size of deleted rows; the caller resets it */
} SchedulerStats;

extern SchedulerStats scheduler_stats;

/* server_name and the current memory context must last until the process exits. */
void scheduler_init(const char *server_name, Oid mapped_role);

/*
 * Publishes at most one claim of the least recently served pending queue. Returns false if no queue
 * can be served now.
 */
bool scheduler_serve_next_queue(void);

/* Marks the checkpoint of topic_name as due for a refresh. */
void scheduler_request_refresh(const char *topic_name);

/*
 * Refreshes only one queue, to bound the delay of pending rows. Returns false if no refresh is due.
 */
bool scheduler_refresh_next_queue(void);
