/*
 * An outbox queue is the outbox rows for one foreign server, Kafka login and topic. OutboxQueue is
 * its publishing state, which is stored in weblog_ingest.outbox_marks.
 *
 * These functions run in the caller's transaction.
 */
#pragma once

#include "catalog/outbox_marks.h"
#include "publisher/published_offsets.h"

#define QUEUE_RETRY_DELAY_MS 2000

typedef struct OutboxQueue
{
    QueueKey key;

    /* The last checkpoint that is known to be in Kafka. */
    int64 checkpoint_number;
    const char *checkpoint_metadata;
    List *published; /* a PublishedOffsets for each pipeline */

    const char *claim_metadata; /* NULL unless a claim is open */

    /* The Kafka groups that may have the checkpoint, in lookup order. */
    List *checkpoint_names;
    bool has_checkpoint; /* written by this database, or by the original of this copy */
    bool is_inherited;   /* the checkpoint was written by the original of this copy */
    bool is_accepted;    /* resume_publishing was called, so a checkpoint mismatch is ignored */
    bool has_replays_in_doubt; /* the original published replays that this database lacks */

    const char *error; /* of the last failure, or NULL */
    bool is_stopped;   /* until resume_publishing is called */

    /* See recovery/ownership.h. */
    const char *owner; /* the last instance known to own the queue, or NULL */
    int64 term;        /* incremented at each change of ownership */
    bool is_owned;     /* by this instance */
    bool is_requested; /* a worker waits for this instance to acquire the queue */

    /* This database's identifiers. kafka_name is the name of the checkpoints that it writes. */
    const char *instance_id;
    const char *identity;
    const char *kafka_name;
    TimestampTz adopted_at; /* 0 unless the database is a copy */
} OutboxQueue;

/* Read-only. A queue without a row in outbox_marks has checkpoint_number 0. */
OutboxQueue *queue_load(QueueKey key);

/* Returns the entry of queue->published for pipeline_id, or NULL. */
PublishedOffsets *queue_find_published_offsets(const OutboxQueue *queue, const char *pipeline_id);

/*
 * Stores the checkpoint and the published offsets, and clears the claim. Call it after Kafka has
 * committed them under queue->kafka_name.
 */
void queue_store(const OutboxQueue *queue);

/* Stores only queue->published. Writes nothing if it is unchanged. */
void queue_store_published_offsets(const OutboxQueue *queue);

/* Calls outbox_marks_record_failure with QUEUE_RETRY_DELAY_MS. */
void queue_record_failure(QueueKey key, const char *failure_reason, bool requires_intervention);
