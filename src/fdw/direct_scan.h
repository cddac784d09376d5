/*
 * A direct scan reads a topic table from Kafka for a query outside a pipeline. It stops at the end
 * offsets that the partitions had when the scan was opened.
 */
#pragma once

#include "convert/batch.h"
#include "fdw/bounds.h"

typedef struct DirectScan DirectScan;

/*
 * Creates a consumer and fetches the partitions and their offsets. The scan is allocated in a child
 * of the current memory context. row_limit is the query's LIMIT, or 0, and only sizes the fetches.
 */
DirectScan *direct_scan_open(const TopicTable *table, Connection connection, List *projections,
                             int row_limit);
void direct_scan_close(DirectScan *scan);

/* Starts or restarts the scan, restricted to bounds. */
void direct_scan_start(DirectScan *scan, const Bounds *bounds);

/*
 * Returns the next converted batch, or NULL at the end, and invalidates the previous batch.
 * Rejected messages produce warnings. Raises an error if no data arrives within the fetch timeout.
 */
const Batch *direct_scan_read_batch(DirectScan *scan);

/* Like direct_scan_read_batch, but the caller converts the batch and reports rejected messages. */
Batch *direct_scan_read_decoded_batch(DirectScan *scan);

int64 direct_scan_get_message_count(const DirectScan *scan);
