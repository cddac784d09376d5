/*
 * The checkpoint: the record in Kafka of how far an outbox queue has been published.
 *
 * It is the offset of a dedicated consumer group for partition 0 of the queue's topic, which Kafka
 * commits in the same transaction as the messages. The offset is the number of published claims,
 * and the offset metadata identifies the last claim.
 */
#pragma once

#include "datatype/timestamp.h"

#include "kafka/cluster.h"

/*
 * Checkpoint metadata is a random UUID followed by these bounds on the published rows. A restored
 * database uses them to find which of its rows may have been published. This is a stored format.
 * 0.1.0 wrote only the UUID, in which case has_bounds is false.
 */
typedef struct CheckpointMetadata
{
    bool has_bounds;
    int64 max_id;
    TimestampTz max_created_at;
    TimestampTz max_replay_created_at; /* of replayed rows; 0 if there are none */

    /*
     * Of the rows outside batches that were committed before the last claim, all up to this id are
     * published. At most max_id.
     */
    int64 last_id;
} CheckpointMetadata;

/* The result of comparing a queue's row in outbox_marks with its checkpoint in Kafka. */
typedef enum CheckpointStatus
{
    CHECKPOINT_IN_SYNC,         /* an open claim, if any, was not published */
    CHECKPOINT_CLAIM_PUBLISHED, /* the open claim was published, but its rows were not deleted */
    CHECKPOINT_CLAIM_IN_DOUBT,  /* the checkpoint is missing, and a claim is open */
    CHECKPOINT_EXPIRED,         /* the checkpoint is missing, and another instance wrote it */
    CHECKPOINT_AHEAD,           /* the database was restored; Kafka records what was published */
    CHECKPOINT_AHEAD_IN_DOUBT   /* restored, but the checkpoint is missing or is from 0.1.0 */
} CheckpointStatus;

CheckpointMetadata checkpoint_parse_metadata(const char *checkpoint_metadata);

/* Returns the part of the metadata text that follows the UUID. */
char *checkpoint_format_metadata_suffix(CheckpointMetadata metadata);

/* Returns the checkpoint's group id. It uses the role's name, because a dump does not keep OIDs. */
char *checkpoint_make_name(const char *id_prefix, const char *writer_identity,
                           const char *server_name, Oid mapped_role);

/*
 * Each topic has its own transactional id, because a transaction that includes a leaderless
 * partition blocks its id until a leader is elected. Before 0.3.0 the id was checkpoint_name alone.
 */
char *checkpoint_get_transactional_id(const char *checkpoint_name, const char *topic_name);

/* Returns the id_prefix argument with which checkpoint_make_name produced checkpoint_name. */
char *checkpoint_get_prefix(const char *checkpoint_name);

/*
 * Returns the committed offset of group_id for partition 0 of topic_name, once open transactions
 * end.
 */
GroupOffset checkpoint_read(const Connection *connection, const char *group_id,
                            const char *topic_name);

/* Like checkpoint_read, but does not wait, so an open transaction may yet change the offset. */
GroupOffset checkpoint_read_nowait(const Connection *connection, const char *group_id,
                                   const char *topic_name);
