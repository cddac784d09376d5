/*
 * The table weblog_ingest.outbox_marks, which has one row for each outbox queue: its last known
 * checkpoint, its open claim, its owner and its last failure.
 *
 * retry_at is NULL for a healthy queue, finite for a failing queue, and infinity for a stopped
 * queue, which waits for resume_publishing. A claim without a claim_token lists the rows in doubt
 * of a stopped queue. After resume_publishing, it lists the accepted rows until recovery completes.
 */
#pragma once

#include "catalog/outbox.h"

/* A row of the table, joined with weblog_ingest.identity. Null values are NULL, 0 or false. */
typedef struct QueueRecord
{
    int64 checkpoint_number;
    const char *checkpoint_metadata; /* empty before the first claim is published */
    const char *checkpoint_name;     /* NULL in rows of 0.1.0 */
    const char *writer_identity;     /* the database that wrote the checkpoint */
    const char *published_offsets;   /* one line for each pipeline; never NULL */
    const char *claim_metadata;
    bool is_accepted;
    bool has_replays_in_doubt;
    const char *error;
    bool is_stopped;
    const char *owner;
    int64 term;
    bool is_requested;

    /* From weblog_ingest.identity. */
    const char *identity;
    const char *previous_identity;
    TimestampTz adopted_at; /* 0 unless the database is a copy */
} QueueRecord;

/* The inputs of a checkpoint name that 0.1.0 did not store. */
typedef struct UnnamedCheckpoint
{
    Oid mapped_role;
    const char *writer_identity;
} UnnamedCheckpoint;

/*
 * Returns default values for a queue that has no row. Raises an error if weblog_ingest.identity is
 * empty.
 */
QueueRecord outbox_marks_load(QueueKey key);

/* Inserts the row, or rewrites it unchanged, so that the transaction's commit flushes the WAL. */
void outbox_marks_touch_row(QueueKey key);

/* Returns the topics whose checkpoints must be refreshed before they expire. */
List *outbox_marks_list_refreshable_topics(const char *server_name, Oid mapped_role);

/* Returns the ids of existing pipelines with published offsets, and of all with outbox batches. */
List *outbox_marks_list_pipeline_ids(QueueKey key);

/*
 * Stores the checkpoint fields, published_offsets and has_replays_in_doubt of queue_record, and
 * clears the claim and the accepted flag. Raises an error if the row does not exist.
 */
void outbox_marks_store_checkpoint(QueueKey key, const QueueRecord *queue_record);

/* Writes nothing if published_offsets is unchanged. */
void outbox_marks_store_published_offsets(QueueKey key, const char *published_offsets);

/*
 * Stores a claim, and returns its checkpoint metadata: a random UUID followed by metadata_suffix.
 * Returns NULL if row_ids is empty or the queue has no row.
 */
char *outbox_marks_store_claim(QueueKey key, const OutboxIdList *row_ids,
                               const char *metadata_suffix);
void outbox_marks_clear_claim(QueueKey key);

/* Records as in doubt the rows of the batches whose last ids are given. */
void outbox_marks_store_batches_in_doubt(QueueKey key, const OutboxIdList *last_ids);

/*
 * Record as in doubt the rows outside batches that are within max_id and max_created_at, or that
 * are replays. Return false if there are no such rows, or if resume_publishing has accepted all of
 * them. Otherwise set message_count.
 */
bool outbox_marks_store_inserts_in_doubt(QueueKey key, int64 max_id, TimestampTz max_created_at,
                                         int64 *message_count);
bool outbox_marks_store_replays_in_doubt(QueueKey key, int64 *message_count);

/*
 * Stores why the queue cannot be published, unless it is already stopped. requires_intervention
 * stops it. Otherwise retry_at is set only if the queue has rows or an ownership request.
 */
void outbox_marks_record_failure(QueueKey key, const char *failure_reason,
                                 bool requires_intervention, int retry_delay_ms);

/* Clears a finite retry_at. Call it only after publishing a claim, or if the queue is empty. */
void outbox_marks_clear_failure(QueueKey key);

/* Stores the last error without changing the state of the queue. */
void outbox_marks_record_error(QueueKey key, const char *error_message);

/*
 * Resumes the queues of topic_name that are stopped or accepted, and returns a list of their
 * QueueKey.
 *
 * A superseded queue is only allowed to acquire the topic again: recovery then compares it with
 * Kafka as usual. In other queues, the rows in doubt are deleted if skip_in_doubt is set, and are
 * otherwise exempted from the checks of the next recovery, which still checks all other rows.
 * retry_at stays set until the publisher succeeds.
 */
List *outbox_marks_resume_queues(const char *topic_name, bool skip_in_doubt);

/* Sets the requested flag, unless instance_id is the owner. */
void outbox_marks_request_ownership(QueueKey key, const char *instance_id);

/* Both start a new term: of this instance, or of the instance that has superseded it. */
void outbox_marks_store_owner(QueueKey key, const char *instance_id);
void outbox_marks_store_superseding_owner(QueueKey key, const char *instance_id);

/* With lock_row, the term cannot change until the transaction ends. */
bool outbox_marks_is_current_term(QueueKey key, int64 term, bool lock_row);

/* Returns a list of UnnamedCheckpoint. */
List *outbox_marks_list_unnamed_checkpoints(const char *server_name);
void outbox_marks_store_checkpoint_name(const char *server_name,
                                        const UnnamedCheckpoint *checkpoint,
                                        const char *checkpoint_name);

/* Changes the server name in outbox_marks, outbox and unpublished. */
void outbox_marks_rename_server(const char *old_name, const char *new_name);

/* A server and role with outbox rows, or with checkpoints to refresh. */
typedef struct RequiredPublisher
{
    const char *server;
    Oid mapped_role;
    bool has_work; /* a queue has outbox rows or a pending retry */
} RequiredPublisher;

/* Returns a list of RequiredPublisher. Stopped queues are ignored. */
List *outbox_marks_list_required_publishers(void);
