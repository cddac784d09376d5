#include "postgres.h"

#include "utils/builtins.h"

#include "util/errors.h"
#include "launcher/transaction.h"
#include "publisher/recovery/in_doubt.h"

/*
 * Raises the error that stops queue. description completes the message. The hint is hint_prefix,
 * followed by a call of resume_publishing with skip_in_doubt.
 */
[[noreturn]] static void
report_rows_in_doubt(const OutboxQueue *queue, const char *description, const char *hint_prefix,
                     bool skip_in_doubt)
{
    ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
            errmsg("the checkpoint in Kafka for topic \"%s\" %s", queue->key.topic, description),
            errhint("%s, run as a superuser: SELECT weblog_ingest.resume_publishing(%s%s);",
                    hint_prefix, quote_literal_cstr(queue->key.topic),
                    skip_in_doubt ? ", skip_in_doubt => true" : ""));
    pg_unreachable();
}

/*
 * Another instance may have published batches with different boundaries. Outbox rows do not record
 * a source offset for each message, so a partially published batch cannot be split.
 */
void
in_doubt_check_batches(const OutboxQueue *queue)
{
    List *batches = outbox_list_batches_with_starts(queue->key);
    OutboxIdList overlapping_batch_ids = {0};

    for (int i = 0; i < list_length(batches); i++)
    {
        const OutboxBatch *batch = list_nth(batches, i);
        const PublishedOffsets *start_offsets = published_offsets_parse(batch->source_starts);
        PublishedOffsets *published_offsets =
            queue_find_published_offsets(queue, start_offsets->pipeline_id);

        if (published_offsets != NULL &&
            published_offsets_exceed(published_offsets, start_offsets) &&
            !published_offsets_cover(published_offsets,
                                     published_offsets_parse(batch->source_ends)))
            outbox_add_id(&overlapping_batch_ids, batch->last_id);
    }
    if (overlapping_batch_ids.count == 0)
        return;
    outbox_marks_store_batches_in_doubt(queue->key, &overlapping_batch_ids);
    transaction_commit();
    report_rows_in_doubt(
        queue,
        psprintf("was written by another server, which has partially published %d of the batches "
                 "in the outbox",
                 overlapping_batch_ids.count),
        "If that server can still run, let it publish past those batches, and then call "
        "resume_publishing with skip_in_doubt => true. Otherwise that call loses their unpublished "
        "messages. To publish the whole batches, with duplicates",
        false);
}

/*
 * Rows of a plain INSERT have no source offsets. But rows up to last_id have been published, unless
 * they were inserted after the restore and reuse an id. max_id is not a valid bound: a claim omits
 * the rows of open transactions, and the rows that exceed its size limit.
 */
void
in_doubt_check_inserts(const OutboxQueue *queue, GroupOffset checkpoint)
{
    CheckpointMetadata metadata = checkpoint_parse_metadata(checkpoint.metadata);
    bool has_rows_of_original = queue->is_inherited || !queue->has_checkpoint;
    TimestampTz max_created_at = has_rows_of_original && queue->adopted_at != 0
                                     ? Min(metadata.max_created_at, queue->adopted_at)
                                     : metadata.max_created_at;
    int64 message_count;

    transaction_begin();
    outbox_advance_id_sequence(metadata.max_id);

    bool is_in_doubt = outbox_marks_store_inserts_in_doubt(queue->key, metadata.last_id,
                                                           max_created_at, &message_count);

    transaction_commit();
    if (is_in_doubt)
        report_rows_in_doubt(
            queue,
            psprintf("is ahead of this restored or copied database, so %lld inserted messages in "
                     "the outbox may have been published already",
                     (long long) message_count),
            "These messages are older than the last message that the original database published. "
            "To skip only these messages",
            true);
}

void
in_doubt_check_replays(const OutboxQueue *queue)
{
    if (!queue->has_replays_in_doubt)
        return;
    transaction_begin();

    int64 message_count;
    bool is_in_doubt = outbox_marks_store_replays_in_doubt(queue->key, &message_count);

    transaction_commit();
    if (is_in_doubt)
        report_rows_in_doubt(
            queue,
            psprintf("includes dead letters that were replayed after the backup of this database, "
                     "so %lld replayed messages in the outbox may have been published already",
                     (long long) message_count),
            "If the messages are from different dead letters, omit the argument skip_in_doubt. If "
            "they are from the same dead letters",
            true);
}

void
in_doubt_report_checkpoint(const OutboxQueue *queue, CheckpointStatus status)
{
    if (status == CHECKPOINT_EXPIRED)
        report_rows_in_doubt(
            queue, "is missing or outdated, so pending output may have been published already",
            "A checkpoint expires after offsets.retention.minutes without a running server. If "
            "this server was started from a backup, call resume_publishing(topic, pipeline, "
            "position) for each pipeline that writes to the topic, with the source position up to "
            "which its output is published. If the server was only shut down, or the topic was "
            "recreated",
            false);
    if (status == CHECKPOINT_CLAIM_IN_DOUBT)
        report_rows_in_doubt(queue,
                             "is missing or outdated, so the messages of an interrupted Kafka "
                             "transaction may have been published already",
                             "Check the last messages of the topic. If they include these "
                             "messages, add skip_in_doubt => true to the following call. Otherwise",
                             false);
    report_rows_in_doubt(queue,
                         "is missing, or was written by 0.1.0 and is ahead of this restored or "
                         "copied database, so pending output may have been published already",
                         "Call resume_publishing(topic, pipeline, position) for each pipeline that "
                         "writes to the topic, with the source position up to which its output is "
                         "published. To publish all pending output instead",
                         false);
}
