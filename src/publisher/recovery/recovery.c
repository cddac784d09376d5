#include "postgres.h"

#include "utils/memutils.h"

#include "kafka/producer.h"
#include "launcher/transaction.h"
#include "publisher/checkpoint.h"
#include "publisher/claim.h"
#include "publisher/recovery/in_doubt.h"
#include "publisher/recovery/lookup.h"
#include "publisher/recovery/ownership.h"
#include "publisher/recovery/recovery.h"

static bool
checkpoint_matches(GroupOffset checkpoint, int64 checkpoint_number, const char *checkpoint_metadata)
{
    return checkpoint_metadata != NULL && checkpoint.offset == checkpoint_number &&
           strcmp(checkpoint.metadata, checkpoint_metadata) == 0;
}

/*
 * The owning server instance refreshes the checkpoint, so if a checkpoint of an earlier instance is
 * missing, this database may be an old backup. Versions before 0.3.0 stored no instance ID and let
 * checkpoints expire.
 */
static CheckpointStatus
get_checkpoint_status(const OutboxQueue *queue, GroupOffset checkpoint)
{
    if (queue->is_accepted ||
        checkpoint_matches(checkpoint, queue->checkpoint_number, queue->checkpoint_metadata))
        return CHECKPOINT_IN_SYNC;
    if (checkpoint_matches(checkpoint, queue->checkpoint_number + 1, queue->claim_metadata))
        return CHECKPOINT_CLAIM_PUBLISHED;
    if (checkpoint.offset >= queue->checkpoint_number)
        return checkpoint_parse_metadata(checkpoint.metadata).has_bounds
                   ? CHECKPOINT_AHEAD
                   : CHECKPOINT_AHEAD_IN_DOUBT;
    if (queue->is_inherited && queue->checkpoint_number > 0)
        return CHECKPOINT_AHEAD_IN_DOUBT;
    if (queue->claim_metadata != NULL)
        return CHECKPOINT_CLAIM_IN_DOUBT;
    if (queue->has_checkpoint && !queue->is_inherited && queue->owner != NULL && !queue->is_owned)
        return CHECKPOINT_EXPIRED;
    return CHECKPOINT_IN_SYNC;
}

/* A backup may contain batches that the original database published later. */
static void
delete_published_batches(const OutboxQueue *queue)
{
    List *batches = outbox_list_batches(queue->key);
    OutboxIdList published_ids = {0};

    for (int i = 0; i < list_length(batches); i++)
    {
        const OutboxBatch *batch = list_nth(batches, i);
        const PublishedOffsets *end_offsets = published_offsets_parse(batch->source_ends);
        PublishedOffsets *published_offsets =
            queue_find_published_offsets(queue, end_offsets->pipeline_id);

        if (published_offsets != NULL && published_offsets_cover(published_offsets, end_offsets))
            outbox_add_id(&published_ids, batch->last_id);
    }
    outbox_delete_batches(queue->key, &published_ids);
}

/*
 * Whether the stored checkpoint needs no update, provided that the checkpoint in Kafka matches it.
 */
static bool
is_in_steady_state(const OutboxQueue *queue)
{
    return queue->is_owned && queue->has_checkpoint && !queue->is_inherited &&
           queue->claim_metadata == NULL && !queue->is_accepted &&
           strcmp(linitial(queue->checkpoint_names), queue->kafka_name) == 0;
}

/*
 * Except in steady state, writes the row, so that the loaded state is durable even if the previous
 * publisher was terminated while its commit waited for a synchronous standby.
 */
static OutboxQueue *
load_queue_durably(QueueKey key)
{
    transaction_begin();
    if (!is_in_steady_state(queue_load(key)))
        outbox_marks_touch_row(key);

    OutboxQueue *queue = queue_load(key);

    transaction_commit();
    return queue;
}

static void
open_producer(Producer *producer, const OutboxQueue *queue)
{
    const char *transactional_id =
        checkpoint_get_transactional_id(queue->kafka_name, queue->key.topic);

    if (producer->id == NULL || strcmp(producer->id, transactional_id) != 0)
        producer->id =
            MemoryContextStrdup(MemoryContextGetParent(producer->context), transactional_id);
    ownership_open_producer(producer, queue);
}

/*
 * The previous publisher had a different transactional id if it ran a version before 0.3.0, or if
 * the server, the role or the id prefix has been renamed.
 */
static void
fence_previous_producer(const Connection *connection, const OutboxQueue *queue)
{
    const char *previous_name = linitial(queue->checkpoint_names);

    if (queue->claim_metadata == NULL || queue->is_inherited ||
        (queue->owner != NULL && strcmp(previous_name, queue->kafka_name) == 0))
        return;

    Producer fencing_producer = {
        *connection,
        queue->owner == NULL ? previous_name
                             : checkpoint_get_transactional_id(previous_name, queue->key.topic),
        AllocSetContextCreate(CurrentMemoryContext, "fence", ALLOCSET_SMALL_SIZES)};

    producer_open(&fencing_producer, queue->key.topic);
    MemoryContextDelete(fencing_producer.context);
}

/*
 * The first overlap check leaves the queue with the server instance that owns it if this instance
 * could not publish. The second also sees the batches that workers have committed in between.
 */
static void
acquire_queue(Client *producer, const OutboxQueue *queue, bool is_database_behind)
{
    if (is_database_behind)
    {
        transaction_begin();
        in_doubt_check_batches(queue);
        transaction_commit();
    }
    producer_begin_transaction(producer, queue->key.topic);
    ownership_send_record(producer, queue);
    producer_commit_transaction(producer);
    transaction_begin();
    ownership_start_term(queue);
    if (is_database_behind)
        in_doubt_check_batches(queue);
    transaction_commit();
}

/*
 * Commits in Kafka, then in the database. After a crash in between, recovery has the same result.
 */
static void
write_checkpoint(Client *producer, OutboxQueue *queue, CheckpointStatus status)
{
    bool was_claim_published = status == CHECKPOINT_CLAIM_PUBLISHED;

    /*
     * Without a restore, published offsets past this queue's batches were committed by another
     * login, and do not show that those batches were published.
     */
    bool may_be_restored = status == CHECKPOINT_AHEAD || queue->is_accepted ||
                           queue->is_inherited ||
                           (!queue->has_checkpoint && queue->adopted_at != 0);

    producer_begin_transaction(producer, queue->key.topic);
    producer_send_offset(producer, queue->kafka_name,
                         queue->checkpoint_number + was_claim_published,
                         was_claim_published ? queue->claim_metadata : queue->checkpoint_metadata);
    for (int i = 0; i < list_length(queue->published); i++)
        published_offsets_send(producer, list_nth(queue->published, i), queue->identity);
    ownership_send_record(producer, queue);
    producer_commit_transaction(producer);
    transaction_begin();
    if (was_claim_published)
        claim_delete_published(queue);
    if (may_be_restored)
        delete_published_batches(queue);
    if (status == CHECKPOINT_IN_SYNC && is_in_steady_state(queue))
        queue_store_published_offsets(queue);
    else
        queue_store(queue);
    transaction_commit();
}

void
recovery_resume_queue(Producer *producer, QueueKey key)
{
    const Connection *connection = &producer->connection;
    OutboxQueue *queue = load_queue_durably(key);

    producer->is_recovered = false;
    if (queue->is_stopped)
        return;
    if (producer->client == NULL ||
        strcmp(producer->id, checkpoint_get_transactional_id(queue->kafka_name, key.topic)) != 0)
        open_producer(producer, queue);
    fence_previous_producer(connection, queue);
    ownership_check_record(connection, queue);

    GroupOffset checkpoint = lookup_checkpoint(connection, queue);
    CheckpointStatus status = get_checkpoint_status(queue, checkpoint);
    bool is_database_behind =
        status == CHECKPOINT_AHEAD ||
        (queue->is_accepted && checkpoint.offset >= queue->checkpoint_number &&
         !checkpoint_matches(checkpoint, queue->checkpoint_number, queue->checkpoint_metadata));

    if (status == CHECKPOINT_CLAIM_IN_DOUBT || status == CHECKPOINT_AHEAD_IN_DOUBT ||
        status == CHECKPOINT_EXPIRED)
        in_doubt_report_checkpoint(queue, status);
    reload_published_offsets(connection, queue);
    if (!queue->is_owned || queue->is_requested || is_database_behind)
        acquire_queue(producer->client, queue, is_database_behind);
    if (is_database_behind)
    {
        in_doubt_check_inserts(queue, checkpoint);
        queue->has_replays_in_doubt |=
            checkpoint_parse_metadata(checkpoint.metadata).max_replay_created_at >
            checkpoint_parse_metadata(queue->checkpoint_metadata).max_replay_created_at;
        queue->checkpoint_number = checkpoint.offset;
        queue->checkpoint_metadata = checkpoint.metadata;
    }
    write_checkpoint(producer->client, queue, status);
    producer->is_recovered = true;
}
