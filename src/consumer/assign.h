/* Assigns partitions to a worker. */
#pragma once

#include "kafka/fetch_size.h"
#include "kafka/metadata_client.h"
#include "consumer/fetch.h"

/*
 * Opens a consumer, selects the worker's partitions, verifies their stored offsets, and starts
 * fetching from them. Raises an error if the offsets do not match the log. Deleting the fetcher's
 * memory context, a child of parent_context, closes the consumer.
 */
Fetcher *fetcher_open(WorkerState *state, MemoryContext parent_context, FetchSize fetch_size);

/*
 * Whether the cluster, topics, partitions, partition leaders and stop time still match the
 * assignment.
 */
bool fetcher_is_assignment_current(const Fetcher *fetcher, const ClusterMetadata *poll_result);
