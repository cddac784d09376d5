#include "postgres.h"

#include "access/table.h"
#include "access/transam.h"
#include "storage/procarray.h"

#include "catalog/offsets.h"
#include "catalog/settings.h"
#include "pipeline/pacing.h"

/* Limits the updates of the extension's tables to 1% of a core. */
#define DELAY_PER_CPU_TIME 100
#define MAX_DELAY_MS 5000
#define HORIZON_CHECK_INTERVAL_MS 2000

/* Whether row versions that were already replaced at the previous check still cannot be pruned. */
static bool
is_pruning_blocked(void)
{
    static MonotonicTime checked_at;
    static TransactionId previous_next_xid;
    static bool is_blocked;

    if (!is_older_than(checked_at, HORIZON_CHECK_INTERVAL_MS))
        return is_blocked;

    Relation offsets_table = offsets_open_table(AccessShareLock);

    is_blocked =
        TransactionIdIsValid(previous_next_xid) &&
        TransactionIdPrecedes(GetOldestNonRemovableTransactionId(offsets_table), previous_next_xid);
    table_close(offsets_table, AccessShareLock);
    previous_next_xid = ReadNextTransactionId();
    checked_at = get_monotonic_time();
    return is_blocked;
}

int64
get_thread_cpu_time(void)
{
    struct timespec cpu_time;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu_time);
    return cpu_time.tv_sec * USECS_PER_SEC + cpu_time.tv_nsec / 1000;
}

/* The upper bound prevents a delayed batch from being reported as a stall. */
long
pacing_get_delay_ms(int64 cpu_time_at_start)
{
    int64 delay_ms = (get_thread_cpu_time() - cpu_time_at_start) * DELAY_PER_CPU_TIME / 1000;

    return is_pruning_blocked()
               ? Min(delay_ms, Min(MAX_DELAY_MS, pipeline_settings.stall_timeout_ms / 2))
               : 0;
}
