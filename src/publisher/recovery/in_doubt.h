/*
 * Detects outbox rows that are in doubt: they may or may not be in the topic already.
 *
 * Publishing them could duplicate messages, and deleting them could lose messages. So each check
 * stores their ids in outbox_marks.claim, commits, and raises ERRCODE_INTERVENTION_REQUIRED, which
 * stops the queue. The hint has the call of resume_publishing that skips or publishes them.
 */
#pragma once

#include "publisher/checkpoint.h"
#include "publisher/queue.h"

/* status is CHECKPOINT_EXPIRED, CHECKPOINT_CLAIM_IN_DOUBT or CHECKPOINT_AHEAD_IN_DOUBT. */
[[noreturn]] void in_doubt_report_checkpoint(const OutboxQueue *queue, CheckpointStatus status);

/* Checks for partially published batches. Commits the caller's transaction before an error. */
void in_doubt_check_batches(const OutboxQueue *queue);

/*
 * Checks for rows of a plain INSERT that checkpoint may include, and advances the id sequence past
 * all published ids. Runs its own transaction.
 */
void in_doubt_check_inserts(const OutboxQueue *queue, GroupOffset checkpoint);

/* Checks for replayed rows if queue->has_replays_in_doubt is set. Runs its own transaction. */
void in_doubt_check_replays(const OutboxQueue *queue);
