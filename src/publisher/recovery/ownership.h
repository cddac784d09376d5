/*
 * Decides which of several servers publishes an outbox queue.
 *
 * A promoted standby or a base backup has the identity and the transactional ids of its original,
 * which may still be running. An instance is one database between two starts of its server, and
 * Kafka records which instance owns each queue. The owner record is a stored format: the offset of
 * the group "<checkpoint name>-owner" is the instance's WAL timeline, and its metadata is the
 * instance id. It is read after fencing and committed by the same producer, so changing it is an
 * atomic compare-and-swap.
 *
 * An instance acquires a queue once. It is superseded, and stops until resume_publishing is called,
 * if the record names an instance that is unknown to its database and either
 *
 * - it has owned the queue, so the other instance has acquired the queue from it, or
 * - the other instance has a higher timeline, as when an old primary is restarted after a failover.
 *
 * Two instances divide the source into different batches, and a batch cannot be partially
 * published. So a worker reads the published offsets only after its instance has acquired the
 * queue, when no other instance can advance them, and commits no outbox rows after the owning
 * instance has changed.
 */
#pragma once

#include "kafka/producer.h"
#include "fdw/insert.h"
#include "publisher/queue.h"

/* The ownership state of a queue at the time when a worker read it. */
typedef struct OwnershipTerm
{
    int64 number;
    bool is_owned;
} OwnershipTerm;

/* If this instance is superseded, stops the queue in its own transaction and raises an error. */
void ownership_check_record(const Connection *connection, const OutboxQueue *queue);

/*
 * Opens a new client for producer, which fences the previous client with its id. Checks ownership
 * first, so that a superseded instance does not fence the owning instance. Call it outside a
 * transaction.
 */
void ownership_open_producer(Producer *producer, const OutboxQueue *queue);

/* Adds this instance's owner record to the producer's open transaction. */
void ownership_send_record(Client *producer, const OutboxQueue *queue);

/* Starts a new term in the caller's transaction, after Kafka has committed the owner record. */
void ownership_start_term(const OutboxQueue *queue);

/*
 * For a worker, outside a transaction. Requests that the publisher acquire the queue. Returns the
 * queue's state once it is owned, the attempt has failed, or REQUEST_TIMEOUT_MS has elapsed.
 */
OutboxQueue *ownership_request_queue(QueueKey key);

/* For a worker, in the transaction that writes outbox rows: whether term is the current term. */
bool ownership_is_current(const Destination *destination, OwnershipTerm term);
