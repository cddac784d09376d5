#include "postgres.h"

#include "utils/builtins.h"

#include "util/clock.h"
#include "util/errors.h"
#include "util/text.h"
#include "kafka/consumer.h"
#include "consumer/start_offsets.h"

TopicMetadata
metadata_fetch(const Pipeline *pipeline, Client *client, List *topics)
{
    TopicMetadata metadata = {pipeline, client,
                              .partitions = cluster_fetch_partitions(client, topics)};

    metadata.cluster = cluster_get_id(client);
    return metadata;
}

void
metadata_fetch_offsets(TopicMetadata *metadata)
{
    metadata->start_offsets =
        cluster_fetch_offsets(metadata->client, metadata->partitions, TIMESTAMP_EARLIEST);
    metadata->end_offsets =
        cluster_fetch_offsets(metadata->client, metadata->partitions, TIMESTAMP_LATEST);
}

bool
pipeline_reads_partition(const Pipeline *pipeline, int partition_number)
{
    return pipeline->partitions == NULL || bms_is_member(partition_number, pipeline->partitions);
}

static int64 *
allocate_unset_offsets(int partition_count)
{
    int64 *offsets = palloc((partition_count + 1) * sizeof(int64));

    for (int i = 0; i < partition_count; i++)
        offsets[i] = NO_OFFSET;
    return offsets;
}

/*
 * Returns the index of the partition of start_offset. Raises an error if start_offset is out of
 * range.
 */
static int
validate_start_offset(const TopicMetadata *metadata, const StartOffset *start_offset)
{
    PartitionList partitions = metadata->partitions;
    const char *topic_name = partitions.count > 0 ? partitions.items[0].topic : "";
    int partition_index = partition_list_find(partitions, topic_name, start_offset->partition);

    if (partitions.count > 0 &&
        strcmp(topic_name, partitions.items[partitions.count - 1].topic) != 0)
        ereport(
            ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
            errmsg("cannot apply partition offsets because pipeline \"%s\" reads several topics",
                   metadata->pipeline->name),
            errhint("Call weblog_ingest.seek once per topic, with argument \"topic\"."));
    if (partition_index < 0)
        ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
                errmsg("topic \"%s\" has no partition %d", topic_name, start_offset->partition),
                errhint("Specify offsets for partitions 0 to %d.", partitions.count - 1));
    if (start_offset->offset < metadata->start_offsets[partition_index] ||
        start_offset->offset > metadata->end_offsets[partition_index])
        ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
                errmsg("offset %lld is out of range for topic \"%s\", partition %d",
                       (long long) start_offset->offset, topic_name, start_offset->partition),
                errhint("Specify an offset from %lld to %lld.",
                        (long long) metadata->start_offsets[partition_index],
                        (long long) metadata->end_offsets[partition_index]));
    return partition_index;
}

static int64 *
resolve_explicit_offsets(const TopicMetadata *metadata, List *explicit_offsets)
{
    int64 *start_offsets = allocate_unset_offsets(metadata->partitions.count);
    ListCell *cell;

    foreach (cell, explicit_offsets)
        start_offsets[validate_start_offset(metadata, lfirst(cell))] =
            ((StartOffset *) lfirst(cell))->offset;
    return start_offsets;
}

static int64 *
fill_unset_offsets(int64 *offsets, const int64 *default_offsets, int partition_count)
{
    for (int i = 0; i < partition_count; i++)
        if (offsets[i] == NO_OFFSET)
            offsets[i] = default_offsets[i];
    return offsets;
}

[[noreturn]] static void
raise_start_position_required(const TopicMetadata *metadata, const char *group_state)
{
    ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
            errmsg("pipeline \"%s\" needs a start position: Kafka group \"%s\" %s, and the target "
                   "is a topic or has rows, which could be duplicated",
                   metadata->pipeline->name, metadata->pipeline->group_id, group_state),
            errhint("Seek to earliest-offset, latest-offset, group-offsets or a timestamp. To load "
                    "only new messages, run: %s",
                    pipeline_format_call(metadata->pipeline, "seek", "'latest-offset'")));
    pg_unreachable();
}

/*
 * Raises a retryable error: a read_uncommitted consumer may have committed an offset beyond a
 * transaction that is still open.
 */
[[noreturn]] static void
raise_group_offset_past_end(const TopicMetadata *metadata, int partition_index, int64 group_offset)
{
    ereport(
        ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
        errmsg("Kafka group \"%s\" is at offset %lld of topic \"%s\" partition %d, past the "
               "last committed message",
               metadata->pipeline->group_id, (long long) group_offset,
               metadata->partitions.items[partition_index].topic,
               metadata->partitions.items[partition_index].partition),
        errhint(
            "The offset becomes valid when the producers' open transactions end. If the topic was "
            "re-created, pause the pipeline and seek."));
    pg_unreachable();
}

static bool
has_records_to_read(const TopicMetadata *metadata, int partition_index)
{
    return pipeline_reads_partition(metadata->pipeline,
                                    metadata->partitions.items[partition_index].partition) &&
           metadata->start_offsets[partition_index] < metadata->end_offsets[partition_index];
}

static int64 *
resolve_group_offsets(const TopicMetadata *metadata, bool could_duplicate)
{
    GroupOffset *group_offsets =
        cluster_fetch_group_offsets(metadata->client, metadata->partitions);
    int64 *start_offsets = allocate_unset_offsets(metadata->partitions.count);
    bool has_group_offset = false;

    for (int i = 0; i < metadata->partitions.count; i++)
    {
        if (group_offsets[i].offset == NO_OFFSET ||
            !pipeline_reads_partition(metadata->pipeline, metadata->partitions.items[i].partition))
            continue;
        if (could_duplicate && strcmp(group_offsets[i].metadata, GROUP_COMMIT_METADATA) == 0)
            raise_start_position_required(metadata,
                                          "has only offsets committed by an earlier pipeline, "
                                          "which may lag behind the loaded rows");
        if (group_offsets[i].offset > metadata->end_offsets[i])
            raise_group_offset_past_end(metadata, i, group_offsets[i].offset);
        start_offsets[i] = group_offsets[i].offset;
        has_group_offset = true;
    }
    if (could_duplicate && !has_group_offset && metadata->partitions.count > 0)
        raise_start_position_required(metadata, "has no offsets");
    for (int i = 0; could_duplicate && i < metadata->partitions.count; i++)
        if (start_offsets[i] == NO_OFFSET && has_records_to_read(metadata, i))
            raise_start_position_required(metadata,
                                          psprintf("has no offset for partition %d of topic \"%s\"",
                                                   metadata->partitions.items[i].partition,
                                                   metadata->partitions.items[i].topic));
    return fill_unset_offsets(start_offsets, metadata->start_offsets, metadata->partitions.count);
}

/*
 * Raises an error if time resolves to a log start offset above 0, because retention may have
 * deleted records with a timestamp at or after time.
 */
static int64 *
resolve_start_time(const TopicMetadata *metadata, int64 start_time_ms)
{
    int64 *start_offsets = fill_unset_offsets(
        cluster_fetch_offsets(metadata->client, metadata->partitions, start_time_ms),
        metadata->end_offsets, metadata->partitions.count);

    for (int i = 0; i < metadata->partitions.count; i++)
    {
        TopicPartition partition = metadata->partitions.items[i];

        if (start_offsets[i] > 0 && start_offsets[i] == metadata->start_offsets[i] &&
            start_time_ms < convert_to_kafka_timestamp(GetCurrentTimestamp()) &&
            pipeline_reads_partition(metadata->pipeline, partition.partition))
            ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
                    errmsg("start time precedes the retained records of topic \"%s\" partition %d: "
                           "records before offset %lld were deleted",
                           partition.topic, partition.partition, (long long) start_offsets[i]),
                    errhint("Seek to a later time. To load all retained records, run: %s",
                            pipeline_format_call(metadata->pipeline, "seek", "'earliest-offset'")));
    }
    return start_offsets;
}

static int64 *
resolve_start_position(const TopicMetadata *metadata, const StartPosition *start_position,
                       bool could_duplicate)
{
    int partition_count = metadata->partitions.count;

    /*
     * Only the earliest offset can be resolved later, as the default of a partition without an
     * offset. Other start positions need every leader now.
     */
    for (int i = 0; i < partition_count && start_position->kind != START_EARLIEST &&
                    start_position->kind != START_SKIP_MISSING;
         i++)
        cluster_require_leader(metadata->partitions.items[i]);
    switch (start_position->kind)
    {
        case START_GROUP:
            return resolve_group_offsets(metadata, could_duplicate);
        case START_OFFSETS:
            return resolve_explicit_offsets(metadata, start_position->offsets);
        case START_TIME:
            return resolve_start_time(metadata, start_position->time);
        case START_LATEST:
            return fill_unset_offsets(allocate_unset_offsets(partition_count),
                                      metadata->end_offsets, partition_count);
        default:
            return fill_unset_offsets(allocate_unset_offsets(partition_count),
                                      metadata->start_offsets, partition_count);
    }
}

int64 *
positions_resolve(const TopicMetadata *metadata, const StartPosition *start_position)
{
    return resolve_start_position(metadata, start_position, false);
}

bool
has_missing_positions(const TopicMetadata *metadata, const StoredOffsets *stored_offsets)
{
    for (int i = 0; i < metadata->partitions.count; i++)
        if (stored_offsets->positions[i].next == NO_OFFSET &&
            metadata->partitions.items[i].leader != NO_LEADER &&
            pipeline_reads_partition(metadata->pipeline, metadata->partitions.items[i].partition))
            return true;
    return false;
}

/*
 * A topic that newly matches a pattern starts at its earliest offset. A topic that replaces the
 * named one uses startup_mode.
 */
bool
positions_need_startup_mode(const TopicMetadata *metadata, const TopicTable *source_table,
                            const StoredOffsets *stored_offsets)
{
    return !stored_offsets->is_positioned ||
           (stored_offsets->count == 0 && !stored_offsets->were_deleted &&
            source_table->pattern == NULL && has_missing_positions(metadata, stored_offsets));
}

/*
 * Whether the partition at partition_index was added after the topic's other offsets were stored.
 */
static bool
is_added_partition(const TopicMetadata *metadata, const StoredOffsets *stored_offsets,
                   int partition_index)
{
    const TopicPartition *partitions = metadata->partitions.items;
    bool is_after_stored_partitions = true;

    for (int i = partition_index;
         i < metadata->partitions.count && (i == partition_index || partitions[i].partition > 0);
         i++)
        is_after_stored_partitions &= stored_offsets->positions[i].next == NO_OFFSET;
    return is_after_stored_partitions && metadata->pipeline->partitions == NULL &&
           stored_offsets->positions[partition_index - partitions[partition_index].partition]
                   .next != NO_OFFSET;
}

/* An added partition starts at offset 0, so that deletion of its first records is detected. */
int64 *
resolve_missing_positions(const TopicMetadata *metadata, const StoredOffsets *stored_offsets,
                          bool is_startup, bool could_duplicate)
{
    StartPosition start_position = {START_EARLIEST};

    if (is_startup)
        parse_start_position(metadata->pipeline->startup_mode, &start_position);

    int64 *start_offsets =
        fill_unset_offsets(resolve_start_position(metadata, &start_position, could_duplicate),
                           metadata->start_offsets, metadata->partitions.count);

    for (int i = 0; i < metadata->partitions.count; i++)
        if (stored_offsets->positions[i].next != NO_OFFSET ||
            !pipeline_reads_partition(metadata->pipeline, metadata->partitions.items[i].partition))
            start_offsets[i] = NO_OFFSET;
        else if (!is_startup && start_offsets[i] > 0 &&
                 is_added_partition(metadata, stored_offsets, i))
            start_offsets[i] = 0;
    return start_offsets;
}
