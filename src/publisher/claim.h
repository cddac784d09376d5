/*
 * A claim lists the outbox rows of the next Kafka transaction, and is durable before that
 * transaction begins. The transaction commits the claim's metadata as the checkpoint, so after a
 * crash the checkpoint shows whether the claimed rows must be deleted or sent again.
 *
 * These functions run in the caller's transaction.
 */
#pragma once

#include "publisher/queue.h"

typedef struct Claim
{
    OutboxRow *rows;
    int row_count;
    int64 byte_count;
} Claim;

/*
 * Claims about target_bytes of the oldest rows, extended to whole batches, and sets
 * queue->claim_metadata. The result has no rows if the queue is empty.
 */
Claim claim_open(OutboxQueue *queue, int target_bytes);

/*
 * Loads the payloads of outbox_rows, a slice of a claim. Returns their messages and sets
 * message_count.
 */
Message *claim_read_messages(OutboxRow *outbox_rows, int row_count, int *message_count);

/* Deletes the claimed rows, and advances the checkpoint in queue. Call queue_store next. */
void claim_delete_published(OutboxQueue *queue);

/* Cancels the open claim. Its rows stay in the outbox. */
void claim_release(OutboxQueue *queue);

/*
 * Moves the rejected messages of outbox_rows to weblog_ingest.unpublished. rejection_reasons has
 * one element for each message, which is NULL if the message was not rejected.
 */
void claim_move_rejected_messages(const OutboxQueue *queue, const OutboxRow *outbox_rows,
                                  int row_count, const char *const *rejection_reasons);
