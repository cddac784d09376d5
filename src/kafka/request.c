/* Runs librdkafka's blocking calls on a thread, with retries and a deadline. */
#include "postgres.h"

#include <time.h>

#include "kafka/internal.h"

/* Added to the deadline, because some librdkafka calls exceed their timeout. */
#define GRACE_PERIOD_MS 5000

/* The timeout per attempt while no broker is connected. It is short so that closing is fast. */
#define CONNECT_POLL_MS 50

void
request_clear(Client *client)
{
    Request *request = &client->request;

    for (int i = 0; i < request->topic_count; i++)
        rd_kafka_topic_destroy(request->topics[i]);
    free(request->topics);
    if (request->metadata != NULL)
        rd_kafka_metadata_destroy(request->metadata);
    if (request->requested_offsets != NULL)
        rd_kafka_topic_partition_list_destroy(request->requested_offsets);
    if (request->partitions != NULL)
        rd_kafka_topic_partition_list_destroy(request->partitions);
    *request = (Request){0};
}

Request *
request_prepare(Client *client, void (*callback)(Client *), int timeout_ms)
{
    if (client->request_call.is_active)
        elog(ERROR,
             "cannot prepare a Kafka request while the client's previous request is in progress");
    request_clear(client);
    client->request.run = callback;
    client->request.timeout_ms = timeout_ms + traffic_get_remaining_throttle_ms(client);
    return &client->request;
}

void
request_add_topic(Client *client, const char *topic)
{
    Request *request = &client->request;
    rd_kafka_topic_t **topic_handles =
        realloc(request->topics, (request->topic_count + 1) * sizeof(void *));

    if (topic_handles == NULL)
        ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY),
                errmsg("out of memory while adding topic \"%s\" to a Kafka request", topic));
    request->topics = topic_handles;
    if ((topic_handles[request->topic_count] = rd_kafka_topic_new(client->handle, topic, NULL)) ==
        NULL)
        kafka_error_raise(client, rd_kafka_last_error(), topic, NULL);
    request->topic_count++;
}

static bool
is_retriable_error(rd_kafka_resp_err_t error_code)
{
    return error_code == RD_KAFKA_RESP_ERR__TRANSPORT ||
           error_code == RD_KAFKA_RESP_ERR__TIMED_OUT ||
           error_code == RD_KAFKA_RESP_ERR__TIMED_OUT_QUEUE ||
           error_code == RD_KAFKA_RESP_ERR__DESTROY ||
           error_code == RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN ||
           error_code == RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE ||
           error_code == RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION ||
           error_code == RD_KAFKA_RESP_ERR_OFFSET_NOT_AVAILABLE ||
           error_code == RD_KAFKA_RESP_ERR_FENCED_LEADER_EPOCH ||
           error_code == RD_KAFKA_RESP_ERR_UNKNOWN_LEADER_EPOCH;
}

void
request_run_with_retries(Client *client, rd_kafka_resp_err_t (*send_request)(Client *, int),
                         bool is_connected)
{
    Request *request = &client->request;
    MonotonicTime deadline = get_deadline(request->timeout_ms);
    int remaining_ms = request->timeout_ms;

    for (;;)
    {
        request->code =
            send_request(client, is_connected ? remaining_ms : Min(remaining_ms, CONNECT_POLL_MS));
        is_connected = is_connected || request->code != RD_KAFKA_RESP_ERR__TRANSPORT;
        remaining_ms = (int) get_remaining_ms(deadline);
        if (!is_retriable_error(request->code) || remaining_ms <= CONNECT_POLL_MS ||
            atomic_load(&client->is_closing))
            return;
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    }
}

static void
copy_config_value(Request *request, rd_kafka_event_t *event, const char *config_name)
{
    const rd_kafka_DescribeConfigs_result_t *describe_result =
        rd_kafka_event_DescribeConfigs_result(event);
    size_t element_count = 0;

    if (describe_result == NULL ||
        (request->code = rd_kafka_event_error(event)) != RD_KAFKA_RESP_ERR_NO_ERROR)
        return;

    const rd_kafka_ConfigResource_t **config_resources =
        rd_kafka_DescribeConfigs_result_resources(describe_result, &element_count);
    const rd_kafka_ConfigEntry_t **config_entries =
        element_count > 0 ? rd_kafka_ConfigResource_configs(config_resources[0], &element_count)
                          : NULL;

    for (size_t i = 0; i < element_count; i++)
        if (strcmp(rd_kafka_ConfigEntry_name(config_entries[i]), config_name) == 0 &&
            rd_kafka_ConfigEntry_value(config_entries[i]) != NULL)
            strlcpy(request->text, rd_kafka_ConfigEntry_value(config_entries[i]),
                    sizeof request->text);
}

void
request_describe_config(Client *client, rd_kafka_ResourceType_t resource_type,
                        const char *resource_name, const char *config_name)
{
    Request *request = &client->request;
    rd_kafka_queue_t *reply_queue = rd_kafka_queue_new(client->handle);
    rd_kafka_AdminOptions_t *options =
        rd_kafka_AdminOptions_new(client->handle, RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS);
    rd_kafka_ConfigResource_t *resource = rd_kafka_ConfigResource_new(resource_type, resource_name);

    rd_kafka_AdminOptions_set_request_timeout(options, request->timeout_ms, NULL, 0);
    rd_kafka_DescribeConfigs(client->handle, &resource, 1, options, reply_queue);

    rd_kafka_event_t *event = rd_kafka_queue_poll(reply_queue, request->timeout_ms * 2);

    request->code = RD_KAFKA_RESP_ERR__TIMED_OUT;
    if (event != NULL)
    {
        copy_config_value(request, event, config_name);
        rd_kafka_event_destroy(event);
    }
    rd_kafka_ConfigResource_destroy(resource);
    rd_kafka_AdminOptions_destroy(options);
    rd_kafka_queue_destroy(reply_queue);
}

static void
execute_request(void *client_pointer)
{
    Client *client = client_pointer;

    client->request.run(client);
}

void
request_start(Client *client)
{
    client->request.deadline = get_deadline(client->request.timeout_ms * 2 + GRACE_PERIOD_MS);
    errno =
        blocking_call_start(&client->request_call, execute_request, client, client->wakeup_pipe[1]);
    if (errno != 0)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_RESOURCES),
                errmsg("could not start a thread for a Kafka request: %m"));
}

bool
request_is_done(Client *client)
{
    if (blocking_call_try_join(&client->request_call))
        return true;
    if (is_deadline_reached(client->request.deadline))
        kafka_error_raise(client, RD_KAFKA_RESP_ERR__TIMED_OUT, NULL, NULL);
    return false;
}

void
request_run(Client *client)
{
    request_start(client);
    while (!request_is_done(client))
        client_wait(client, 1000);
}
