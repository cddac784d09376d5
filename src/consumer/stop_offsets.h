/*
 * Resolves stop_at to an offset per partition. A time resolves to the first message with that or a
 * later timestamp, which is also where a pipeline with that start time begins. The two pipelines
 * therefore have no overlap and no gap.
 */
#pragma once

#include "consumer/start_offsets.h"

/* Whether messages with a timestamp before the pipeline's stop_time can still arrive. */
bool is_stop_time_pending(const Pipeline *pipeline);

/*
 * Returns a stop offset per partition, or NULL if none is both missing from stored and resolvable.
 * It may open a Kafka client on connection, which closes with the current memory context.
 */
int64 *resolve_stop_offsets(const TopicMetadata *metadata, const StoredOffsets *stored_offsets,
                            const Connection *connection);
