#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "kafka/consumer.h"
#include "publisher/checkpoint.h"

CheckpointMetadata
checkpoint_parse_metadata(const char *checkpoint_metadata)
{
    char *cursor = strchr(checkpoint_metadata, ' ');
    CheckpointMetadata metadata = {cursor != NULL};

    if (cursor == NULL)
        return metadata;
    metadata.max_id = strtoll(cursor, &cursor, 10);
    metadata.max_created_at = strtoll(cursor, &cursor, 10);
    metadata.max_replay_created_at = strtoll(cursor, &cursor, 10);
    metadata.last_id = strtoll(cursor, &cursor, 10);
    return metadata;
}

char *
checkpoint_format_metadata_suffix(CheckpointMetadata metadata)
{
    return psprintf(" %lld %lld %lld %lld", (long long) metadata.max_id,
                    (long long) metadata.max_created_at, (long long) metadata.max_replay_created_at,
                    (long long) metadata.last_id);
}

char *
checkpoint_make_name(const char *id_prefix, const char *writer_identity, const char *server_name,
                     Oid mapped_role)
{
    const char *role_name = GetUserNameFromId(mapped_role, true);
    const char *server_and_role = psprintf("%s/%s", server_name, role_name ? role_name : "");

    return psprintf(
        "%s%s-%08x", id_prefix, writer_identity,
        hash_bytes((const unsigned char *) server_and_role, (int) strlen(server_and_role)));
}

char *
checkpoint_get_prefix(const char *checkpoint_name)
{
    static const char suffix_template[] = "00000000-0000-0000-0000-000000000000-00000000";

    return pnstrdup(checkpoint_name, strlen(checkpoint_name) -
                                         Min(strlen(checkpoint_name), strlen(suffix_template)));
}

char *
checkpoint_get_transactional_id(const char *checkpoint_name, const char *topic_name)
{
    return psprintf("%s-%s", checkpoint_name, topic_name);
}

static GroupOffset
read_group_offset(const Connection *connection, const char *group_id, const char *topic_name,
                  ConsumerRole role)
{
    MemoryContext scratch_context =
        AllocSetContextCreate(CurrentMemoryContext, "checkpoint", ALLOCSET_SMALL_SIZES);
    MemoryContext previous_context = MemoryContextSwitchTo(scratch_context);
    TopicPartition first_partition = {topic_name, 0};
    Client *consumer = consumer_open(connection, group_id, role, INITIAL_FETCH_SIZE);
    GroupOffset group_offset =
        *cluster_fetch_group_offsets(consumer, (PartitionList){&first_partition, 1});

    MemoryContextSwitchTo(previous_context);
    group_offset.metadata = pstrdup(group_offset.metadata);
    MemoryContextDelete(scratch_context);
    return group_offset;
}

GroupOffset
checkpoint_read(const Connection *connection, const char *group_id, const char *topic_name)
{
    return read_group_offset(connection, group_id, topic_name, CONSUMER_ROLE_QUERY);
}

/*
 * A read_uncommitted consumer does not require stable offsets, but still gets only committed
 * offsets.
 */
GroupOffset
checkpoint_read_nowait(const Connection *connection, const char *group_id, const char *topic_name)
{
    return read_group_offset(connection, group_id, topic_name, CONSUMER_ROLE_VERIFY);
}
