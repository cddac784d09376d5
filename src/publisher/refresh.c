#include "postgres.h"

#include "kafka/producer.h"
#include "launcher/own_job.h"
#include "publisher/refresh.h"

/* Also the interval if the login is not authorized to read the broker's configuration. */
#define MAX_REFRESH_INTERVAL_MS 600000

/* Allows several consecutive refreshes to fail before the offsets expire. */
#define REFRESHES_PER_RETENTION 6

bool
refresh_start_if_due(void)
{
    RefreshSchedule schedule = job_get_refresh_schedule();

    if (!is_deadline_reached(schedule.due_at))
        return false;
    schedule.due_at =
        get_deadline(schedule.interval_ms > 0 ? schedule.interval_ms : MAX_REFRESH_INTERVAL_MS);
    schedule.is_interval_current = false;
    job_set_refresh_schedule(schedule);
    return true;
}

void
refresh_update_interval(Client *producer)
{
    RefreshSchedule schedule = job_get_refresh_schedule();

    if (schedule.is_interval_current)
        return;

    int64 retention_ms = (int64) producer_get_offsets_retention_minutes(producer) * 60000;
    int interval_ms = (int) Min(retention_ms / REFRESHES_PER_RETENTION, MAX_REFRESH_INTERVAL_MS);

    schedule.is_interval_current = true;
    if (interval_ms > 0)
    {
        schedule.interval_ms = interval_ms;
        schedule.due_at = Min(schedule.due_at, get_deadline(interval_ms));
    }
    job_set_refresh_schedule(schedule);
}
