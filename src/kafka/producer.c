#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "util/clock.h"
#include "kafka/internal.h"
#include "kafka/producer.h"
#include "kafka/properties.h"

#define TRANSACTION_CALL_TIMEOUT_MS 15000
#define FLUSH_TIMEOUT_MS 10

/* A wait calls producer_wait_hook after this delay, and then at this interval. */
#define WAIT_HOOK_DELAY_MS 50
#define WAIT_HOOK_INTERVAL_MS 10

/* The default of the brokers' transaction.max.timeout.ms. */
#define LONG_TRANSACTION_TIMEOUT_MS "900000"

void (*producer_wait_hook)(long waited_ms);

static RejectionCause
classify_rejection(rd_kafka_resp_err_t error_code)
{
    switch (error_code)
    {
        case RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE:
        case RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE:
            return REJECTION_SIZE;
        case RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP:
            return REJECTION_TIMESTAMP;
        case RD_KAFKA_RESP_ERR_INVALID_RECORD:
        case RD_KAFKA_RESP_ERR_INVALID_MSG:
            return REJECTION_OTHER;
        default:
            return REJECTION_NONE;
    }
}

/* Keeps the first rejection, or else the first error. */
static void
record_delivery_error(Client *producer, rd_kafka_resp_err_t error_code)
{
    rd_kafka_resp_err_t recorded_code = atomic_load(&producer->delivery_error);

    if (recorded_code == RD_KAFKA_RESP_ERR_NO_ERROR ||
        (!classify_rejection(recorded_code) && classify_rejection(error_code)))
        atomic_store(&producer->delivery_error, error_code);
}

static void
handle_delivery_report(rd_kafka_t *handle, const rd_kafka_message_t *message, void *producer)
{
    if (message->err != RD_KAFKA_RESP_ERR_NO_ERROR)
        record_delivery_error(producer, message->err);
}

static void
record_request_error(Request *request, rd_kafka_error_t *error)
{
    if (error == NULL)
        return;
    request->code = rd_kafka_error_code(error);
    strlcpy(request->text, rd_kafka_error_string(error), sizeof request->text);
    rd_kafka_error_destroy(error);
}

static void
check_request_error(Client *producer)
{
    const rd_kafka_topic_t *topic = producer->destination;

    if (producer->request.code != RD_KAFKA_RESP_ERR_NO_ERROR)
        kafka_error_raise(producer, producer->request.code,
                          topic ? rd_kafka_topic_name(topic) : NULL, producer->request.text);
}

static void
init_transactions(Client *producer)
{
    record_request_error(&producer->request, rd_kafka_init_transactions(
                                                 producer->handle, producer->request.timeout_ms));
}

/* A quota applies to the whole Kafka user, so other producers would prolong a throttled wait. */
static void
run_wait_hook(Client *producer, MonotonicTime started_at)
{
    if (producer_wait_hook != NULL && is_older_than(started_at, WAIT_HOOK_DELAY_MS) &&
        traffic_get_remaining_throttle_ms(producer) <= 0)
        producer_wait_hook(get_elapsed_ms(started_at));
}

static void
run_request(Client *producer)
{
    MonotonicTime started_at = get_monotonic_time();

    for (request_start(producer); !request_is_done(producer);)
    {
        run_wait_hook(producer, started_at);
        client_wait(producer, WAIT_HOOK_INTERVAL_MS);
    }
}

static void
run_transaction_request(Client *producer, void (*callback)(Client *))
{
    request_prepare(producer, callback, TRANSACTION_CALL_TIMEOUT_MS);
    run_request(producer);
    client_poll(producer);
    check_request_error(producer);
}

static Client *
open_client(const Connection *connection, const char *transactional_id, bool has_long_timeout)
{
    List *default_properties = property_add(NIL, "transactional.id", transactional_id);

    /* The same key partitioning as the Java client and Flink. */
    default_properties = property_add(default_properties, "partitioner", "murmur2_random");
    default_properties = property_add(default_properties, "compression.codec", "lz4");
    default_properties =
        property_add(default_properties, "linger.ms", "100"); /* producer_flush sends earlier */
    default_properties =
        property_add(default_properties, "queue.buffering.max.messages", "10000000");
    default_properties = property_add(default_properties, "batch.num.messages", "100000");
    default_properties = property_add(default_properties, "retry.backoff.ms", "10");
    default_properties = property_add(default_properties, "transaction.timeout.ms",
                                      has_long_timeout ? LONG_TRANSACTION_TIMEOUT_MS : NULL);
    default_properties =
        property_add(default_properties, "socket.timeout.ms", has_long_timeout ? "300000" : NULL);

    return client_open(connection, (ClientSetup){RD_KAFKA_PRODUCER, default_properties,
                                                 .delivery_callback = handle_delivery_report});
}

void
producer_close(Producer *producer)
{
    producer->client = NULL;
    producer->is_recovered = false;
    MemoryContextReset(producer->context);
}

void
producer_connect(Producer *producer, const char *topic)
{
    producer_close(producer);

    MemoryContext previous_context = MemoryContextSwitchTo(producer->context);
    Client *client = open_client(&producer->connection, producer->id, producer->has_long_timeout);

    MemoryContextSwitchTo(previous_context);
    producer->client = client;

    /* With no broker connected yet, the library would delay its coordinator lookup by 500 ms. */
    request_prepare(client, run_metadata_request, REQUEST_TIMEOUT_MS);
    request_add_topic(client, topic);
    run_request(client);
    check_request_error(client);
    get_response_partitions(client, list_make1((char *) topic));
}

void
producer_init_transactions(Producer *producer)
{
    run_transaction_request(producer->client, init_transactions);
}

void
producer_open(Producer *producer, const char *topic)
{
    producer_connect(producer, topic);
    producer_init_transactions(producer);
}

static void
describe_broker(Client *producer)
{
    int32 broker_id = rd_kafka_controllerid(producer->handle, 0);
    char broker_name[16];

    if (broker_id < 0)
        return;
    snprintf(broker_name, sizeof broker_name, "%d", broker_id);
    request_describe_config(producer, RD_KAFKA_RESOURCE_BROKER, broker_name,
                            "offsets.retention.minutes");
}

int
producer_get_offsets_retention_minutes(Client *producer)
{
    const Request *request = request_prepare(producer, describe_broker, REQUEST_TIMEOUT_MS);

    run_request(producer);
    return (int) strtol(request->text, NULL, 10);
}

void
producer_begin_transaction(Client *producer, const char *topic)
{
    Request *request = request_prepare(producer, NULL, 0);
    rd_kafka_topic_t *previous_topic = producer->destination;

    atomic_store(&producer->delivery_error, RD_KAFKA_RESP_ERR_NO_ERROR);
    producer->destination = rd_kafka_topic_new(producer->handle, topic, NULL);
    if (previous_topic != NULL)
        rd_kafka_topic_destroy(previous_topic);
    if (producer->destination == NULL)
        kafka_error_raise(producer, rd_kafka_last_error(), topic, NULL);
    record_request_error(request, rd_kafka_begin_transaction(producer->handle));
    check_request_error(producer);
}

static rd_kafka_headers_t *
build_rdkafka_headers(const Message *message)
{
    Header *headers = NULL;
    int header_count = message_get_headers(message, &headers);
    rd_kafka_headers_t *rdkafka_headers =
        header_count > 0 ? rd_kafka_headers_new(header_count) : NULL;

    for (int i = 0; i < header_count; i++)
        rd_kafka_header_add(rdkafka_headers, headers[i].name, -1, headers[i].value.data,
                            headers[i].value.length);
    return rdkafka_headers;
}

void
producer_send(Client *producer, const Message *message)
{
    rd_kafka_headers_t *headers = build_rdkafka_headers(message);

    /* librdkafka replaces timestamp 0 with the current time, so a real 0 is sent as 1. */
    int64_t timestamp = message->timestamp == NO_TIMESTAMP ? 0 : Max(message->timestamp, 1);
    rd_kafka_resp_err_t error_code = rd_kafka_producev(
        producer->handle, RD_KAFKA_V_RKT(producer->destination),
        RD_KAFKA_V_MSGFLAGS(RD_KAFKA_MSG_F_COPY), RD_KAFKA_V_PARTITION(message->partition),
        RD_KAFKA_V_TIMESTAMP(timestamp), RD_KAFKA_V_KEY(message->key.data, message->key.length),
        RD_KAFKA_V_VALUE((void *) message->value.data, message->value.length),
        RD_KAFKA_V_HEADERS(headers), RD_KAFKA_V_END);

    if (error_code == RD_KAFKA_RESP_ERR_NO_ERROR)
        return;
    if (headers != NULL)
        rd_kafka_headers_destroy(headers);
    record_delivery_error(producer, error_code);
}

static void
commit_transaction(Client *producer)
{
    record_request_error(&producer->request, rd_kafka_commit_transaction(
                                                 producer->handle, producer->request.timeout_ms));
}

/* The timeout restarts whenever a broker reports a throttle time. */
static void
wait_for_delivery(Client *producer)
{
    MonotonicTime started_at = get_monotonic_time();
    MonotonicTime deadline = get_deadline(TRANSACTION_CALL_TIMEOUT_MS);

    for (;;)
    {
        CHECK_FOR_INTERRUPTS();
        client_poll(producer);
        if (classify_rejection(atomic_load(&producer->delivery_error)) ||
            rd_kafka_flush(producer->handle, FLUSH_TIMEOUT_MS) == RD_KAFKA_RESP_ERR_NO_ERROR)
            return;

        int throttle_ms = traffic_get_remaining_throttle_ms(producer);

        if (throttle_ms > 0)
            deadline = get_deadline(throttle_ms + TRANSACTION_CALL_TIMEOUT_MS);
        if (is_deadline_reached(deadline))
            kafka_error_raise(producer, RD_KAFKA_RESP_ERR__TIMED_OUT, NULL, NULL);
        run_wait_hook(producer, started_at);
    }
}

RejectionCause
producer_flush(Client *producer)
{
    wait_for_delivery(producer);

    rd_kafka_resp_err_t error_code = atomic_load(&producer->delivery_error);

    if (error_code == RD_KAFKA_RESP_ERR_NO_ERROR || classify_rejection(error_code))
        return classify_rejection(error_code);

    /* These codes only say that messages were purged. The failing commit reports the cause. */
    if (error_code == RD_KAFKA_RESP_ERR__STATE || error_code == RD_KAFKA_RESP_ERR__PURGE_QUEUE)
        run_transaction_request(producer, commit_transaction);
    kafka_error_raise(producer, error_code, rd_kafka_topic_name(producer->destination), NULL);
}

const char *
producer_get_rejection_message(Client *producer)
{
    return rd_kafka_err2str(atomic_load(&producer->delivery_error));
}

/* request->text contains the group id until an error message replaces it. */
static void
send_offsets(Client *producer)
{
    Request *request = &producer->request;
    rd_kafka_consumer_group_metadata_t *group = rd_kafka_consumer_group_metadata_new(request->text);

    record_request_error(request,
                         rd_kafka_send_offsets_to_transaction(producer->handle, request->partitions,
                                                              group, request->timeout_ms));
    rd_kafka_consumer_group_metadata_destroy(group);
}

void
producer_send_offset(Client *producer, const char *group_id, int64 offset,
                     const char *commit_metadata)
{
    TopicPartition first_partition = {rd_kafka_topic_name(producer->destination), 0};
    Request *request = request_prepare(producer, send_offsets, TRANSACTION_CALL_TIMEOUT_MS);

    request->partitions = build_rdkafka_partition_list((PartitionList){&first_partition, 1},
                                                       &offset, commit_metadata);
    strlcpy(request->text, group_id, sizeof request->text);
    run_request(producer);
    check_request_error(producer);
}

void
producer_commit_transaction(Client *producer)
{
    run_transaction_request(producer, commit_transaction);
}

static void
abort_transaction(Client *producer)
{
    record_request_error(&producer->request, rd_kafka_abort_transaction(
                                                 producer->handle, producer->request.timeout_ms));
}

void
producer_abort_transaction(Client *producer)
{
    run_transaction_request(producer, abort_transaction);
}
