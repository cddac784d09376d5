/*
 * Adapts the number of messages in one execution of an upsert to how often their keys repeat.
 *
 * PostgreSQL raises cardinality_violation if one statement updates a row twice, and so does a
 * rollup's guard (rollup_guards.h). Each violation halves the limit, and each success raises it by
 * a quarter. When batches get too small to be of use, the SQL runs once for each message. That
 * fallback doubles in length for as long as batches keep failing, so their cost stays negligible.
 */
#pragma once

typedef struct BatchLimit
{
    int max_messages;                /* maximum message count of one execution */
    int remaining_fallback_messages; /* messages to run one at a time before the next batch */
    int fallback_length; /* messages in the last fallback; 0 once batches succeed again */
} BatchLimit;

BatchLimit batch_limit_create(void);

/* These adjust limit after an attempt over message_count messages. */
void batch_limit_record_success(BatchLimit *batch_limit, int message_count);
void batch_limit_record_violation(BatchLimit *batch_limit, int message_count);
