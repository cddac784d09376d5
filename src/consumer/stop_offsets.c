#include "postgres.h"

#include "util/clock.h"
#include "kafka/cluster.h"
#include "kafka/metadata_client.h"
#include "consumer/stop_offsets.h"

/* Allows for in-flight messages with a timestamp just before the stop time. */
#define PRODUCER_DELAY_MS 2000

bool
is_stop_time_pending(const Pipeline *pipeline)
{
    return pipeline->stop_time != 0 &&
           !TimestampDifferenceExceeds(pipeline->stop_time, GetCurrentTimestamp(),
                                       PRODUCER_DELAY_MS);
}

static bool
is_stop_offset_missing(const TopicMetadata *metadata, const StoredOffsets *stored_offsets,
                       int partition_index)
{
    return stored_offsets->positions[partition_index].next != NO_OFFSET &&
           stored_offsets->positions[partition_index].stop == NO_OFFSET &&
           metadata->end_offsets[partition_index] != NO_OFFSET;
}

/*
 * The worker's consumer cannot see past a producer's open transaction, but earlier messages in and
 * behind that transaction precede the stop. So this uses a client that reads uncommitted offsets.
 */
static int64 *
fetch_offsets_at_stop_time(const TopicMetadata *metadata, const Connection *connection)
{
    Client *client = metadata_client_open(connection, metadata->pipeline->group_id);

    const int64 *high_watermarks =
        cluster_fetch_offsets(client, metadata->partitions, TIMESTAMP_LATEST);
    int64 *stop_offsets = cluster_fetch_offsets(
        client, metadata->partitions, convert_to_kafka_timestamp(metadata->pipeline->stop_time));

    for (int i = 0; i < metadata->partitions.count; i++)
        if (stop_offsets[i] == NO_OFFSET)
            stop_offsets[i] = high_watermarks[i];
    return stop_offsets;
}

int64 *
resolve_stop_offsets(const TopicMetadata *metadata, const StoredOffsets *stored_offsets,
                     const Connection *connection)
{
    const Pipeline *pipeline = metadata->pipeline;
    bool has_missing_stop = false;

    for (int i = 0; i < metadata->partitions.count; i++)
        has_missing_stop |= is_stop_offset_missing(metadata, stored_offsets, i);
    if (!pipeline->has_stop || !has_missing_stop || is_stop_time_pending(pipeline))
        return NULL;
    if (pipeline->stop_time == 0)
        return metadata->end_offsets;

    return fetch_offsets_at_stop_time(metadata, connection);
}
