#include "postgres.h"

#include "catalog/settings.h"
#include "executor/batch_limit.h"

/* For a smaller batch, the cost of the subtransaction and of failures exceeds the time saved. */
#define MIN_BATCH_MESSAGES 8

/* Batches that reach this size reset the length of the fallback. */
#define STABLE_BATCH_MESSAGES 32

#define MIN_FALLBACK_MESSAGES 16
#define MAX_FALLBACK_MESSAGES 16384

BatchLimit
batch_limit_create(void)
{
    return (BatchLimit){.max_messages = MAX_BATCH_SIZE};
}

void
batch_limit_record_success(BatchLimit *batch_limit, int message_count)
{
    if (batch_limit->remaining_fallback_messages > 0)
    {
        batch_limit->remaining_fallback_messages =
            Max(0, batch_limit->remaining_fallback_messages - message_count);
        return;
    }
    batch_limit->max_messages = Max(batch_limit->max_messages, message_count + message_count / 4);
    if (message_count >= STABLE_BATCH_MESSAGES)
        batch_limit->fallback_length = 0;
}

void
batch_limit_record_violation(BatchLimit *batch_limit, int message_count)
{
    batch_limit->max_messages = message_count / 2;
    if (batch_limit->max_messages >= MIN_BATCH_MESSAGES)
        return;
    batch_limit->max_messages = MIN_BATCH_MESSAGES;
    batch_limit->fallback_length =
        Min(Max(batch_limit->fallback_length * 2, MIN_FALLBACK_MESSAGES), MAX_FALLBACK_MESSAGES);
    batch_limit->remaining_fallback_messages = batch_limit->fallback_length;
}
