/*
 * Detects a re-created topic with ListOffsets requests, which do not count toward a byte quota.
 *
 * For each topic, the probe keeps a lookup: a partition, a timestamp, and the offset that Kafka
 * returned for it. The offset is after the start of the log, whereas a new log with later
 * timestamps returns its start, and one with earlier timestamps returns none. A lookup is validated
 * by a hash check that started after its first response, which proves that the response came from
 * the original log. From then on, an equal response stands in for a hash check (verify_log.h).
 *
 * A new log can repeat the old timestamps with different payloads. So the lookups are repeated
 * continuously, and all are discarded after a different response, an error, or a gap of more than
 * MAX_PROBE_GAP_MS. To go undetected, a topic would have to be deleted, re-created and refilled
 * with the same timestamps at the same offsets between two requests.
 */
#pragma once

#include "consumer/fetch.h"

typedef struct OffsetProbe OffsetProbe;

/* Responses end a client_wait on primary_client. */
OffsetProbe *offset_probe_create(Client *primary_client);

/* Closes the connection and discards all lookups. Call it for each new assignment. */
void offset_probe_stop(OffsetProbe *probe);

/*
 * Connects if necessary, and processes a response. Sends the next request if the interval has
 * elapsed, or if the last one was sent before required_time.
 */
void offset_probe_poll(OffsetProbe *probe, const Fetcher *fetcher, MonotonicTime required_time);

/* Whether the probe is connected and its first request is still in progress. */
bool offset_probe_is_starting(const OffsetProbe *probe);

bool offset_probe_has_unvalidated_lookup(const OffsetProbe *probe);

/* Call it when a hash check of topic_name, which started at check_started_at, has passed. */
void offset_probe_validate_topic(OffsetProbe *probe, const char *topic_name,
                                 MonotonicTime check_started_at);

/* Whether topic_name has a validated lookup. */
bool offset_probe_covers_topic(const OffsetProbe *probe, const char *topic_name);

/* Whether the lookups have been discarded at or after since_time. */
bool offset_probe_is_invalidated_since(const OffsetProbe *probe, MonotonicTime since_time);

/* Whether a request that was sent after since_time has returned the expected offsets. */
bool offset_probe_is_confirmed_since(const OffsetProbe *probe, MonotonicTime since_time);
