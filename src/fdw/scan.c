#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "tcop/pquery.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "util/errors.h"
#include "util/text.h"
#include "compat.h"
#include "convert/rows.h"
#include "fdw/definition.h"
#include "fdw/direct_scan.h"
#include "fdw/lookahead.h"
#include "fdw/scan.h"

static BatchRange *current_range = NULL;

typedef struct TopicScan
{
    uint64 range_serial; /* 0 for a direct scan */
    bool is_in_cursor;

    DirectScan *direct_scan;
    List *pinned_relations;
    Bitmapset *columns;
    List *condition_values;
    bool is_started;

    const Batch *batch; /* in a pipeline, valid only after get_batch_range succeeds */
    int message_index;
    int row_index;
    int end_index;
    Lookahead lookahead;
} TopicScan;

void
batch_range_begin(BatchRange *range)
{
    static uint64 sequence_number;

    Assert(current_range == NULL);
    range->serial = ++sequence_number;
    range->portal = ActivePortal;
    range->position = NO_POSITION;
    current_range = range;
}

void
batch_range_end(void)
{
    current_range = NULL;
}

void
batch_range_reset_position(void)
{
    current_range->position = NO_POSITION;
}

static ForeignScan *
get_scan_plan(const ForeignScanState *scan_state)
{
    return (ForeignScan *) scan_state->ss.ps.plan;
}

static void *
get_plan_private(const ForeignScanState *scan_state, int item_index)
{
    return list_nth(get_scan_plan(scan_state)->fdw_private, item_index);
}

static Oid
get_scan_relid(const ForeignScanState *scan_state)
{
    return RelationGetRelid(scan_state->ss.ss_currentRelation);
}

/* Returns NULL for a direct scan. Raises an error if the scan's range is no longer active. */
static BatchRange *
get_batch_range(const ForeignScanState *scan_state)
{
    const TopicScan *scan = scan_state->fdw_state;

    if (scan->range_serial == 0)
        return NULL;
    if (current_range == NULL || current_range->serial != scan->range_serial)
        ereport(ERROR, errcode(ERRCODE_FDW_INVALID_HANDLE),
                errmsg("cannot fetch from cursor on topic table \"%s\" after the end of its batch",
                       get_rel_name(get_scan_relid(scan_state))),
                errhint("In a pipeline, read and close the cursor in the function that opens it."));
    return current_range;
}

/*
 * If range has no batch, records column_numbers as referenced. Otherwise checks that the batch
 * contains them. Raises an error if relid is not in range->relids.
 */
static void
attach_to_batch_range(BatchRange *range, Oid relid, const Bitmapset *column_numbers)
{
    int table_index = 0;

    while (table_index < list_length(range->relids) &&
           list_nth_oid(range->relids, table_index) != relid)
        table_index++;
    if (table_index == list_length(range->relids))
        ereport(ERROR, errcode(ERRCODE_FDW_ERROR),
                errmsg("cannot read topic table \"%s\" because it is not a source of the pipeline",
                       get_rel_name(relid)),
                errhint("Reference the topic table directly in the pipeline's SQL."));
    if (range->batch == NULL)
    {
        MemoryContext previous_context = MemoryContextSwitchTo(range->columns_context);

        range->columns[table_index] = bms_add_members(range->columns[table_index], column_numbers);
        MemoryContextSwitchTo(previous_context);
    }
    else if (!bms_is_subset(column_numbers, range->columns[table_index]))
    {
        AttrNumber missing_column_number = (AttrNumber) bms_next_member(
            bms_difference(column_numbers, range->columns[table_index]), -1);

        ereport(ERROR, errcode(ERRCODE_FDW_ERROR),
                errmsg("trigger or function reads column \"%s\" of topic table \"%s\" that the "
                       "pipeline's SQL does not reference",
                       get_attname(relid, missing_column_number, false), get_rel_name(relid)),
                errhint("Reference the column directly in the pipeline's SQL."));
    }
}

static void
restart_scan(ForeignScanState *scan_state)
{
    TopicScan *scan = scan_state->fdw_state;
    const BatchRange *range = get_batch_range(scan_state);

    scan->is_started = false;
    scan->row_index = 0;
    scan->batch = range ? range->batch : NULL;
    scan->message_index = range ? range->start_index : 0;
    scan->end_index = range ? range->end_index : 0;
}

static void
begin_scan(ForeignScanState *scan_state, int executor_flags)
{
    TopicScan *scan = scan_state->fdw_state = palloc0(sizeof(TopicScan));
    ListCell *cell;

    if (executor_flags & EXEC_FLAG_EXPLAIN_ONLY)
        return;
    require_preload();
    foreach (cell, (List *) get_plan_private(scan_state, PLAN_COLUMNS))
        scan->columns = bms_add_member(scan->columns, lfirst_int(cell));
    if (current_range != NULL)
    {
        attach_to_batch_range(current_range, get_scan_relid(scan_state), scan->columns);
        scan->range_serial = current_range->serial;
        scan->is_in_cursor = ActivePortal != current_range->portal;
    }
    else
    {
        scan->condition_values =
            ExecInitExprList(get_scan_plan(scan_state)->fdw_exprs, &scan_state->ss.ps);
        scan->pinned_relations =
            table_definition_pin(topic_table_describe(get_scan_relid(scan_state)), NIL);
    }
    restart_scan(scan_state);
}

static void
start_direct_scan(ForeignScanState *scan_state, TopicScan *scan)
{
    EState *executor_state = scan_state->ss.ps.state;
    Bounds bounds = bounds_evaluate(get_plan_private(scan_state, PLAN_CONDITIONS),
                                    scan->condition_values, scan_state->ss.ps.ps_ExprContext);

    if (scan->direct_scan == NULL)
    {
        MemoryContext previous_context = MemoryContextSwitchTo(executor_state->es_query_cxt);
        Oid checked_user = get_scan_check_as_user(get_scan_plan(scan_state), executor_state);
        const TopicTable *table = topic_table_describe(get_scan_relid(scan_state));
        Connection connection =
            get_server_connection(table->server, checked_user ? checked_user : GetUserId());

        scan->direct_scan = direct_scan_open(
            table, connection,
            list_make1(projection_create(&table->format, scan->columns, false, &connection)),
            intVal(get_plan_private(scan_state, PLAN_LIMIT)));
        MemoryContextSwitchTo(previous_context);
    }
    direct_scan_start(scan->direct_scan, &bounds);
    scan->is_started = true;
}

static bool
read_next_batch(ForeignScanState *scan_state, TopicScan *scan)
{
    if (scan->range_serial != 0)
        return false;
    if (!scan->is_started)
        start_direct_scan(scan_state, scan);
    scan->batch = direct_scan_read_batch(scan->direct_scan);
    scan->message_index = scan->batch ? scan->batch->part_start : 0;
    scan->end_index = scan->batch ? scan->batch->part_end : 0;
    return scan->batch != NULL;
}

static bool
find_next_row(ForeignScanState *scan_state, TopicScan *scan)
{
    do
    {
        for (; scan->message_index < scan->end_index; scan->message_index++, scan->row_index = 0)
            if (scan->row_index <
                    outcome_get_row_count(&scan->batch->outcomes[scan->message_index]) &&
                (scan->range_serial == 0 ||
                 scan->batch->message_projections[scan->message_index]->relid ==
                     get_scan_relid(scan_state)))
                return true;
    } while (read_next_batch(scan_state, scan));
    return false;
}

static TupleTableSlot *
fetch_next_row(ForeignScanState *scan_state)
{
    TopicScan *scan = scan_state->fdw_state;
    TupleTableSlot *slot = ExecClearTuple(scan_state->ss.ss_ScanTupleSlot);
    BatchRange *range = get_batch_range(scan_state);
    bool has_row = find_next_row(scan_state, scan);

    if (range != NULL)
        range->position = has_row ? scan->message_index : NO_POSITION;
    if (!has_row)
        return slot;

    const Projection *projection = scan->batch->message_projections[scan->message_index];
    const NullableDatum *row_values =
        batch_get_row(scan->batch, scan->message_index, scan->row_index++);

    lookahead_advance(&scan->lookahead, scan->batch, scan->message_index, scan->end_index);
    memset(slot->tts_isnull, true, slot->tts_tupleDescriptor->natts);
    for (int i = 0; i < projection->count; i++)
    {
        int attribute_index = projection->columns[i].column->number - 1;

        slot->tts_values[attribute_index] = row_values[i].value;
        slot->tts_isnull[attribute_index] = row_values[i].isnull;
    }
    ExecStoreVirtualTuple(slot);

    /* A parent join may use this row in a later FETCH, after the batch is freed. */
    if (scan->is_in_cursor)
        ExecMaterializeSlot(slot);
    return slot;
}

static void
end_scan(ForeignScanState *scan_state)
{
    TopicScan *scan = scan_state->fdw_state;

    if (scan->direct_scan != NULL)
        direct_scan_close(scan->direct_scan);
    table_definition_unpin(scan->pinned_relations);
}

static char *
describe_conditions(ForeignScanState *scan_state, ExplainState *explain)
{
    List *conditions = get_plan_private(scan_state, PLAN_CONDITIONS);
    List *deparse_context =
        set_deparse_context_plan(explain->deparse_cxt, scan_state->ss.ps.plan, NIL);
    StringInfoData conditions_text;

    initStringInfo(&conditions_text);
    for (int i = 0; i < list_length(conditions); i++)
    {
        Node *value_expression = list_nth(get_scan_plan(scan_state)->fdw_exprs, i);

        append_list_item(
            &conditions_text,
            psprintf("%s %s%s", bounds_format_condition(list_nth(conditions, i)),
                     type_is_array(exprType(value_expression)) ? "ANY " : "",
                     deparse_expression(value_expression, deparse_context, false, false)));
    }
    return conditions_text.len > 0 ? conditions_text.data : "everything";
}

static void
explain_scan(ForeignScanState *scan_state, ExplainState *explain)
{
    const TopicScan *scan = scan_state->fdw_state;
    const TopicTable *table = topic_table_describe(get_scan_relid(scan_state));
    int row_limit = intVal(get_plan_private(scan_state, PLAN_LIMIT));

    if (table->pattern != NULL)
        ExplainPropertyText("Kafka Topic Pattern", table->pattern, explain);
    else
        ExplainPropertyList("Kafka Topic", table->topics, explain);
    ExplainPropertyText("Kafka Fetch", describe_conditions(scan_state, explain), explain);
    if (row_limit > 0)
        ExplainPropertyInteger("Kafka Limit", NULL, row_limit, explain);
    if (scan->direct_scan != NULL)
        ExplainPropertyInteger("Kafka Messages Read", NULL,
                               direct_scan_get_message_count(scan->direct_scan), explain);
}

void
scan_add_routines(FdwRoutine *routines)
{
    routines->BeginForeignScan = begin_scan;
    routines->IterateForeignScan = fetch_next_row;
    routines->ReScanForeignScan = restart_scan;
    routines->EndForeignScan = end_scan;
    routines->ExplainForeignScan = explain_scan;
}
