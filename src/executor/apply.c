#include "postgres.h"

#include "storage/proc.h"

#include "util/errors.h"
#include "convert/rows.h"
#include "executor/apply.h"

/* More subtransactions than shared memory caches would slow every snapshot in the server. */
#define MAX_SUBTRANSACTIONS (PGPROC_MAX_CACHED_SUBXIDS - 4)

/*
 * A failed attempt leaves dead rows, so an attempt covers this fraction of
 * messages_between_rejections.
 */
#define ATTEMPTS_PER_GAP 4

/* Each update of the same row in one transaction is slower than the one before. */
#define MAX_RUNS_PER_TRANSACTION 1000

typedef struct Attempt
{
    const PipelineQuery *query;
    BatchRange range;
    bool use_fallback;
    int64 row_count;
} Attempt;

/* The possible indexes of the message that caused the last failed attempt. */
typedef struct FailureSearch
{
    int failed_range_end; /* a message with a lower index fails */
    int suspect_index;    /* the message being scanned when the error was raised, or NO_POSITION */
} FailureSearch;

Applier
applier_create(PipelineQuery *query)
{
    return (Applier){query,
                     .messages_between_rejections = (int64) MAX_BATCH_SIZE * ATTEMPTS_PER_GAP,
                     .batch_limit = batch_limit_create()};
}

static void
add_error_context(void *attempt_pointer)
{
    const Attempt *attempt = attempt_pointer;
    const BatchRange *range = &attempt->range;
    bool is_exact = range->position != NO_POSITION || range->end_index - range->start_index == 1;
    const Message *message =
        &range->batch
             ->messages[range->position != NO_POSITION ? range->position : range->start_index];

    snprintf(error_position, sizeof error_position, "%s topic \"%s\", partition %d, offset %lld",
             is_exact ? "at" : "in the batch from", message->topic, message->partition,
             (long long) message->offset);
    errcontext("pipeline \"%s\", %s", attempt->query->pipeline->name, error_position);
}

static void
run_attempt(void *attempt_pointer)
{
    Attempt *attempt = attempt_pointer;
    ErrorContextCallback error_callback = {error_context_stack, add_error_context, attempt};

    error_context_stack = &error_callback;
    attempt->row_count = query_run(attempt->query, &attempt->range, attempt->use_fallback);
    error_context_stack = error_callback.previous;
}

static bool
is_in_fallback_mode(const Applier *applier)
{
    return applier->batch_limit.remaining_fallback_messages > 0;
}

static Attempt
create_attempt(const Applier *applier, const Batch *batch, int start_index, int end_index)
{
    return (Attempt){applier->query,
                     {.batch = batch, .start_index = start_index, .end_index = end_index},
                     is_in_fallback_mode(applier)};
}

/* Updates the batch limit after an attempt. Rethrows error if its cause cannot be a message. */
static void
record_attempt(Applier *applier, int message_count, ErrorData *error)
{
    if (error == NULL)
    {
        applier->messages_since_rejection += message_count;
        batch_limit_record_success(&applier->batch_limit, message_count);
    }
    else if (classify_error(error) == ERROR_CLASS_ENVIRONMENT)
        ReThrowError(error);
    else if (error->sqlerrcode == ERRCODE_CARDINALITY_VIOLATION && message_count > 1 &&
             applier->query->fallback_statements != NULL && !is_in_fallback_mode(applier))
        batch_limit_record_violation(&applier->batch_limit, message_count);
}

/*
 * Returns the end of the next attempt, which starts at start_index. After a failure, the attempt
 * isolates the suspected message, or else bisects the range that failed.
 */
static int
get_next_attempt_end(const Applier *applier, FailureSearch search, int start_index, int end_index)
{
    int64 max_attempt_size =
        Max(applier->messages_between_rejections, applier->messages_since_rejection) /
            ATTEMPTS_PER_GAP +
        1;
    const BatchLimit *batch_limit = &applier->batch_limit;

    end_index = Min(end_index, start_index + (is_in_fallback_mode(applier)
                                                  ? batch_limit->remaining_fallback_messages
                                                  : batch_limit->max_messages));
    if (search.suspect_index >= start_index)
        return Min(end_index, search.suspect_index + (search.suspect_index == start_index));
    if (search.failed_range_end > start_index)
        return Min(end_index, start_index + (search.failed_range_end - start_index + 1) / 2);
    return (int) Min(end_index, start_index + max_attempt_size);
}

/*
 * Returns the index of the first rejected message in [start_index, end_index), or end_index if
 * there is none.
 */
static int
find_first_rejected_message(const Batch *batch, int start_index, int end_index)
{
    while (start_index < end_index && batch->outcomes[start_index].rejection == NULL)
        start_index++;
    return start_index;
}

/*
 * Rejects the message with the given index, whose attempt raised error. Raises an error instead if
 * the failure does not depend on the message, that is, if the query also fails on an empty range.
 */
static void
reject_message(Applier *applier, Batch *batch, int message_index, const ErrorData *error)
{
    const Message *message = &batch->messages[message_index];

    if (classify_error(error) == ERROR_CLASS_MESSAGE_IF_QUOTED &&
        !contains_quoted_name(error, message->value) && !contains_quoted_name(error, message->key))
        ReThrowError((ErrorData *) error);
    error_position[0] = '\0';
    query_check(applier->query);
    batch_reject_message(batch, message_index, error);
    applier->messages_between_rejections =
        (Min(applier->messages_between_rejections, applier->messages_since_rejection * 3) +
         applier->messages_since_rejection) /
        2;
    applier->messages_since_rejection = 0;
}

bool
apply_messages_without_subtransaction(Applier *applier, Batch *batch, int start_index,
                                      int end_index, ApplyResult *apply_result)
{
    Attempt attempt = create_attempt(applier, batch, start_index, end_index);
    ErrorData *error = run_without_subtransaction(run_attempt, &attempt);

    record_attempt(applier, end_index - start_index, error);
    error_position[0] = '\0';
    *apply_result = (ApplyResult){end_index, attempt.row_count};
    return error == NULL;
}

bool
can_apply_without_subtransaction(const Applier *applier, const Batch *batch, int start_index,
                                 int end_index)
{
    int first_index_with_rows = start_index;

    while (first_index_with_rows < end_index &&
           outcome_get_row_count(&batch->outcomes[first_index_with_rows]) == 0)
        first_index_with_rows++;
    return first_index_with_rows < end_index &&
           end_index - start_index <= MAX_RUNS_PER_TRANSACTION &&
           find_first_rejected_message(batch, start_index, end_index) == end_index &&
           get_next_attempt_end(applier, (FailureSearch){.suspect_index = NO_POSITION}, start_index,
                                end_index) == end_index;
}

ApplyResult
apply_messages(Applier *applier, Batch *batch, int start_index, int max_end_index,
               bool stop_at_rejection)
{
    int end_index = stop_at_rejection
                        ? find_first_rejected_message(batch, start_index, max_end_index)
                        : max_end_index;
    FailureSearch search = {.suspect_index = NO_POSITION};
    ApplyResult apply_result = {start_index};
    int remaining_runs = MAX_RUNS_PER_TRANSACTION;

    for (int subtransaction_count = 0; apply_result.end_index < end_index &&
                                       subtransaction_count < MAX_SUBTRANSACTIONS &&
                                       remaining_runs > 0;)
    {
        if (outcome_get_row_count(&batch->outcomes[apply_result.end_index]) == 0)
        {
            apply_result.end_index++;
            continue;
        }

        bool is_per_message = applier->query->runs_per_message || is_in_fallback_mode(applier);
        int attempt_end = get_next_attempt_end(
            applier, search, apply_result.end_index,
            is_per_message ? Min(end_index, apply_result.end_index + remaining_runs) : end_index);
        Attempt attempt = create_attempt(applier, batch, apply_result.end_index, attempt_end);
        ErrorData *error = run_in_subtransaction(run_attempt, &attempt);

        record_attempt(applier, attempt_end - apply_result.end_index, error);
        if (error == NULL)
        {
            remaining_runs -= is_per_message ? attempt_end - apply_result.end_index : 1;
            apply_result = (ApplyResult){attempt_end, apply_result.row_count + attempt.row_count};
            subtransaction_count++;
            continue;
        }
        search =
            (FailureSearch){attempt_end, attempt.range.end_index - attempt.range.start_index == 1
                                             ? attempt.range.start_index
                                             : attempt.range.position};
        if (attempt_end - apply_result.end_index == 1)
        {
            reject_message(applier, batch, apply_result.end_index, error);
            end_index = stop_at_rejection ? apply_result.end_index : end_index;
        }
        FreeErrorData(error);
    }
    error_position[0] = '\0';
    return apply_result;
}

Applier
applier_open(PipelineQuery *query)
{
    Applier applier = applier_create(query);

    applier.pinned_definitions = query_pin_sources(query);
    query_check(query);
    return applier;
}

void
applier_close(Applier *applier)
{
    table_definition_unpin(applier->pinned_definitions);
    applier->pinned_definitions = NIL;
}

void
apply_batch_part(Applier *applier, Batch *batch, Counts *total_counts)
{
    query_convert_batch(applier->query, batch);
    for (int start_index = batch->part_start; start_index < batch->part_end;)
    {
        ApplyResult apply_result =
            apply_messages(applier, batch, start_index, batch->part_end, false);

        total_counts->row_count += apply_result.row_count;
        start_index = apply_result.end_index;
    }

    Counts counts = count_outcomes(batch, batch->part_start, batch->part_end);

    total_counts->message_count += counts.message_count;
    total_counts->skipped_count += counts.skipped_count;
    total_counts->rejected_count += counts.rejected_count;
    total_counts->nulled_count += counts.nulled_count;
}
