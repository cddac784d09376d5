#include "postgres.h"

#include "utils/memutils.h"

#include "util/clock.h"
#include "launcher/own_job.h"
#include "launcher/failure.h"
#include "launcher/process.h"
#include "launcher/transaction.h"
#include "publisher/checkpoint.h"
#include "publisher/claim.h"
#include "publisher/delivery.h"
#include "publisher/recovery/in_doubt.h"
#include "publisher/recovery/lookup.h"
#include "publisher/sender.h"

#define INITIAL_CLAIM_BYTES (1 << 20)
#define MAX_CLAIM_BYTES (16 << 20)
#define CLAIM_GROWTH_MAX_DURATION_MS 1000

/* A claim exceeds this only if one batch does. Its payloads are then loaded in several slices. */
#define MAX_SLICE_BYTES (20 << 20)

/* A transaction needs the long timeout only if its claim exceeds this, or if Kafka throttles it. */
#define LONG_TIMEOUT_CLAIM_BYTES (64 << 20)
#define THROTTLE_MAX_AGE_MS 600000

Sender
sender_create(void)
{
    MemoryContext context =
        AllocSetContextCreate(CurrentMemoryContext, "producer", ALLOCSET_SMALL_SIZES);

    return (Sender){{.context = context}, INITIAL_CLAIM_BYTES, DEFAULT_MAX_CHUNK_BYTES};
}

/*
 * Returns false if Kafka rejected messages, after moving them to weblog_ingest.unpublished and
 * releasing the claim.
 */
static bool
send_slice(Sender *sender, OutboxQueue *queue, OutboxRow *outbox_rows, int row_count)
{
    Delivery delivery = {&sender->producer, queue, &sender->max_chunk_bytes};

    transaction_begin();
    delivery.messages = claim_read_messages(outbox_rows, row_count, &delivery.message_count);
    transaction_commit();
    if (deliver_messages(&delivery))
        return true;
    transaction_begin();
    claim_move_rejected_messages(queue, outbox_rows, row_count, delivery.rejection_reasons);
    claim_release(queue);
    transaction_commit();
    return false;
}

static bool
send_rows(Sender *sender, OutboxQueue *queue, const Claim *claim)
{
    MemoryContext slice_context =
        AllocSetContextCreate(CurrentMemoryContext, "portion", ALLOCSET_DEFAULT_SIZES);
    MemoryContext previous_context = MemoryContextSwitchTo(slice_context);
    bool is_complete = true;

    for (int start_index = 0, end_index = 0; is_complete && start_index < claim->row_count;
         start_index = end_index)
    {
        for (int64 slice_bytes = 0; end_index < claim->row_count && slice_bytes < MAX_SLICE_BYTES;
             end_index++)
            slice_bytes += claim->rows[end_index].byte_count;
        is_complete = send_slice(sender, queue, claim->rows + start_index, end_index - start_index);
        MemoryContextReset(slice_context);
    }
    MemoryContextSwitchTo(previous_context);
    MemoryContextDelete(slice_context);
    return is_complete;
}

/* Merges the claim's batches into queue->published, and returns the entries that were affected. */
static List *
advance_published_offsets(const Sender *sender, OutboxQueue *queue, const Claim *claim)
{
    List *advanced_offsets = NIL;

    for (int i = 0; i < claim->row_count; i++)
    {
        if (claim->rows[i].source_ends == NULL)
            continue;

        const PublishedOffsets *batch_ends = published_offsets_parse(claim->rows[i].source_ends);
        PublishedOffsets *published_offsets =
            lookup_published_offsets(&sender->producer.connection, queue, batch_ends->pipeline_id);

        published_offsets_merge(published_offsets, batch_ends);
        advanced_offsets = list_append_unique_ptr(advanced_offsets, published_offsets);
    }
    return advanced_offsets;
}

static void
publish_claim(Sender *sender, OutboxQueue *queue, const Claim *claim)
{
    bool needs_long_timeout =
        claim->byte_count > LONG_TIMEOUT_CLAIM_BYTES || job_was_throttled(THROTTLE_MAX_AGE_MS);

    /*
     * Changing the timeout needs a new client, which must not send before the queue is recovered.
     */
    if (needs_long_timeout != sender->producer.has_long_timeout)
    {
        sender->producer.has_long_timeout = needs_long_timeout;
        producer_close(&sender->producer);
        transaction_begin();
        claim_release(queue);
        transaction_commit();
        return;
    }

    List *advanced_offsets = advance_published_offsets(sender, queue, claim);

    producer_begin_transaction(sender->producer.client, queue->key.topic);
    if (!send_rows(sender, queue, claim))
        return;
    for (int i = 0; i < list_length(advanced_offsets); i++)
        published_offsets_send(sender->producer.client, list_nth(advanced_offsets, i),
                               queue->identity);
    producer_send_offset(sender->producer.client, queue->kafka_name, queue->checkpoint_number + 1,
                         queue->claim_metadata);
    producer_commit_transaction(sender->producer.client);
    transaction_begin();
    claim_delete_published(queue);
    queue_store(queue);
    outbox_marks_clear_failure(queue->key);
    transaction_commit();
}

int64
sender_publish_next_claim(Sender *sender, QueueKey key)
{
    MonotonicTime start_time = get_monotonic_time();

    transaction_begin();

    OutboxQueue *queue = queue_load(key);

    /* The role has been renamed, or the database has a new identity. */
    if (strcmp(checkpoint_get_transactional_id(queue->kafka_name, key.topic),
               sender->producer.id) != 0)
        process_exit_normally();

    Claim claim = claim_open(queue, sender->claim_bytes);

    if (claim.row_count == 0)
        outbox_marks_clear_failure(key);
    transaction_commit();
    in_doubt_check_replays(queue);
    if (claim.row_count > 0)
        publish_claim(sender, queue, &claim);
    if (sender->producer.client == NULL)
        return 0;
    if (client_is_throttled(sender->producer.client))
        sender->claim_bytes = INITIAL_CLAIM_BYTES;
    else if (!is_older_than(start_time, CLAIM_GROWTH_MAX_DURATION_MS))
        sender->claim_bytes = Min(sender->claim_bytes * 2, MAX_CLAIM_BYTES);
    if (!client_is_throttled(sender->producer.client))
        report_condition(CONDITION_NORMAL, NULL);
    return claim.byte_count;
}
