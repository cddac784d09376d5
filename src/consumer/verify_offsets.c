/* Verifies stored offsets against Kafka's current metadata. The interface is in start_offsets.h. */
#include "postgres.h"

#include "utils/builtins.h"

#include "util/errors.h"
#include "util/text.h"
#include "consumer/start_offsets.h"

#define MAX_LISTED_GAPS 5

void
raise_log_mismatch(const Pipeline *pipeline, const char *topic_name,
                   const char *mismatch_description)
{
    ereport(
        ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
        errmsg("topic \"%s\" was re-created or has lost records: %s", topic_name,
               mismatch_description),
        errhint("If a broker has lost records, seek to a time just before the loss. To load the "
                "current topic from its earliest offset, run: %s",
                pipeline_format_call(
                    pipeline, "seek",
                    psprintf("'earliest-offset', %s", quote_literal_cstr(topic_name)))));
    pg_unreachable();
}

static void
verify_log_identity(const TopicMetadata *metadata, const StoredOffsets *stored_offsets)
{
    const Pipeline *pipeline = metadata->pipeline;

    if (stored_offsets->were_deleted && has_missing_positions(metadata, stored_offsets))
        ereport(
            ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
            errmsg("could not determine the position of pipeline \"%s\": rows were deleted from "
                   "weblog_ingest.offsets",
                   pipeline->name),
            errhint(
                "Seek to the offsets after the last loaded rows. The pipeline's Kafka group has a "
                "copy of the offsets, which can lag slightly. To resume from that copy, run: %s",
                pipeline_format_call(pipeline, "seek", "'group-offsets'")));
    if (stored_offsets->other_cluster != NULL)
        ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
                errmsg("the brokers belong to another Kafka cluster: expected cluster ID \"%s\", "
                       "found \"%s\"",
                       stored_offsets->other_cluster, metadata->cluster),
                errhint("Correct the broker list. To load this cluster from its earliest offsets "
                        "instead, run: %s",
                        pipeline_format_call(pipeline, "seek", "'earliest-offset'")));
    if (stored_offsets->missing_partition.topic != NULL)
        raise_log_mismatch(
            pipeline, stored_offsets->missing_partition.topic,
            psprintf("partition %d is missing", stored_offsets->missing_partition.partition));
    for (int i = 0; i < metadata->partitions.count; i++)
    {
        TopicPartition partition = metadata->partitions.items[i];

        if (partition.leader != NO_LEADER &&
            stored_offsets->positions[i].next > metadata->end_offsets[i] &&
            pipeline_reads_partition(pipeline, partition.partition))
            raise_log_mismatch(pipeline, partition.topic,
                               psprintf("partition %d ends at offset %lld, but was read up to %lld",
                                        partition.partition, (long long) metadata->end_offsets[i],
                                        (long long) stored_offsets->positions[i].next));
    }
}

void
positions_verify(const TopicMetadata *metadata, const StoredOffsets *stored_offsets)
{
    StringInfoData gap_descriptions;
    int gap_count = 0;

    verify_log_identity(metadata, stored_offsets);
    initStringInfo(&gap_descriptions);
    for (int i = 0; i < metadata->partitions.count; i++)
    {
        TopicPartition partition = metadata->partitions.items[i];
        int64 next_offset = stored_offsets->positions[i].next;

        if (next_offset != NO_OFFSET && next_offset < metadata->start_offsets[i] &&
            pipeline_reads_partition(metadata->pipeline, partition.partition) &&
            gap_count++ < MAX_LISTED_GAPS)
            append_list_item(&gap_descriptions,
                             psprintf("offsets %lld to %lld of topic \"%s\" partition %d",
                                      (long long) next_offset,
                                      (long long) metadata->start_offsets[i] - 1, partition.topic,
                                      partition.partition));
    }
    if (gap_count > 0)
        ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
                errmsg("Kafka has deleted records that were not loaded; missing are %s%s",
                       gap_descriptions.data, gap_count > MAX_LISTED_GAPS ? ", and more" : ""),
                errhint("To accept the loss and continue, run: %s",
                        pipeline_format_call(metadata->pipeline, "seek", "'skip-missing'")));
}
