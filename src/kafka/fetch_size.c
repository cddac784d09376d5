#include "postgres.h"

#include "kafka/internal.h"

#define TARGET_RESPONSE_MEMORY_BYTES (24 << 20)
#define TARGET_QUEUE_MEMORY_BYTES (16 << 20)
#define MAX_FETCH_BYTES (4 << 20)
#define MAX_QUEUED_MESSAGES 30000

/* The fetch size is evaluated after each sample of this many bytes in memory. */
#define SAMPLE_BYTES (512 << 10)

/* Per broker. Unparsed responses are then at most a quarter of the sample. */
#define RESPONSES_BEFORE_GROWTH 4

/* The throttle time of a response is about its size divided by the quota's rate. */
#define MAX_THROTTLE_MS 1000
#define TARGET_THROTTLE_MS 250

/* With fewer record batches in a response, the truncated last one wastes too much of a quota. */
#define MIN_BATCHES_PER_RESPONSE 12

/* Messages in librdkafka's queue have also been received. Each is estimated at message_bytes. */
static FetchTotals
get_totals_including_queue(Client *consumer, int64 message_bytes)
{
    FetchTotals totals = consumer->totals;

    totals.wire_bytes = atomic_load(&consumer->wire_bytes);
    totals.memory_bytes += (int64) rd_kafka_queue_length(consumer->queues[1]) * message_bytes;
    return totals;
}

static void
start_sample(Client *consumer, FetchTotals totals)
{
    consumer->sample_start = consumer->totals;
    consumer->sample_start.wire_bytes = totals.wire_bytes;
    consumer->sample_start_memory_bytes = totals.memory_bytes;
    atomic_store(&consumer->max_response_bytes, 0);
}

bool
fetch_size_fit_memory(Client *consumer, bool can_grow, FetchSize *new_size)
{
    FetchSize current_size = consumer->fetch_size;
    int64 sampled_bytes = consumer->totals.memory_bytes - consumer->sample_start.memory_bytes;

    if (sampled_bytes < SAMPLE_BYTES)
        return false;

    int64 message_bytes =
        sampled_bytes / (consumer->totals.message_count - consumer->sample_start.message_count);
    FetchTotals totals = get_totals_including_queue(consumer, message_bytes);
    int64 received_bytes = totals.wire_bytes - consumer->sample_start.wire_bytes;
    int64 decompressed_bytes = totals.memory_bytes - consumer->sample_start_memory_bytes;

    if (received_bytes == 0 || decompressed_bytes < SAMPLE_BYTES)
        return false;

    /* Each broker has one fetch request in flight. */
    int broker_count =
        Max(Max(atomic_load(&consumer->fetched_broker_count), consumer->leader_count), 1);
    int64 target_bytes =
        TARGET_RESPONSE_MEMORY_BYTES * received_bytes / decompressed_bytes / broker_count;

    *new_size =
        (FetchSize){Min(Max(target_bytes, MIN_FETCH_BYTES), MAX_FETCH_BYTES),
                    Min(Max(TARGET_QUEUE_MEMORY_BYTES / message_bytes, 1), MAX_QUEUED_MESSAGES)};

    bool is_too_large = new_size->bytes < current_size.bytes / 3 ||
                        new_size->queued_messages < current_size.queued_messages / 3;
    bool should_grow = !is_too_large && can_grow &&
                       (new_size->bytes > current_size.bytes * 4 ||
                        new_size->queued_messages > current_size.queued_messages * 4);

    /* A response that is still being parsed counts as received, which understates the ratio. */
    if (should_grow && received_bytes < atomic_load(&consumer->max_response_bytes) * broker_count *
                                            RESPONSES_BEFORE_GROWTH)
        return false;
    start_sample(consumer, totals);
    if (is_too_large)
        *new_size = (FetchSize){Min(new_size->bytes, current_size.bytes),
                                Min(new_size->queued_messages, current_size.queued_messages)};
    return is_too_large || should_grow;
}

/*
 * A broker discards a response that does not fit into the rest of the quota's window, and throttles
 * the client as if it had been sent. So large responses leave most of the window unused.
 *
 * A broker also truncates a response at the fetch size, except for its first record batch, and the
 * truncated batch is fetched again. With MIN_FETCH_BYTES, each response is one complete batch.
 */
bool
fetch_size_fit_quota(Client *consumer, int64 record_batch_bytes, FetchSize *new_size)
{
    int current_bytes = consumer->fetch_size.bytes;
    int throttle_ms = atomic_load(&consumer->max_throttle_ms);
    int64 new_bytes = current_bytes;

    if (current_bytes <= Max(record_batch_bytes, MIN_FETCH_BYTES))
        return false;
    if (throttle_ms > MAX_THROTTLE_MS && current_bytes > INITIAL_FETCH_SIZE.bytes)
        new_bytes = Max(new_bytes * TARGET_THROTTLE_MS / throttle_ms, INITIAL_FETCH_SIZE.bytes);
    if (record_batch_bytes > MIN_FETCH_BYTES * 2 &&
        new_bytes < record_batch_bytes * MIN_BATCHES_PER_RESPONSE)
        new_bytes = MIN_FETCH_BYTES;

    /* A short queue stops fetching during a verification, which needs the quota too. */
    *new_size = (FetchSize){(int) new_bytes, Min(consumer->fetch_size.queued_messages,
                                                 INITIAL_FETCH_SIZE.queued_messages)};
    return new_bytes < current_bytes;
}
