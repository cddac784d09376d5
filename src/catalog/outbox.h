/*
 * The table weblog_ingest.outbox, which stores committed messages until they are published.
 *
 * A row has the messages of one insert in the format of fdw/packed.h. The rows that one worker
 * transaction writes for one topic are a batch: batch_end is the id of its last row.
 */
#pragma once

#include "datatype/timestamp.h"
#include "lib/stringinfo.h"
#include "nodes/primnodes.h"
#include "storage/lockdefs.h"

#include "util/message.h"

/* Identifies an outbox queue: the rows for one foreign server, Kafka login and topic. */
typedef struct QueueKey
{
    const char *server;
    Oid mapped_role;
    const char *topic;
} QueueKey;

/* For catalog queries whose first three parameters are a QueueKey. */
#define MATCHES_QUEUE_KEY " (server, mapped_role, topic) = ($1, $2::regrole, $3)"
#define QUEUE_KEY_ARGS(key)                                                                        \
    make_text_arg((key).server), make_oid_arg((key).mapped_role), make_text_arg((key).topic)

/* A queue that is not stopped, and has rows, an ownership request or a failure to retry. */
typedef struct PendingQueue
{
    const char *topic;
    bool is_failing;
    bool needs_recovery; /* even if its producer is open */
} PendingQueue;

/* The stored values that the health of a queue depends on. */
typedef struct QueueSummary
{
    QueueKey key;
    bool has_messages;
    bool is_stopped;
    bool is_retrying;
    const char *error; /* of the last failure, or NULL */
} QueueSummary;

typedef struct OutboxRow
{
    int64 id;
    int byte_count;
    const char *source_ends; /* PublishedOffsets as text in the last row of a batch, else NULL */
    bool is_replay;          /* written by a pipeline outside its worker */
    TimestampTz created_at;

    /* Set by outbox_load_payloads. */
    const char *pipeline;
    StringInfoData packed;
    int message_count;
} OutboxRow;

typedef struct OldestRows
{
    OutboxRow *rows;
    int row_count;

    /*
     * The lowest id of a row outside a batch that is not in rows, although a row with a higher id
     * is in rows or has been published. 0 if there is no such row.
     */
    int64 first_omitted_id;
} OldestRows;

/* The source offsets of a batch, each as PublishedOffsets in text form. */
typedef struct OutboxBatch
{
    int64 last_id;
    const char *source_starts; /* set only by outbox_list_batches_with_starts */
    const char *source_ends;
} OutboxBatch;

/* A growable array of row ids. Initialize it with zeros. */
typedef struct OutboxIdList
{
    int64 *items;
    int count;
    int capacity;
} OutboxIdList;

/* The first call allocates the array in the current memory context. */
void outbox_add_id(OutboxIdList *row_ids, int64 row_id);

/* Converts row_ids for catalog_execute_for_rowset, which executes nothing if the list is empty. */
const struct Rowset *outbox_make_id_rowset(const OutboxIdList *row_ids);

RangeVar *outbox_make_range_var(void);
void outbox_lock_table(LOCKMODE mode);

/* Returns the id of the new row. pipeline_name is NULL for an INSERT outside a pipeline. */
int64 outbox_insert_row(QueueKey key, const char *pipeline_name, StringInfo packed_messages,
                        int message_count);

/*
 * Marks the rows that one worker transaction has inserted into a queue as a batch, so that they are
 * published in one Kafka transaction. row_ids may include rows that a subtransaction has rolled
 * back. source_starts is NULL for a window period, which cannot be partially published.
 */
void outbox_mark_batch(const OutboxIdList *row_ids, const char *source_starts,
                       const char *source_ends);

/* Returns a list of PendingQueue. */
List *outbox_list_pending_queues(const char *server_name, Oid mapped_role);

/*
 * Returns the oldest rows of a queue in id order, without their payloads. The result exceeds
 * max_row_count and target_bytes as far as necessary to include whole batches. max_published_id is
 * the highest id in earlier claims.
 */
OldestRows outbox_get_oldest_rows(QueueKey key, int max_row_count, int target_bytes,
                                  int64 max_published_id);

/*
 * Loads the payloads of outbox_rows, which must be in id order, and returns their total message
 * count. A row that has been deleted has no messages. Raises an error for an unknown format
 * version.
 */
int outbox_load_payloads(OutboxRow *outbox_rows, int row_count);

/* Replaces the payload of a row by one that has removed_count fewer messages. */
void outbox_update_payload(int64 row_id, Bytes payload, int removed_count);

/* Return lists of OutboxBatch: all batches, or those whose start offsets are known. */
List *outbox_list_batches(QueueKey key);
List *outbox_list_batches_with_starts(QueueKey key);

/* Returns the total payload size of a pipeline's rows in all queues. */
int64 outbox_get_backlog_bytes(const char *pipeline_name);

/* Deletes the rows that outbox_marks.claim lists. */
void outbox_delete_claimed_rows(QueueKey key);

/* last_ids has the id of the last row of each batch. */
void outbox_delete_batches(QueueKey key, const OutboxIdList *last_ids);

/*
 * Deletes a pipeline's batches, and its other rows from before the restore. Those are the rows of
 * 0.1.0, which have no source offsets. Replays since the restore have none either, and are kept.
 */
void outbox_delete_restored_rows(QueueKey key, const char *pipeline_name);

/* Ensures that new rows get ids greater than max_used_id. */
void outbox_advance_id_sequence(int64 max_used_id);

/*
 * Returns a QueueSummary for each queue with a row of pipeline_name up to max_id, ordered by topic.
 */
List *outbox_list_pipeline_queues(const char *pipeline_name, int64 max_id);

/* Returns 0 if the queue has no rows. */
TimestampTz outbox_get_min_created_at(QueueKey key);

/* Returns the maximum id of the pipeline's rows, or -1 if it has none. */
int64 outbox_get_max_pipeline_id(const char *pipeline_name);
