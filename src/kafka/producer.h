/* A transactional producer. A transaction can also commit offsets to the extension's own groups. */
#pragma once

#include "util/message.h"
#include "kafka/client.h"

/* Why Kafka permanently rejects a message, as opposed to a transient failure. */
typedef enum RejectionCause
{
    REJECTION_NONE,
    REJECTION_SIZE,
    REJECTION_TIMESTAMP,
    REJECTION_OTHER
} RejectionCause;

/* A transactional id and the client that currently uses it. */
typedef struct Producer
{
    Connection connection;
    const char *id;
    MemoryContext context; /* of the client */
    Client *client;

    /*
     * Raises the transaction timeout from 1 to 15 minutes. This is not the default, because
     * read_committed consumers are blocked that long by the transaction of a crashed producer.
     */
    bool has_long_timeout;

    /*
     * Set by the caller once it has read what other producers with this id have committed. That
     * stays valid until this client is fenced, so opening a new client clears it.
     */
    bool is_recovered;
} Producer;

/*
 * If set, it is called repeatedly while a call waits for a slow or unavailable broker, with the
 * time waited so far. It may use other producers.
 */
extern void (*producer_wait_hook)(long waited_ms);

/* Opens a new client, and fences nothing. Raises an error if the topic does not exist. */
void producer_connect(Producer *producer, const char *topic);

/* Fences any earlier client with this id, and completes or aborts its open transaction. */
void producer_init_transactions(Producer *producer);

/* producer_connect, followed by producer_init_transactions. */
void producer_open(Producer *producer, const char *topic);

void producer_close(Producer *producer);

/* Returns a broker's offsets.retention.minutes, or 0 after a timeout or an authorization error. */
int producer_get_offsets_retention_minutes(Client *producer);

void producer_begin_transaction(Client *producer, const char *topic);

/* Queues message. Call producer_flush after about one megabyte has been queued. */
void producer_send(Client *producer, const Message *message);

/*
 * Waits until Kafka has acknowledged all queued messages. One invalid message makes Kafka reject
 * its whole record batch, and the transaction can then only be aborted. The client must be closed
 * afterwards, because its sequence numbers have a gap.
 */
RejectionCause producer_flush(Client *producer);

/* Returns Kafka's error message for the last rejection. */
const char *producer_get_rejection_message(Client *producer);

/* Adds offset and commit_metadata to the transaction, for group_id and partition 0 of the topic. */
void producer_send_offset(Client *producer, const char *group_id, int64 offset,
                          const char *commit_metadata);

/* The commit can succeed even if this raises an error. The group's offsets show whether it did. */
void producer_commit_transaction(Client *producer);

/* Aborts the open transaction. */
void producer_abort_transaction(Client *producer);
