#include "postgres.h"

#include "utils/memutils.h"

#include "kafka/cluster.h"
#include "kafka/consumer.h"
#include "kafka/metadata_client.h"
#include "consumer/offset_probe.h"

#define PROBE_INTERVAL_MS 400

/* From sending one request to processing the response to the next one. */
#define MAX_PROBE_GAP_MS 2000

typedef struct OffsetLookup
{
    const char *topic;
    int partition_index; /* in the fetcher's partitions */
    int64 timestamp_ms;
    int64 offset;
    MonotonicTime received_at;
    bool is_validated;
} OffsetLookup;

struct OffsetProbe
{
    Client *primary_client;
    MemoryContext context; /* of client and the arrays */

    /* A separate connection, because a broker mutes one on which it has throttled a fetch. */
    Client *client;
    OffsetLookup *lookups; /* at most one per topic */
    int lookup_count;

    /* The current request. The arrays are parallel to the fetcher's partitions. */
    bool is_request_active;
    int64 *timestamps;
    int64 *offsets;

    MonotonicTime requested_at;
    MonotonicTime confirmed_at; /* when the last request with a processed response was sent */
    MonotonicTime invalidated_at;
};

OffsetProbe *
offset_probe_create(Client *primary_client)
{
    OffsetProbe *probe = palloc0(sizeof(OffsetProbe));

    probe->primary_client = primary_client;
    probe->context =
        AllocSetContextCreate(CurrentMemoryContext, "offset probe", ALLOCSET_SMALL_SIZES);
    return probe;
}

void
offset_probe_stop(OffsetProbe *probe)
{
    if (probe->client == NULL)
        return;
    MemoryContextReset(probe->context);
    *probe = (OffsetProbe){probe->primary_client, probe->context,
                           .invalidated_at = get_monotonic_time()};
}

static void
open_client(OffsetProbe *probe, const Fetcher *fetcher)
{
    const WorkerState *state = fetcher->state;
    MemoryContext previous_context = MemoryContextSwitchTo(probe->context);

    probe->lookups = palloc((list_length(fetcher->topics) + 1) * sizeof(OffsetLookup));
    probe->timestamps = palloc((fetcher->partitions.count + 1) * sizeof(int64));
    probe->offsets = palloc((fetcher->partitions.count + 1) * sizeof(int64));
    probe->client = metadata_client_open(&state->query->connection, state->pipeline->group_id);
    client_share_wakeups(probe->client, probe->primary_client);
    cluster_fetch_partitions(probe->client, fetcher->topics);
    MemoryContextSwitchTo(previous_context);
}

static OffsetLookup *
find_lookup(const OffsetProbe *probe, const char *topic_name)
{
    for (int i = 0; i < probe->lookup_count; i++)
        if (strcmp(probe->lookups[i].topic, topic_name) == 0)
            return &probe->lookups[i];
    return NULL;
}

/* For a topic without a lookup, requests the first record that is newer than the last one read. */
static int64
choose_timestamp(const OffsetProbe *probe, const Fetcher *fetcher, int partition_index)
{
    const OffsetLookup *lookup =
        find_lookup(probe, fetcher->partitions.items[partition_index].topic);
    int64 last_timestamp = consumer_get_last_timestamp(fetcher->consumer, partition_index);

    if (lookup != NULL)
        return lookup->partition_index == partition_index ? lookup->timestamp_ms : NO_TIMESTAMP;
    return last_timestamp >= 0 && last_timestamp < PG_INT64_MAX ? last_timestamp + 1 : NO_TIMESTAMP;
}

static void
send_request(OffsetProbe *probe, const Fetcher *fetcher)
{
    for (int i = 0; i < fetcher->partitions.count; i++)
        probe->timestamps[i] = choose_timestamp(probe, fetcher, i);
    probe->requested_at = get_monotonic_time();
    cluster_start_offsets_request(probe->client, fetcher->partitions, probe->timestamps);
    probe->is_request_active = true;
}

static bool
is_response_consistent(const OffsetProbe *probe)
{
    for (int i = 0; i < probe->lookup_count; i++)
        if (probe->offsets[probe->lookups[i].partition_index] != probe->lookups[i].offset)
            return false;
    return !is_older_than(probe->confirmed_at, MAX_PROBE_GAP_MS);
}

static void
process_response(OffsetProbe *probe, const Fetcher *fetcher)
{
    MonotonicTime current_time = get_monotonic_time();

    if (!is_response_consistent(probe))
    {
        probe->lookup_count = 0;
        probe->invalidated_at = current_time;
    }
    for (int i = 0; i < fetcher->partitions.count; i++)
    {
        const char *topic_name = fetcher->partitions.items[i].topic;
        int64 first_offset = fetcher->states[i].first_record.offset;

        /* An offset after a fetched record is not the start of the log. */
        if (first_offset != NO_OFFSET && probe->offsets[i] > first_offset &&
            find_lookup(probe, topic_name) == NULL)
            probe->lookups[probe->lookup_count++] = (OffsetLookup){
                topic_name, i, probe->timestamps[i], probe->offsets[i], current_time};
    }
    probe->confirmed_at = probe->requested_at;
    probe->is_request_active = false;
}

void
offset_probe_poll(OffsetProbe *probe, const Fetcher *fetcher, MonotonicTime required_time)
{
    if (probe->client == NULL)
        open_client(probe, fetcher);
    if (probe->is_request_active &&
        cluster_poll_offsets_response(probe->client, fetcher->partitions, probe->offsets))
        process_response(probe, fetcher);
    if (!probe->is_request_active && (probe->requested_at <= required_time ||
                                      is_older_than(probe->requested_at, PROBE_INTERVAL_MS)))
        send_request(probe, fetcher);
}

bool
offset_probe_is_starting(const OffsetProbe *probe)
{
    return probe->is_request_active && probe->confirmed_at == 0;
}

bool
offset_probe_has_unvalidated_lookup(const OffsetProbe *probe)
{
    for (int i = 0; i < probe->lookup_count; i++)
        if (!probe->lookups[i].is_validated)
            return true;
    return false;
}

void
offset_probe_validate_topic(OffsetProbe *probe, const char *topic_name,
                            MonotonicTime check_started_at)
{
    OffsetLookup *lookup = find_lookup(probe, topic_name);

    if (lookup != NULL && lookup->received_at < check_started_at)
        lookup->is_validated = true;
}

bool
offset_probe_covers_topic(const OffsetProbe *probe, const char *topic_name)
{
    const OffsetLookup *lookup = find_lookup(probe, topic_name);

    return lookup != NULL && lookup->is_validated;
}

bool
offset_probe_is_invalidated_since(const OffsetProbe *probe, MonotonicTime since_time)
{
    return probe->invalidated_at >= since_time;
}

bool
offset_probe_is_confirmed_since(const OffsetProbe *probe, MonotonicTime since_time)
{
    return probe->confirmed_at > since_time;
}
