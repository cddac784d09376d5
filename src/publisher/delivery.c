/*
 * Kafka rejects a whole record batch if one message is invalid, and the transaction must then be
 * aborted. So messages are sent in chunks, and a rejected chunk is retried in smaller chunks.
 * Nothing is committed during that search. A message gets a rejection reason only if Kafka rejected
 * it in a chunk of its own, or rejected another message for a cause that also applies to it.
 */
#include "postgres.h"

#include "util/clock.h"
#include "kafka/cluster.h"
#include "launcher/failure.h"
#include "publisher/delivery.h"
#include "publisher/recovery/ownership.h"

#define RECORD_FRAMING_BYTES 24

/* After a rejection, the message count of the next chunk is divided by this. */
#define CHUNK_REDUCTION_FACTOR 8

typedef struct Chunk
{
    int start;
    int end;
    int message_count;
    int64 byte_count;
    RejectionCause rejection;
} Chunk;

static int64
estimate_wire_size(const Message *message)
{
    Header *headers = NULL;
    int64 wire_bytes = (int64) message->key.length + message->value.length + RECORD_FRAMING_BYTES;

    for (int i = message_get_headers(message, &headers) - 1; i >= 0; i--)
        wire_bytes += (int) strlen(headers[i].name) + headers[i].value.length;
    return wire_bytes;
}

/*
 * Sends the next chunk from start_index, and waits for the result. A chunk is smaller than one
 * record batch, because librdkafka has one batch in flight for each partition, and its thread busy-
 * waits while another batch is ready.
 */
static Chunk
send_chunk(const Delivery *delivery, int start_index, int max_message_count)
{
    Chunk chunk = {start_index, start_index};

    for (; chunk.end < delivery->message_count && chunk.message_count < max_message_count;
         chunk.end++)
    {
        const Message *message = &delivery->messages[chunk.end];
        int64 wire_bytes = estimate_wire_size(message);

        if (delivery->rejection_reasons[chunk.end] != NULL)
            continue;
        if (chunk.message_count > 0 && chunk.byte_count + wire_bytes > *delivery->max_chunk_bytes)
            break;
        if (chunk.message_count++ == 0)
            chunk.start = chunk.end;
        chunk.byte_count += wire_bytes;
        producer_send(delivery->producer->client, message);
    }
    chunk.rejection = producer_flush(delivery->producer->client);
    record_heartbeat();
    if (client_is_throttled(delivery->producer->client))
        report_publisher_throttled();
    return chunk;
}

static void
restart_transaction(const Delivery *delivery)
{
    producer_abort_transaction(delivery->producer->client);
    ownership_open_producer(delivery->producer, delivery->queue);
    producer_begin_transaction(delivery->producer->client, delivery->queue->key.topic);
}

/* A compacted topic rejects null keys. Tests for that by sending message with an empty key. */
static bool
is_rejected_for_null_key(const Delivery *delivery, Message message)
{
    if (message.key.data != NULL)
        return false;
    message.key = (Bytes){"", 0};
    producer_send(delivery->producer->client, &message);
    if (producer_flush(delivery->producer->client) == REJECTION_NONE)
        return true;
    restart_transaction(delivery);
    return false;
}

/*
 * A topic accepts timestamps within a range around the broker's clock. Returns whether timestamp is
 * at least as far outside that range as rejected_timestamp.
 */
static bool
is_timestamp_also_rejected(int64 timestamp, int64 rejected_timestamp, int64 current_time_ms)
{
    const int64 max_clock_skew_ms = 60000;

    if (timestamp == NO_TIMESTAMP || rejected_timestamp == NO_TIMESTAMP)
        return false;
    return timestamp == rejected_timestamp ||
           (rejected_timestamp > current_time_ms + max_clock_skew_ms &&
            timestamp > rejected_timestamp) ||
           (rejected_timestamp < current_time_ms - max_clock_skew_ms &&
            timestamp < rejected_timestamp);
}

/* Records rejection_reason for the rejected message, and for later messages with the same cause. */
static void
record_rejection(const Delivery *delivery, Chunk single_message_chunk, const char *rejection_reason)
{
    const Message *rejected_message = &delivery->messages[single_message_chunk.start];
    bool needs_key = single_message_chunk.rejection == REJECTION_OTHER &&
                     is_rejected_for_null_key(delivery, *rejected_message);
    int64 current_time_ms = convert_to_kafka_timestamp(GetCurrentTimestamp());

    if (needs_key)
        rejection_reason = psprintf("%s: the topic requires a message key", rejection_reason);
    delivery->rejection_reasons[single_message_chunk.start] = rejection_reason;
    for (int i = single_message_chunk.end; i < delivery->message_count; i++)
    {
        const Message *later_message = &delivery->messages[i];

        if ((needs_key && later_message->key.data == NULL) ||
            (single_message_chunk.rejection == REJECTION_TIMESTAMP &&
             is_timestamp_also_rejected(later_message->timestamp, rejected_message->timestamp,
                                        current_time_ms)))
            delivery->rejection_reasons[i] = rejection_reason;
    }
}

/* Restarts the transaction after a rejected chunk, and returns the next max_message_count. */
static int
handle_rejected_chunk(const Delivery *delivery, Chunk chunk, int max_message_count)
{
    const char *rejection_reason = producer_get_rejection_message(delivery->producer->client);

    restart_transaction(delivery);
    if (chunk.message_count == 1)
        record_rejection(delivery, chunk, rejection_reason);
    else if (chunk.rejection == REJECTION_SIZE)
        *delivery->max_chunk_bytes = (int) (chunk.byte_count / 2);
    else
        return Max(chunk.message_count / CHUNK_REDUCTION_FACTOR, 1);
    return max_message_count;
}

static bool
reject_invalid_partitions(const Delivery *delivery)
{
    int partition_count = 0;
    bool has_invalid_partition = false;

    for (int i = 0; i < delivery->message_count; i++)
    {
        int partition_number = delivery->messages[i].partition;

        if (partition_number == NO_PARTITION)
            continue;
        if (partition_count == 0)
            partition_count =
                cluster_fetch_partitions(delivery->producer->client,
                                         list_make1((char *) delivery->queue->key.topic))
                    .count;
        if (partition_number >= partition_count)
            delivery->rejection_reasons[i] = psprintf("topic \"%s\" has no partition %d",
                                                      delivery->queue->key.topic, partition_number);
        has_invalid_partition = has_invalid_partition || partition_number >= partition_count;
    }
    return has_invalid_partition;
}

bool
deliver_messages(Delivery *delivery)
{
    delivery->rejection_reasons = palloc0((delivery->message_count + 1) * sizeof(char *));

    bool is_complete = !reject_invalid_partitions(delivery);
    int max_message_count = delivery->message_count;

    for (int start_index = 0; start_index < delivery->message_count;)
    {
        Chunk chunk = send_chunk(delivery, start_index, max_message_count);

        if (chunk.rejection == REJECTION_NONE)
        {
            start_index = chunk.end;
            max_message_count = Min(max_message_count * 2, delivery->message_count);
        }
        else
        {
            is_complete = false;
            max_message_count = handle_rejected_chunk(delivery, chunk, max_message_count);
        }
    }
    if (!is_complete)
        producer_abort_transaction(delivery->producer->client);
    return is_complete;
}
