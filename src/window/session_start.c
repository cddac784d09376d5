/* weblog_ingest.session_start, an SQL window function (called with OVER). */
#include "postgres.h"

#include "utils/fmgrprotos.h"
#include "utils/timestamp.h"
#include "windowapi.h"

PG_FUNCTION_INFO_V1(weblog_session_start);

typedef struct Session
{
    bool is_started;
    Timestamp start_time;
    Timestamp last_time;
} Session;

/* Adds gap_interval in UTC, so that a day is 24 hours for both timestamp and timestamptz. */
static bool
is_after_session_gap(const Session *session, Timestamp event_time, Datum gap_interval)
{
    Timestamp session_end = DatumGetTimestamp(DirectFunctionCall2(
        timestamp_pl_interval, TimestampGetDatum(session->last_time), gap_interval));

    if (session_end < session->last_time)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"gap\" of session_start must not be negative"));
    if (event_time < session->last_time)
        ereport(ERROR, errcode(ERRCODE_WINDOWING_ERROR),
                errmsg("input rows of session_start are not ordered by argument \"time\""),
                errhint("Use session_start(time, gap) OVER (PARTITION BY ... ORDER BY time)."));
    return event_time > session_end;
}

Datum
weblog_session_start(PG_FUNCTION_ARGS)
{
    WindowObject window_object = PG_WINDOW_OBJECT();
    Session *session = WinGetPartitionLocalMemory(window_object, sizeof(Session));
    bool is_time_null;
    bool is_gap_null;
    Timestamp event_time = DatumGetTimestamp(WinGetFuncArgCurrent(window_object, 0, &is_time_null));
    Datum gap_interval = WinGetFuncArgCurrent(window_object, 1, &is_gap_null);

    if (is_time_null || is_gap_null)
        PG_RETURN_NULL();
    if (!session->is_started || is_after_session_gap(session, event_time, gap_interval))
        session->start_time = event_time;
    session->is_started = true;
    session->last_time = event_time;
    PG_RETURN_TIMESTAMP(session->start_time);
}
