#include "postgres.h"

#include "util/clock.h"
#include "catalog/outbox.h"
#include "launcher/transaction.h"
#include "publisher/outbox.h"
#include "publisher/backpressure.h"

#define MAX_BACKLOG_BYTES (64 << 20)
#define CHECK_INTERVAL_BYTES (4 << 20)
#define BACKPRESSURE_TIMEOUT_MS 5000

static int64 next_check_bytes;

static bool
check_backlog(const char *pipeline_name)
{
    static MonotonicTime blocked_since;
    int64 backlog_bytes = outbox_get_backlog_bytes(pipeline_name);

    if (backlog_bytes < MAX_BACKLOG_BYTES)
    {
        next_check_bytes = outbox_appended_bytes + CHECK_INTERVAL_BYTES;
        blocked_since = 0;
        return true;
    }
    if (blocked_since == 0)
        blocked_since = get_monotonic_time();
    if (is_older_than(blocked_since, BACKPRESSURE_TIMEOUT_MS))
        ereport(
            ERROR, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
            errmsg("pipeline \"%s\" is waiting for the publisher: its outbox backlog is %lld MB "
                   "(maximum %d MB)",
                   pipeline_name, (long long) backlog_bytes >> 20, MAX_BACKLOG_BYTES >> 20),
            errhint("See weblog_ingest.outbox_status for the reason that publishing is delayed."));
    return false;
}

bool
outbox_has_capacity(WorkerState *state)
{
    if (outbox_appended_bytes < next_check_bytes)
        return true;
    worker_begin_transaction(state);

    bool has_capacity = check_backlog(state->pipeline->name);

    transaction_commit();
    return has_capacity;
}
