/*
 * Verifies, before messages are committed, that they come from the same log as earlier messages.
 *
 * After a topic is re-created, librdkafka continues at the old offset, and reports nothing if the
 * new log is already that long. No error need occur in between, and the time between two fetches is
 * unbounded. The invariant is therefore: a message is committed only after an earlier record has
 * been fetched again, later than the message, and has the same hash.
 *
 * One record represents its whole topic, and one check covers all messages that were fetched before
 * it started. A failed check is inconclusive, because retention and compaction also remove records.
 * The worker then starts a new assignment, which compares the last record of each partition
 * (fetch.c).
 *
 * Such a hash check fetches a whole record batch again, which counts toward a consumer quota. So
 * while fetching is throttled, topics are checked by offset_probe.h instead where possible.
 *
 * A log can also be truncated, but only when its leader changes or restarts. The consumer reports
 * that through consumer_has_discontinuity, which has the same effect as a failed check.
 */
#pragma once

#include "consumer/fetch.h"

typedef struct Verifier Verifier;

typedef enum VerificationStatus
{
    VERIFICATION_PENDING,
    VERIFICATION_PASSED,
    VERIFICATION_FAILED
} VerificationStatus;

/* Events of the verifier's consumer end a client_wait on primary_client. */
Verifier *verifier_open(const WorkerState *state, Client *primary_client);

/* Discards the verification state. Call it for each new assignment. */
void verifier_reset(Verifier *verifier, const Fetcher *fetcher);

/*
 * Does not block. Starts a check unless one that covers the sealed batch pending_batch is in
 * progress.
 */
VerificationStatus verifier_check_batch(Verifier *verifier, const Fetcher *fetcher,
                                        const PendingBatch *pending_batch);

/* Call it between batches. Periodically checks topics that have no uncommitted messages. */
VerificationStatus verifier_check_idle_topics(Verifier *verifier, const Fetcher *fetcher);

/* Whether a quota has recently delayed fetching, for loading or for checks. */
bool verifier_is_throttled(Verifier *verifier, const Fetcher *fetcher);

/* Returns the consumed count up to which the latest check verifies messages, once it has passed. */
int64 verifier_get_covered_count(const Verifier *verifier);

/* Returns the record batch size, estimated from the last successful check, or 0. */
int64 verifier_get_record_batch_bytes(const Verifier *verifier);
