#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "util/text.h"
#include "publisher/checkpoint.h"
#include "publisher/queue.h"

/* The result is unique for each server start and each database. */
static char *
get_instance_id(const char *writer_identity)
{
    return psprintf("%s/%lld/%d", writer_identity, (long long) PgStartTime, (int) PostmasterPid);
}

static void
add_checkpoint_name(OutboxQueue *queue, const char *id_prefix, const char *writer_identity)
{
    if (writer_identity != NULL)
        queue->checkpoint_names =
            lappend(queue->checkpoint_names,
                    checkpoint_make_name(id_prefix, writer_identity, queue->key.server,
                                         queue->key.mapped_role));
}

/* Even if the database has no checkpoint, Kafka may have one that was written after the backup. */
static void
find_checkpoint_names(OutboxQueue *queue, const char *stored_name, const char *writer_identity,
                      const char *previous_identity)
{
    if (stored_name != NULL)
        queue->checkpoint_names = list_make1((char *) stored_name);
    else if (writer_identity != NULL)
        add_checkpoint_name(queue, DEFAULT_ID_PREFIX, writer_identity);
    else
    {
        add_checkpoint_name(queue, kafka_id_prefix, queue->identity);
        add_checkpoint_name(queue, kafka_id_prefix, previous_identity);
    }
}

OutboxQueue *
queue_load(QueueKey key)
{
    OutboxQueue *queue = palloc(sizeof(OutboxQueue));
    QueueRecord queue_record = outbox_marks_load(key);
    List *offset_lines = split_list(queue_record.published_offsets, "\n");

    *queue = (OutboxQueue){.key = key,
                           .checkpoint_number = queue_record.checkpoint_number,
                           .checkpoint_metadata = queue_record.checkpoint_metadata,
                           .claim_metadata = queue_record.claim_metadata,
                           .is_accepted = queue_record.is_accepted,
                           .has_replays_in_doubt = queue_record.has_replays_in_doubt,
                           .identity = queue_record.identity,
                           .adopted_at = queue_record.adopted_at,
                           .error = queue_record.error,
                           .is_stopped = queue_record.is_stopped,
                           .owner = queue_record.owner,
                           .term = queue_record.term,
                           .is_requested = queue_record.is_requested};
    queue->instance_id = get_instance_id(queue->identity);
    queue->is_owned = queue->owner != NULL && strcmp(queue->owner, queue->instance_id) == 0;
    queue->kafka_name =
        checkpoint_make_name(kafka_id_prefix, queue->identity, key.server, key.mapped_role);
    queue->has_checkpoint = queue_record.writer_identity != NULL;
    queue->is_inherited = queue_record.writer_identity != NULL && queue->identity != NULL &&
                          strcmp(queue_record.writer_identity, queue->identity) != 0;
    find_checkpoint_names(queue, queue_record.checkpoint_name, queue_record.writer_identity,
                          queue_record.previous_identity);
    for (int i = 0; i < list_length(offset_lines); i++)
        queue->published =
            lappend(queue->published, published_offsets_parse(list_nth(offset_lines, i)));
    return queue;
}

PublishedOffsets *
queue_find_published_offsets(const OutboxQueue *queue, const char *pipeline_id)
{
    for (int i = 0; i < list_length(queue->published); i++)
        if (strcmp(((PublishedOffsets *) list_nth(queue->published, i))->pipeline_id,
                   pipeline_id) == 0)
            return list_nth(queue->published, i);
    return NULL;
}

static char *
format_published_offsets(const OutboxQueue *queue)
{
    StringInfoData offsets_text;

    initStringInfo(&offsets_text);
    for (int i = 0; i < list_length(queue->published); i++)
        appendStringInfo(&offsets_text, "%s\n",
                         published_offsets_format(list_nth(queue->published, i)));
    return offsets_text.data;
}

void
queue_store(const OutboxQueue *queue)
{
    QueueRecord queue_record = {.checkpoint_number = queue->checkpoint_number,
                                .checkpoint_metadata = queue->checkpoint_metadata,
                                .checkpoint_name = queue->kafka_name,
                                .writer_identity = queue->identity,
                                .published_offsets = format_published_offsets(queue),
                                .has_replays_in_doubt = queue->has_replays_in_doubt};

    outbox_marks_store_checkpoint(queue->key, &queue_record);
}

void
queue_store_published_offsets(const OutboxQueue *queue)
{
    outbox_marks_store_published_offsets(queue->key, format_published_offsets(queue));
}

void
queue_record_failure(QueueKey key, const char *failure_reason, bool requires_intervention)
{
    outbox_marks_record_failure(key, failure_reason, requires_intervention, QUEUE_RETRY_DELAY_MS);
}
