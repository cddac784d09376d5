#include "postgres.h"

#include "kafka/cluster.h"
#include "kafka/consumer.h"
#include "kafka/internal.h"
#include "kafka/metadata_client.h"
#include "kafka/properties.h"

#define SYNC_COMMIT_TIMEOUT_MS 500

Client *
metadata_client_open(const Connection *connection, const char *group_id)
{
    List *property_overrides = property_add(NIL, "isolation.level", "read_uncommitted");

    property_overrides = property_add(property_overrides, "group.id", group_id);
    property_overrides = property_add(property_overrides, "enable.auto.commit", "false");
    property_overrides = property_add(property_overrides, "message.max.bytes", "1000000");
    property_overrides = property_add(property_overrides, "fetch.max.bytes", "1000000");
    property_overrides = property_add(property_overrides, "topic.metadata.propagation.max.ms", "0");
    return client_open(connection,
                       (ClientSetup){RD_KAFKA_CONSUMER, .overrides = property_overrides});
}

/* librdkafka would wait for a leader until the timeout, and then fail for all partitions. */
static void
remove_leaderless_partitions(Request *request)
{
    for (int topic_index = 0; topic_index < request->metadata->topic_cnt; topic_index++)
    {
        const rd_kafka_metadata_topic_t *topic = &request->metadata->topics[topic_index];

        for (int partition_index = 0; partition_index < topic->partition_cnt; partition_index++)
            if (topic->partitions[partition_index].leader == NO_LEADER)
                rd_kafka_topic_partition_list_del(request->requested_offsets, topic->topic,
                                                  topic->partitions[partition_index].id);
    }
}

static bool
has_topic_error(const rd_kafka_metadata_t *metadata)
{
    for (int i = 0; i < metadata->topic_cnt; i++)
        if (metadata->topics[i].err != RD_KAFKA_RESP_ERR_NO_ERROR)
            return true;
    return false;
}

/* A ListOffsets error does not fail the request, so partitions with a leader keep loading. */
static void
run_poll_request(Client *client)
{
    Request *request = &client->request;

    run_metadata_request(client);
    if (request->code != RD_KAFKA_RESP_ERR_NO_ERROR ||
        (request->topic_count > 0 && has_topic_error(request->metadata)))
        return;
    remove_leaderless_partitions(request);
    run_offsets_request(client);
    request->code = RD_KAFKA_RESP_ERR_NO_ERROR;
}

void
metadata_client_start_request(Client *client, List *topics, bool should_list_all_topics,
                              PartitionList watermark_partitions)
{
    Request *request = request_prepare(client, run_poll_request, REQUEST_TIMEOUT_MS);

    for (int i = 0; !should_list_all_topics && i < list_length(topics); i++)
        request_add_topic(client, list_nth(topics, i));
    request->requested_offsets = build_rdkafka_partition_list(watermark_partitions, NULL, NULL);
    for (int i = 0; i < watermark_partitions.count; i++)
        request->requested_offsets->elems[i].offset = TIMESTAMP_LATEST;
    request_start(client);
}

bool
metadata_client_poll_response(Client *client, List *topics, PartitionList watermark_partitions,
                              ClusterMetadata *metadata)
{
    client_poll(client);
    if (!request_is_done(client))
        return false;
    if (client->request.code != RD_KAFKA_RESP_ERR_NO_ERROR)
        kafka_error_raise(client, client->request.code, NULL, NULL);
    *metadata =
        (ClusterMetadata){cluster_get_id(client),
                          .high_watermarks = get_response_offsets(client, watermark_partitions)};
    if (client->request.topic_count > 0)
    {
        metadata->partitions = get_response_partitions(client, topics);
        return true;
    }

    /* A topic that is missing from the list of all topics is a metadata change, not an error. */
    List *existing_topics = NIL;
    ListCell *requested_cell;
    ListCell *existing_cell;

    metadata->all_topics = get_response_topic_names(client);
    foreach (requested_cell, topics)
        foreach (existing_cell, metadata->all_topics)
            if (strcmp(lfirst(requested_cell), lfirst(existing_cell)) == 0)
                existing_topics = lappend(existing_topics, lfirst(requested_cell));
    metadata->partitions = get_response_partitions(client, existing_topics);
    return true;
}

/* Omits the partitions whose offset is negative. */
static rd_kafka_topic_partition_list_t *
build_commit_list(PartitionList partitions, const int64 *offsets)
{
    rd_kafka_topic_partition_list_t *commit_list =
        build_rdkafka_partition_list(partitions, offsets, GROUP_COMMIT_METADATA);

    for (int i = commit_list->cnt - 1; i >= 0; i--)
        if (offsets[i] < 0)
            rd_kafka_topic_partition_list_del_by_idx(commit_list, i);
    return commit_list;
}

void
metadata_client_commit_offsets(Client *client, PartitionList partitions, const int64 *offsets)
{
    rd_kafka_topic_partition_list_t *commit_list = build_commit_list(partitions, offsets);

    if (commit_list->cnt > 0)
        rd_kafka_commit(client->handle, commit_list, true);
    rd_kafka_topic_partition_list_destroy(commit_list);
}

void
metadata_client_commit_offsets_sync(Client *client, PartitionList partitions, const int64 *offsets)
{
    rd_kafka_topic_partition_list_t *commit_list = build_commit_list(partitions, offsets);
    rd_kafka_queue_t *reply_queue = rd_kafka_queue_new(client->handle);

    if (commit_list->cnt > 0 &&
        !rd_kafka_commit_queue(client->handle, commit_list, reply_queue, NULL, NULL))
    {
        rd_kafka_event_t *reply_event = rd_kafka_queue_poll(reply_queue, SYNC_COMMIT_TIMEOUT_MS);

        if (reply_event != NULL)
            rd_kafka_event_destroy(reply_event);
    }
    rd_kafka_queue_destroy(reply_queue);
    rd_kafka_topic_partition_list_destroy(commit_list);
}
