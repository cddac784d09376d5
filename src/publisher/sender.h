/* Publishes one claim at a time, each in one Kafka transaction. */
#pragma once

#include "kafka/producer.h"
#include "publisher/queue.h"

/* The producer of one outbox queue, and size limits that adapt to its topic. */
typedef struct Sender
{
    Producer producer;
    int claim_bytes; /* doubles after each claim that is published quickly */
    int max_chunk_bytes;
} Sender;

/* Does not open the producer. Its memory context is a child of the current context. */
Sender sender_create(void);

/*
 * Claims, publishes and deletes the oldest rows of a recovered queue. Returns the claim's size in
 * bytes, or 0 if the producer was closed. If Kafka rejects messages, they are moved to
 * weblog_ingest.unpublished, and the others stay in the outbox for the next call.
 */
int64 sender_publish_next_claim(Sender *sender, QueueKey key);
