/* Requests for partition offsets and for the committed offsets of consumer groups. */
#include "postgres.h"

#include "util/encoding.h"
#include "kafka/cluster.h"
#include "kafka/internal.h"

#define COORDINATOR_TIMEOUT_MS 15000
#define AUTHORIZATION_POLL_MS 50

static rd_kafka_resp_err_t
get_first_error(const rd_kafka_topic_partition_list_t *partitions, rd_kafka_resp_err_t error_code)
{
    for (int i = 0; i < partitions->cnt && error_code == RD_KAFKA_RESP_ERR_NO_ERROR; i++)
        error_code = partitions->elems[i].err;
    return error_code;
}

static rd_kafka_resp_err_t
send_offsets_request(Client *client, int timeout_ms)
{
    Request *request = &client->request;

    /* rd_kafka_offsets_for_times overwrites the timestamps with offsets, so it gets a copy. */
    if (request->partitions != NULL)
        rd_kafka_topic_partition_list_destroy(request->partitions);
    request->partitions = rd_kafka_topic_partition_list_copy(request->requested_offsets);
    if (request->partitions->cnt == 0)
        return RD_KAFKA_RESP_ERR_NO_ERROR;
    return get_first_error(
        request->partitions,
        rd_kafka_offsets_for_times(client->handle, request->partitions, timeout_ms));
}

void
run_offsets_request(Client *client)
{
    request_run_with_retries(client, send_offsets_request, true);
}

static void
check_request_error(Client *client, PartitionList partitions)
{
    if (client->request.code == RD_KAFKA_RESP_ERR_NO_ERROR)
        return;

    const char *topic = partitions.items[0].topic;

    kafka_error_raise(
        client, client->request.code,
        strcmp(topic, partitions.items[partitions.count - 1].topic) == 0 ? topic : NULL, NULL);
}

/* librdkafka can reorder the list, so results are matched by topic and partition. */
int64 *
get_response_offsets(const Client *client, PartitionList partitions)
{
    const rd_kafka_topic_partition_list_t *response_partitions = client->request.partitions;
    int64 *offsets = palloc((partitions.count + 1) * sizeof(int64));

    for (int i = 0; i < partitions.count; i++)
        offsets[i] = NO_OFFSET;
    for (int i = 0; response_partitions != NULL && i < response_partitions->cnt; i++)
    {
        const rd_kafka_topic_partition_t *response_partition = &response_partitions->elems[i];
        int partition_index = partition_list_find(partitions, response_partition->topic,
                                                  response_partition->partition);

        if (partition_index >= 0 && response_partition->err == RD_KAFKA_RESP_ERR_NO_ERROR)
            offsets[partition_index] = Max(response_partition->offset, NO_OFFSET);
    }
    return offsets;
}

int64 *
cluster_fetch_offsets(Client *client, PartitionList partitions, int64 timestamp_ms)
{
    Request *request = request_prepare(client, run_offsets_request, REQUEST_TIMEOUT_MS);

    request->requested_offsets = rd_kafka_topic_partition_list_new(partitions.count);
    for (int i = 0; i < partitions.count; i++)
        if (partitions.items[i].leader != NO_LEADER)
            rd_kafka_topic_partition_list_add(request->requested_offsets, partitions.items[i].topic,
                                              partitions.items[i].partition)
                ->offset = timestamp_ms;
    request_run(client);
    check_request_error(client, partitions);

    int64 *offsets = get_response_offsets(client, partitions);

    for (int i = 0; i < partitions.count; i++)
        if (offsets[i] == NO_OFFSET && timestamp_ms < 0 && partitions.items[i].leader != NO_LEADER)
            kafka_error_raise(client, RD_KAFKA_RESP_ERR_OFFSET_NOT_AVAILABLE,
                              partitions.items[i].topic, NULL);
    return offsets;
}

void
cluster_start_offsets_request(Client *client, PartitionList partitions, const int64 *timestamps)
{
    Request *request = request_prepare(client, run_offsets_request, REQUEST_TIMEOUT_MS);

    request->requested_offsets = rd_kafka_topic_partition_list_new(partitions.count);
    for (int i = 0; i < partitions.count; i++)
        if (timestamps[i] >= 0 && partitions.items[i].leader != NO_LEADER)
            rd_kafka_topic_partition_list_add(request->requested_offsets, partitions.items[i].topic,
                                              partitions.items[i].partition)
                ->offset = timestamps[i];
    request_start(client);
}

bool
cluster_poll_offsets_response(Client *client, PartitionList partitions, int64 *offsets)
{
    client_poll(client);
    if (!request_is_done(client))
        return false;

    int64 *response_offsets = get_response_offsets(client, partitions);

    for (int i = 0; i < partitions.count; i++)
        offsets[i] =
            client->request.code == RD_KAFKA_RESP_ERR_NO_ERROR ? response_offsets[i] : NO_OFFSET;
    pfree(response_offsets);
    return true;
}

void
cluster_require_leader(TopicPartition partition)
{
    if (partition.leader == NO_LEADER)
        ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
                errmsg("partition %d of topic \"%s\" has no leader", partition.partition,
                       partition.topic),
                errhint("Start a broker that has a replica of the partition."));
}

static void
fetch_group_offsets(Client *client)
{
    Request *request = &client->request;

    request->code =
        get_first_error(request->partitions, rd_kafka_committed(client->handle, request->partitions,
                                                                request->timeout_ms));
}

/*
 * librdkafka reports a group authorization error in the message queue, and the request times out.
 */
static void
check_group_authorization(Client *consumer)
{
    rd_kafka_message_t *error_event = rd_kafka_consumer_poll(consumer->handle, 0);

    if (error_event == NULL)
        return;

    rd_kafka_resp_err_t error_code = error_event->err;

    rd_kafka_message_destroy(error_event);
    if (error_code == RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED)
        kafka_error_raise(consumer, error_code, NULL, NULL);
}

GroupOffset *
cluster_fetch_group_offsets(Client *consumer, PartitionList partitions)
{
    GroupOffset *offsets = palloc((partitions.count + 1) * sizeof(GroupOffset));
    Request *request = request_prepare(consumer, fetch_group_offsets, COORDINATOR_TIMEOUT_MS);

    Assert(consumer->assigned.count == 0);
    if (partitions.count == 0)
        return offsets;
    request->partitions = build_rdkafka_partition_list(partitions, NULL, NULL);
    for (request_start(consumer); !request_is_done(consumer);
         client_wait(consumer, AUTHORIZATION_POLL_MS))
        check_group_authorization(consumer);
    check_request_error(consumer, partitions);
    for (int i = 0; i < partitions.count; i++)
    {
        const rd_kafka_topic_partition_t *response_partition = &request->partitions->elems[i];
        Bytes metadata = {response_partition->metadata, (int) response_partition->metadata_size};

        offsets[partition_list_find(partitions, response_partition->topic,
                                    response_partition->partition)] = (GroupOffset){
            Max(response_partition->offset, NO_OFFSET), convert_from_utf8_lossy(metadata)};
    }
    return offsets;
}
