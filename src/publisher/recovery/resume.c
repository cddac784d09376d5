/* The SQL function weblog_ingest.resume_publishing, which resumes stopped outbox queues. */
#include "postgres.h"

#include "utils/memutils.h"

#include "util/errors.h"
#include "kafka/consumer.h"
#include "catalog/version.h"
#include "consumer/start_offsets.h"
#include "executor/pipeline_query.h"
#include "launcher/wake.h"
#include "publisher/recovery/identity.h"
#include "publisher/queue.h"
#include "util/function_call.h"
#include "pipeline/open.h"

PG_FUNCTION_INFO_V1(weblog_resume_publishing);
PG_FUNCTION_INFO_V1(weblog_resume_publishing_at);

/*
 * Resumes the queues of topic, wakes their publishers at commit, and returns a list of QueueKey. It
 * includes queues that this transaction has already resumed. Raises an error if there are none.
 */
static List *
resume_queues(const char *topic, bool skip_in_doubt)
{
    List *keys = outbox_marks_resume_queues(topic, skip_in_doubt);

    if (keys == NIL)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("publishing to topic \"%s\" has not failed", topic),
                errhint("See weblog_ingest.outbox_status for the state of each topic."));
    for (int i = 0; i < list_length(keys); i++)
    {
        const QueueKey *key = list_nth(keys, i);
        JobKey publisher = make_publisher_key(key->server, key->mapped_role);

        wake_publisher_at_commit(&publisher);
    }
    return keys;
}

Datum
weblog_resume_publishing(PG_FUNCTION_ARGS)
{
    const char *topic = get_text_argument(fcinfo, "topic");

    require_preload();
    require_extension_version();

    /* A restored database may have no pipeline that could be started. */
    if (can_run_publishers())
        resume_queues(topic, get_bool_argument(fcinfo, "skip_in_doubt"));
    else
        identity_adopt_database();
    PG_RETURN_VOID();
}

/*
 * Resolves position to source offsets. Sets covers_outbox to whether they are at or past all stored
 * offsets of pipeline.
 */
static PublishedOffsets *
resolve_position(const Pipeline *pipeline, const StartPosition *position, bool *covers_outbox)
{
    const PipelineQuery *query = query_prepare(pipeline);
    Client *client = consumer_open_for_requests(&query->connection, pipeline->group_id);
    TopicMetadata metadata =
        metadata_fetch(pipeline, client, topic_table_fetch_topics(query->source, client));
    StoredOffsets source_offsets =
        offsets_load(pipeline->name, metadata.partitions, metadata.cluster);
    PublishedOffsets *published_offsets = published_offsets_create(pipeline->id);

    metadata_fetch_offsets(&metadata);

    const int64 *offsets = positions_resolve(&metadata, position);

    *covers_outbox = true;
    for (int i = 0; i < metadata.partitions.count; i++)
    {
        if (offsets[i] == NO_OFFSET && source_offsets.positions[i].next != NO_OFFSET)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("position has no offset for topic \"%s\", partition %d",
                           metadata.partitions.items[i].topic,
                           metadata.partitions.items[i].partition),
                    errhint("Specify every partition. Use offset 0 for a partition with no "
                            "published output."));
        if (offsets[i] != NO_OFFSET)
            published_offsets_advance(published_offsets, metadata.partitions.items[i],
                                      source_offsets.positions[i].epoch, offsets[i]);
        *covers_outbox = *covers_outbox && offsets[i] >= source_offsets.positions[i].next;
    }
    return published_offsets;
}

static void
record_published_offsets(QueueKey key, const Pipeline *pipeline,
                         PublishedOffsets *published_offsets, bool covers_outbox)
{
    OutboxQueue *queue = queue_load(key);
    PublishedOffsets *stored_offsets = queue_find_published_offsets(queue, pipeline->id);

    if (stored_offsets != NULL)
        published_offsets_merge(stored_offsets, published_offsets);
    else
        queue->published = lappend(queue->published, published_offsets);
    queue_store_published_offsets(queue);
    if (covers_outbox)
        outbox_delete_restored_rows(key, pipeline->name);
}

Datum
weblog_resume_publishing_at(PG_FUNCTION_ARGS)
{
    const char *topic = get_text_argument(fcinfo, "topic");
    const Pipeline *pipeline = pipeline_open(get_text_argument(fcinfo, "pipeline"), ExclusiveLock);
    MemoryContext scratch_context =
        AllocSetContextCreate(CurrentMemoryContext, "weblog_ingest resume", ALLOCSET_DEFAULT_SIZES);
    MemoryContext previous_context = MemoryContextSwitchTo(scratch_context);
    StartPosition position;
    bool covers_outbox;

    require_valid_argument(fcinfo, "position",
                           parse_start_position(get_text_argument(fcinfo, "position"), &position),
                           START_POSITION_HINT);

    PublishedOffsets *published_offsets = resolve_position(pipeline, &position, &covers_outbox);
    List *keys = resume_queues(topic, false);

    for (int i = 0; i < list_length(keys); i++)
        record_published_offsets(*(QueueKey *) list_nth(keys, i), pipeline, published_offsets,
                                 covers_outbox);
    pipeline_mark_changed(pipeline->name, false);
    MemoryContextSwitchTo(previous_context);
    MemoryContextDelete(scratch_context);
    PG_RETURN_VOID();
}
