/*
 * Looks up a queue's checkpoint and published offsets in Kafka, under all the names that they can
 * have after a rename or a restore. Call these functions outside a transaction.
 */
#pragma once

#include "kafka/cluster.h"
#include "catalog/pipelines.h"
#include "publisher/recovery/ownership.h"

/* Returns the first checkpoint in queue->checkpoint_names with a number above 0, or else the last.
 */
GroupOffset lookup_checkpoint(const Connection *connection, const OutboxQueue *queue);

/* Returns a pipeline's entry in queue->published. A missing entry is added from Kafka. */
PublishedOffsets *lookup_published_offsets(const Connection *connection, OutboxQueue *queue,
                                           const char *pipeline_id);

/*
 * Merges the offsets in Kafka into queue->published. Removes the entries of dropped pipelines that
 * have no batch left in the outbox.
 */
void reload_published_offsets(const Connection *connection, OutboxQueue *queue);

/*
 * For a worker: waits until the publisher has acquired the queue of destination, and returns the
 * pipeline's published offsets. Sets term; the result is valid while ownership_is_current(term) is
 * true. Raises an error if the queue cannot be acquired.
 */
PublishedOffsets *acquire_published_offsets(const Pipeline *pipeline, Destination destination,
                                            OwnershipTerm *term);
