/*
 * Fetches topic metadata asynchronously, so that a worker keeps loading during the request.
 *
 * The metadata client has its own connection, because a consumer's requests are queued behind its
 * fetches, which a quota can delay for many seconds, and because a read_committed consumer gets no
 * offsets beyond an open transaction.
 */
#pragma once

#include "kafka/client.h"

typedef struct ClusterMetadata
{
    char *cluster;
    PartitionList partitions; /* all current partitions of the topics */
    List *all_topics;         /* topic names, if should_list_all_topics was set */
    int64 *high_watermarks;   /* per watermark partition; NO_OFFSET if unavailable */
} ClusterMetadata;

Client *metadata_client_open(const Connection *connection, const char *group_id);

/* Starts a request for the metadata of topics and the high watermarks of watermark_partitions. */
void metadata_client_start_request(Client *client, List *topics, bool should_list_all_topics,
                                   PartitionList watermark_partitions);

/*
 * Returns false while the request is in progress. topics and watermark_partitions must be those of
 * the request. Raises an error if no broker responds or one of topics does not exist.
 */
bool metadata_client_poll_response(Client *client, List *topics, PartitionList watermark_partitions,
                                   ClusterMetadata *metadata);

/*
 * Commits offsets to the consumer group and ignores errors. The metadata client does this because
 * it is never closed: closing a client while a commit waits for the group coordinator causes a busy
 * loop.
 */
void metadata_client_commit_offsets(Client *client, PartitionList partitions, const int64 *offsets);
void metadata_client_commit_offsets_sync(Client *client, PartitionList partitions,
                                         const int64 *offsets);
