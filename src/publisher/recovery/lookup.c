#include "postgres.h"

#include "foreign/foreign.h"

#include "fdw/table.h"
#include "launcher/transaction.h"
#include "publisher/checkpoint.h"
#include "publisher/recovery/lookup.h"

GroupOffset
lookup_checkpoint(const Connection *connection, const OutboxQueue *queue)
{
    GroupOffset checkpoint = {NO_OFFSET};

    for (int i = 0; i < list_length(queue->checkpoint_names) && checkpoint.offset <= 0; i++)
        checkpoint =
            checkpoint_read(connection, list_nth(queue->checkpoint_names, i), queue->key.topic);
    return checkpoint;
}

/*
 * Merges a pipeline's offsets in Kafka into its entry in queue->published, and returns the entry.
 * Once a copy has published, it and its original ignore each other's offsets: if both run, each
 * must publish its own output. The offsets may be under the id prefix of the server that was backed
 * up.
 */
static PublishedOffsets *
read_published_offsets(const Connection *connection, OutboxQueue *queue, const char *pipeline_id)
{
    const char *prefixes[] = {kafka_id_prefix,
                              checkpoint_get_prefix(linitial(queue->checkpoint_names))};
    PublishedOffsets *local_offsets = queue_find_published_offsets(queue, pipeline_id);
    bool has_own_offsets = local_offsets != NULL && queue->has_checkpoint && !queue->is_inherited;

    if (local_offsets == NULL)
        queue->published =
            lappend(queue->published, local_offsets = published_offsets_create(pipeline_id));
    for (int i = 0; i < (strcmp(prefixes[0], prefixes[1]) == 0 ? 1 : 2); i++)
    {
        char *writer_identity = NULL;
        const PublishedOffsets *kafka_offsets = published_offsets_read(
            connection, prefixes[i], pipeline_id, queue->key.topic, &writer_identity);

        if (kafka_offsets != NULL &&
            (!has_own_offsets || strcmp(writer_identity, queue->identity) == 0))
            published_offsets_merge(local_offsets, kafka_offsets);
    }
    return local_offsets;
}

PublishedOffsets *
lookup_published_offsets(const Connection *connection, OutboxQueue *queue, const char *pipeline_id)
{
    PublishedOffsets *local_offsets = queue_find_published_offsets(queue, pipeline_id);

    return local_offsets ? local_offsets : read_published_offsets(connection, queue, pipeline_id);
}

void
reload_published_offsets(const Connection *connection, OutboxQueue *queue)
{
    List *retained_offsets = NIL;

    transaction_begin();

    List *pipeline_ids = outbox_marks_list_pipeline_ids(queue->key);

    transaction_commit();
    for (int i = 0; i < list_length(pipeline_ids); i++)
        retained_offsets = lappend(
            retained_offsets, read_published_offsets(connection, queue, list_nth(pipeline_ids, i)));
    queue->published = retained_offsets;
}

/*
 * A topic that does not exist yet cannot be acquired. A worker may still write outbox rows for it,
 * provided that no instance has published to it.
 */
static bool
is_queue_never_published(const Connection *connection, const OutboxQueue *queue)
{
    return !queue->has_checkpoint && !queue->is_stopped &&
           lookup_checkpoint(connection, queue).offset == NO_OFFSET;
}

PublishedOffsets *
acquire_published_offsets(const Pipeline *pipeline, Destination destination, OwnershipTerm *term)
{
    transaction_begin();

    Connection connection = get_server_connection(destination.server_id, destination.mapped_role);
    QueueKey key = {GetForeignServer(destination.server_id)->servername, destination.mapped_role,
                    destination.topic};

    transaction_commit();

    OutboxQueue *queue = ownership_request_queue(key);
    bool has_failed = queue->error != NULL && (queue->is_stopped || !queue->is_requested);

    if (!queue->is_owned && !is_queue_never_published(&connection, queue))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                has_failed
                    ? errmsg("pipeline \"%s\" is waiting for the publisher: %s", pipeline->name,
                             queue->error)
                    : errmsg("pipeline \"%s\" is waiting for the publisher to acquire topic \"%s\"",
                             pipeline->name, key.topic),
                has_failed
                    ? 0
                    : errhint("See weblog_ingest.outbox_status for the state of the topic."));
    *term = (OwnershipTerm){queue->term, queue->is_owned};
    return read_published_offsets(&connection, queue, pipeline->id);
}
