/*
 * Applies a batch: runs a pipeline's SQL over its messages, and rejects those on which the SQL
 * raises an error. Workers, replay and test_pipeline all use this module.
 *
 * An attempt runs the SQL over a range of messages in a subtransaction. After an error, smaller
 * ranges are tried until the message that causes it is isolated.
 */
#pragma once

#include "catalog/counters.h"
#include "executor/batch_limit.h"
#include "executor/pipeline_query.h"

/* Persists across batches, so that the size of attempts adapts to the rate of rejections. */
typedef struct Applier
{
    PipelineQuery *query;
    int64 messages_since_rejection;    /* counts only the messages of successful attempts */
    int64 messages_between_rejections; /* smoothed number of messages between rejections */
    BatchLimit batch_limit;
    List *pinned_definitions; /* held from applier_open to applier_close */
} Applier;

typedef struct ApplyResult
{
    int end_index; /* messages with a lower index are loaded, skipped or rejected */
    int64 row_count;
} ApplyResult;

Applier applier_create(PipelineQuery *query);

/*
 * Applies the converted messages in [start_index, max_end_index). Returns early when the
 * transaction has reached its maximum number of subtransactions or runs, and before the first
 * rejected message if stop_at_rejection is true. Raises any error that no single message has
 * caused.
 */
ApplyResult apply_messages(Applier *applier, Batch *batch, int start_index, int max_end_index,
                           bool stop_at_rejection);

/*
 * A subtransaction has its own transaction ID, which would double the IDs that a low-volume topic
 * consumes. So a small range that is unlikely to fail is first applied without a subtransaction. If
 * apply_messages_without_subtransaction returns false, the caller must abort its transaction
 * immediately.
 */
bool can_apply_without_subtransaction(const Applier *applier, const Batch *batch, int start_index,
                                      int end_index);
bool apply_messages_without_subtransaction(Applier *applier, Batch *batch, int start_index,
                                           int end_index, ApplyResult *apply_result);

/*
 * For replay and test_pipeline, which apply all their batches in one transaction. applier_open
 * calls query_check, and pins the definitions of the query's topic tables until applier_close.
 */
Applier applier_open(PipelineQuery *query);
void applier_close(Applier *applier);

/*
 * Converts and applies all messages of the current part of batch, whatever on_error is, and adds
 * their counts to *total_counts. The rejections are left in batch->outcomes.
 */
void apply_batch_part(Applier *applier, Batch *batch, Counts *total_counts);
