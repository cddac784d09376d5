/* Records throttle times, reconnections and the sizes of fetch responses. */
#include "postgres.h"

#include "kafka/internal.h"

/* The API keys of Kafka's protocol. */
#define API_FETCH 1
#define API_VERSIONS 18

/* Brokers measure quotas over about ten seconds, and throttle intermittently within that window. */
#define THROTTLE_WINDOW_MS 12000

static void
handle_throttle(rd_kafka_t *handle, const char *broker_name, int32_t broker_id, int throttle_ms,
                void *opaque)
{
    Client *client = opaque;

    if (throttle_ms > atomic_load(&client->max_throttle_ms))
        atomic_store(&client->max_throttle_ms, throttle_ms);
    if (throttle_ms > traffic_get_remaining_throttle_ms(client))
        atomic_store(&client->throttle_deadline, get_deadline(throttle_ms));
}

int
traffic_get_remaining_throttle_ms(Client *client)
{
    return (int) get_remaining_ms(atomic_load(&client->throttle_deadline));
}

bool
client_is_throttled(Client *client)
{
    return !is_older_than(atomic_load(&client->throttle_deadline), THROTTLE_WINDOW_MS);
}

static void
record_response_size(Client *client, int64 response_bytes)
{
    int64 max_bytes = atomic_load(&client->max_response_bytes);

    while (response_bytes > max_bytes &&
           !atomic_compare_exchange_weak(&client->max_response_bytes, &max_bytes, response_bytes))
        ;
}

/*
 * Runs on the broker thread, before the response is parsed. Each connection starts with an
 * ApiVersions request, so a reconnection is recorded before any message arrives through it.
 */
static rd_kafka_resp_err_t
intercept_response(rd_kafka_t *handle, int socket_fd, const char *broker_name, int32_t broker_id,
                   int16_t api_key, int16_t api_version, int32_t correlation_id,
                   size_t response_bytes, int64_t round_trip_us, rd_kafka_resp_err_t error_code,
                   void *opaque)
{
    static _Thread_local bool has_fetched;
    Client *client = opaque;

    if (error_code != RD_KAFKA_RESP_ERR_NO_ERROR)
        return RD_KAFKA_RESP_ERR_NO_ERROR;
    if (api_key == API_VERSIONS && has_fetched)
        atomic_store(&client->has_discontinuity, true);
    if (api_key == API_FETCH)
    {
        atomic_fetch_add(&client->fetched_broker_count, !has_fetched);
        atomic_fetch_add(&client->wire_bytes, response_bytes);
        record_response_size(client, (int64) response_bytes);
        has_fetched = true;
        if (atomic_load(&client->has_watchdog))
            watchdog_record_response(client, response_bytes);
    }
    return RD_KAFKA_RESP_ERR_NO_ERROR;
}

static rd_kafka_resp_err_t
intercept_thread_exit(rd_kafka_t *handle, rd_kafka_thread_type_t type, const char *thread_name,
                      void *opaque)
{
    watchdog_unregister_thread();
    return RD_KAFKA_RESP_ERR_NO_ERROR;
}

static rd_kafka_resp_err_t
install_interceptors(rd_kafka_t *handle, const rd_kafka_conf_t *configuration, void *client,
                     char *error_message, size_t error_message_size)
{
    rd_kafka_interceptor_add_on_thread_exit(handle, "weblog_ingest", intercept_thread_exit, client);
    return rd_kafka_interceptor_add_on_response_received(handle, "weblog_ingest",
                                                         intercept_response, client);
}

void
traffic_install_callbacks(rd_kafka_conf_t *configuration, Client *client)
{
    rd_kafka_conf_set_throttle_cb(configuration, handle_throttle);
    rd_kafka_conf_interceptor_add_on_new(configuration, "weblog_ingest", install_interceptors,
                                         client);
}
