/* weblog_ingest.partition_states: the end offsets that the workers last reported. */
#include "postgres.h"

#include "funcapi.h"
#include "miscadmin.h"

#include "util/errors.h"
#include "util/privilege.h"
#include "util/function_call.h"
#include "launcher/partition_reports.h"
#include "launcher/summary.h"
#include "monitor/status.h"

PG_FUNCTION_INFO_V1(weblog_partition_states);

static void
add_partition_rows(FunctionCallInfo fcinfo, const Slot *slot)
{
    const PartitionReport *partition_reports = copy_partition_reports(slot);

    for (int i = 0; partition_reports != NULL && i < slot->partition_count; i++)
    {
        Arg result_row[] = {
            make_text_arg(NameStr(slot->key.name)),
            make_text_arg(partition_reports[i].topic),
            make_int32_arg(partition_reports[i].partition),
            set_null_if(!slot_has_known_lag(slot) || partition_reports[i].end_offset < 0,
                        make_int64_arg(partition_reports[i].end_offset)),
            make_nullable_time_arg(slot_has_known_lag(slot)
                                       ? convert_monotonic_time(partition_reports[i].behind_since)
                                       : 0),
            make_int32_arg(slot->pid)};

        emit_result_row(fcinfo, lengthof(result_row), result_row);
    }
}

Datum
weblog_partition_states(PG_FUNCTION_ARGS)
{
    require_monitor_privilege(fcinfo);
    InitMaterializedSRF(fcinfo, 0);
    if (!library_preloaded)
        return (Datum) 0;

    ListCell *cell;

    foreach (cell, copy_worker_slots())
        if (can_view_owner_status(((Slot *) lfirst(cell))->owner))
            add_partition_rows(fcinfo, lfirst(cell));
    return (Datum) 0;
}
