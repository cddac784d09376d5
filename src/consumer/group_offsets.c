#include "postgres.h"

#include "util/clock.h"
#include "kafka/metadata_client.h"
#include "consumer/group_offsets.h"

#define GROUP_COMMIT_INTERVAL_MS 200
#define GROUP_COMMIT_RENEWAL_MS 30000

static int64 *
get_committed_offsets(const Fetcher *fetcher)
{
    int64 *committed_offsets = palloc((fetcher->partitions.count + 1) * sizeof(int64));

    for (int i = 0; i < fetcher->partitions.count; i++)
        committed_offsets[i] = fetcher->committed[i].next;
    return committed_offsets;
}

/* The periodic renewal retries failed commits, and prevents the group's offsets from expiring. */
void
commit_group_offsets_if_due(Fetcher *fetcher, Client *metadata_client)
{
    static MonotonicTime last_commit_at;

    if (!is_older_than(last_commit_at, fetcher->are_group_offsets_current
                                           ? GROUP_COMMIT_RENEWAL_MS
                                           : GROUP_COMMIT_INTERVAL_MS))
        return;
    metadata_client_commit_offsets(metadata_client, fetcher->partitions,
                                   get_committed_offsets(fetcher));
    fetcher->are_group_offsets_current = true;
    last_commit_at = get_monotonic_time();
}

void
commit_final_group_offsets(const Fetcher *fetcher, Client *metadata_client)
{
    metadata_client_commit_offsets_sync(metadata_client, fetcher->partitions,
                                        get_committed_offsets(fetcher));
}
