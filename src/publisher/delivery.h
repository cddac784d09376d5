/*
 * Sends messages within a Kafka transaction, and identifies those that Kafka rejects permanently.
 */
#pragma once

#include "kafka/producer.h"
#include "publisher/queue.h"

/* The initial chunk size. It is reduced if the topic has a lower limit. */
#define DEFAULT_MAX_CHUNK_BYTES 900000

typedef struct Delivery
{
    Producer *producer;
    const OutboxQueue *queue;
    int *max_chunk_bytes; /* reduced by deliver_messages; the caller keeps it for the topic */
    const Message *messages;
    int message_count;
    const char **rejection_reasons; /* output: for each message, why Kafka rejects it, or NULL */
} Delivery;

/*
 * Returns true if all messages were added to the open transaction. Otherwise aborts the
 * transaction, and sets rejection_reasons for each rejected message. If none is set, the chunks
 * were too large.
 */
bool deliver_messages(Delivery *delivery);
