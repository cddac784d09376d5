/* Resolves start positions to offsets, and verifies stored offsets against Kafka's metadata. */
#pragma once

#include "fdw/table.h"
#include "catalog/pipelines.h"
#include "catalog/position_syntax.h"
#include "catalog/offsets.h"

/* The current Kafka metadata of a pipeline's topics. */
typedef struct TopicMetadata
{
    const Pipeline *pipeline;
    Client *client;
    char *cluster;
    PartitionList partitions; /* including those that the pipeline does not read */
    int64 *start_offsets;
    int64 *end_offsets;
} TopicMetadata;

/* Fetches the partitions and the cluster ID. metadata_fetch_offsets fills in the offsets. */
TopicMetadata metadata_fetch(const Pipeline *pipeline, Client *client, List *topics);

/*
 * Fetches start_offsets and end_offsets, with NO_OFFSET for a partition without a leader. Call it
 * after loading the stored offsets, so that end_offsets are at least as recent.
 */
void metadata_fetch_offsets(TopicMetadata *metadata);

bool pipeline_reads_partition(const Pipeline *pipeline, int partition_number);

/* Returns an offset per partition, or NO_OFFSET for a partition that start does not specify. */
int64 *positions_resolve(const TopicMetadata *metadata, const StartPosition *start_position);

/* Whether a partition that the pipeline reads has a leader but no stored offset. */
bool has_missing_positions(const TopicMetadata *metadata, const StoredOffsets *stored_offsets);

/* Whether partitions without an offset start at startup_mode instead of the earliest offset. */
bool positions_need_startup_mode(const TopicMetadata *metadata, const TopicTable *source_table,
                                 const StoredOffsets *stored_offsets);

/*
 * Returns the first offset of each partition that the pipeline reads and that has no stored offset,
 * and NO_OFFSET for the others. With could_duplicate, raises an error if the Kafka group's offsets
 * are required but missing or unreliable.
 */
int64 *resolve_missing_positions(const TopicMetadata *metadata, const StoredOffsets *stored_offsets,
                                 bool is_startup, bool could_duplicate);

/* Raises an error, with a seek call as its hint, if resuming would skip or misread messages. */
void positions_verify(const TopicMetadata *metadata, const StoredOffsets *stored_offsets);

/* Raises a permanent error: topic_name no longer contains the records that were read from it. */
[[noreturn]] void raise_log_mismatch(const Pipeline *pipeline, const char *topic_name,
                                     const char *mismatch_description);
