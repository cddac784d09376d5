/*
 * Reconciles an outbox queue's state in the database with its checkpoint in Kafka, after a crash, a
 * restore or a failover. publisher.c has the overview.
 */
#pragma once

#include "kafka/producer.h"
#include "publisher/queue.h"

/*
 * Opens producer if it is closed, acquires the queue, resolves an open claim, deletes the rows that
 * are already in the topic, and writes a new checkpoint. Then sets producer->is_recovered, unless
 * the queue is stopped. Raises ERRCODE_INTERVENTION_REQUIRED if rows are in doubt or this instance
 * is superseded.
 *
 * Runs its own transactions. Writes no WAL if this instance owns the queue and no claim is open.
 */
void recovery_resume_queue(Producer *producer, QueueKey key);
