#include "postgres.h"

#include "utils/memutils.h"

#include "fdw/packed.h"
#include "catalog/unpublished.h"
#include "publisher/checkpoint.h"
#include "publisher/claim.h"

#define MAX_CLAIM_ROWS 10000

Claim
claim_open(OutboxQueue *queue, int target_bytes)
{
    CheckpointMetadata metadata = checkpoint_parse_metadata(queue->checkpoint_metadata);
    OldestRows oldest_rows =
        outbox_get_oldest_rows(queue->key, MAX_CLAIM_ROWS, target_bytes, metadata.max_id);
    Claim claim = {oldest_rows.rows, oldest_rows.row_count};
    OutboxIdList row_ids = {0};

    Assert(queue->claim_metadata == NULL);
    for (int i = 0; i < claim.row_count; i++)
    {
        const OutboxRow *row = &claim.rows[i];

        claim.byte_count += row->byte_count;
        outbox_add_id(&row_ids, row->id);
        metadata.max_id = Max(metadata.max_id, row->id);
        metadata.max_created_at = Max(metadata.max_created_at, row->created_at);
        if (row->is_replay)
            metadata.max_replay_created_at = Max(metadata.max_replay_created_at, row->created_at);
    }
    metadata.last_id =
        oldest_rows.first_omitted_id != 0 ? oldest_rows.first_omitted_id - 1 : metadata.max_id;

    const char *claim_metadata =
        outbox_marks_store_claim(queue->key, &row_ids, checkpoint_format_metadata_suffix(metadata));

    if (claim_metadata == NULL)
        return (Claim){0};
    queue->claim_metadata = claim_metadata;
    return claim;
}

Message *
claim_read_messages(OutboxRow *outbox_rows, int row_count, int *message_count)
{
    Message *messages = MemoryContextAllocHuge(
        CurrentMemoryContext, (outbox_load_payloads(outbox_rows, row_count) + 1) * sizeof(Message));

    *message_count = 0;
    for (int i = 0; i < row_count; i++)
    {
        StringInfoData packed_messages = outbox_rows[i].packed;

        for (int unread_message_count = outbox_rows[i].message_count; unread_message_count > 0;
             unread_message_count--)
            if (!unpack_message(&packed_messages, &messages[(*message_count)++]))
                ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
                        errmsg("invalid payload in outbox row %lld: expected %d messages, found %d",
                               (long long) outbox_rows[i].id, outbox_rows[i].message_count,
                               outbox_rows[i].message_count - unread_message_count));
    }
    return messages;
}

void
claim_delete_published(OutboxQueue *queue)
{
    outbox_delete_claimed_rows(queue->key);
    queue->checkpoint_number++;
    queue->checkpoint_metadata = queue->claim_metadata;
    queue->claim_metadata = NULL;
}

void
claim_release(OutboxQueue *queue)
{
    outbox_marks_clear_claim(queue->key);
    queue->claim_metadata = NULL;
}

/* Rewrites the row without its rejected messages, and appends those to rejected_messages. */
static void
remove_rejected_messages(OutboxRow row, const char *const *rejection_reasons,
                         List **rejected_messages)
{
    StringInfoData remaining_payload;
    Message message;
    int rejected_count = 0;

    initStringInfo(&remaining_payload);
    for (int i = 0; i < row.message_count && unpack_message(&row.packed, &message); i++)
    {
        if (rejection_reasons[i] == NULL)
        {
            pack_message(&remaining_payload, &message);
            continue;
        }

        UnpublishedMessage *rejected_message = palloc(sizeof(UnpublishedMessage));

        *rejected_message = (UnpublishedMessage){row.pipeline, message, rejection_reasons[i]};
        *rejected_messages = lappend(*rejected_messages, rejected_message);
        rejected_count++;
    }
    if (rejected_count > 0)
        outbox_update_payload(row.id, (Bytes){remaining_payload.data, remaining_payload.len},
                              rejected_count);
}

void
claim_move_rejected_messages(const OutboxQueue *queue, const OutboxRow *outbox_rows, int row_count,
                             const char *const *rejection_reasons)
{
    List *rejected_messages = NIL;

    for (int i = 0; i < row_count; rejection_reasons += outbox_rows[i++].message_count)
        remove_rejected_messages(outbox_rows[i], rejection_reasons, &rejected_messages);
    unpublished_insert_messages(queue->key, rejected_messages);
    if (rejected_messages != NIL)
        outbox_marks_record_error(
            queue->key,
            psprintf("Kafka rejected %d messages, which were moved to weblog_ingest.unpublished",
                     list_length(rejected_messages)));
}
