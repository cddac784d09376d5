#include "postgres.h"

#include "access/stratnum.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/date.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "util/clock.h"
#include "compat.h"
#include "fdw/bounds.h"

/* A condition descriptor is an integer List with these indexes, so that copyObject can copy it. */
enum
{
    CONDITION_METADATA,
    CONDITION_STRATEGY,
    CONDITION_COLUMN_TYPE
};

/* Safety margin for comparing timestamp with timestamptz if the session's UTC offset varies. */
#define MAX_ZONE_SHIFT_MS (INT64CONST(24) * 3600 * 1000)

static bool
is_integer_type(Oid type_oid)
{
    return type_oid == INT2OID || type_oid == INT4OID || type_oid == INT8OID;
}

static bool
is_timestamp_type(Oid type_oid)
{
    return type_oid == TIMESTAMPOID || type_oid == TIMESTAMPTZOID;
}

static Metadata
get_column_metadata(const TopicTable *table, Index range_table_index, const Node *node)
{
    const Var *variable = (const Var *) node;
    ListCell *cell;

    if (!IsA(node, Var) || variable->varno != range_table_index || variable->varlevelsup != 0)
        return METADATA_NONE;
    foreach (cell, table->format.columns)
        if (((Column *) lfirst(cell))->number == variable->varattno)
            return ((Column *) lfirst(cell))->metadata;
    return METADATA_NONE;
}

static bool
are_types_supported(Metadata metadata, Oid column_type, Oid value_type)
{
    if (metadata == METADATA_TIMESTAMP && is_timestamp_type(column_type))
        return is_timestamp_type(value_type) || value_type == DATEOID;
    return (metadata == METADATA_PARTITION || metadata == METADATA_OFFSET ||
            metadata == METADATA_TIMESTAMP) &&
           is_integer_type(column_type) && is_integer_type(value_type);
}

static List *
plan_comparison(Metadata metadata, Node *column_expression, Oid operator_oid,
                Node *value_expression, bool is_array)
{
    Oid column_type = exprType(column_expression);

    if (!are_types_supported(metadata, column_type,
                             is_array ? get_element_type(exprType(value_expression))
                                      : exprType(value_expression)) ||
        contain_var_clause(value_expression) || contain_volatile_functions(value_expression) ||
        contain_subplans(value_expression))
        return NIL;

    int btree_strategy = get_op_opfamily_strategy(
        operator_oid, lookup_type_cache(column_type, TYPECACHE_BTREE_OPFAMILY)->btree_opf);

    if (btree_strategy == InvalidStrategy ||
        (is_array && btree_strategy != BTEqualStrategyNumber) ||
        (metadata == METADATA_TIMESTAMP && btree_strategy < BTEqualStrategyNumber))
        return NIL;
    return list_make3_int(metadata, btree_strategy, (int) column_type);
}

static List *
plan_clause(const TopicTable *table, Index range_table_index, Node *clause, Node **value_expression)
{
    bool is_array = IsA(clause, ScalarArrayOpExpr) && ((ScalarArrayOpExpr *) clause)->useOr;

    if (!is_array && !(IsA(clause, OpExpr) && list_length(((OpExpr *) clause)->args) == 2))
        return NIL;

    List *operands = is_array ? ((ScalarArrayOpExpr *) clause)->args : ((OpExpr *) clause)->args;
    Oid operator_oid = is_array ? ((ScalarArrayOpExpr *) clause)->opno : ((OpExpr *) clause)->opno;
    bool is_commuted = !is_array && !IsA(linitial(operands), Var);
    Node *column_expression = list_nth(operands, is_commuted);

    *value_expression = list_nth(operands, !is_commuted);
    return plan_comparison(
        get_column_metadata(table, range_table_index, column_expression), column_expression,
        is_commuted ? get_commutator(operator_oid) : operator_oid, *value_expression, is_array);
}

List *
bounds_plan_conditions(const TopicTable *table, Index range_table_index, List *clauses,
                       List **value_expressions)
{
    List *conditions = NIL;
    ListCell *cell;

    *value_expressions = NIL;
    foreach (cell, clauses)
    {
        Node *value_expression = NULL;
        List *condition = plan_clause(table, range_table_index, lfirst(cell), &value_expression);

        if (condition == NIL)
            continue;
        conditions = lappend(conditions, condition);
        *value_expressions = lappend(*value_expressions, copyObject(value_expression));
    }
    return conditions;
}

static int64
get_min_kafka_timestamp(Datum datum, Oid type_oid, Oid column_type)
{
    long zone_seconds = 0;
    int64 timestamp = DatumGetInt64(datum);
    int overflow;

    if (type_oid == DATEOID)
        timestamp = date2timestamp_opt_overflow(DatumGetDateADT(datum), &overflow);
    if (TIMESTAMP_NOT_FINITE(timestamp))
        return TIMESTAMP_IS_NOBEGIN(timestamp) ? 0 : PG_INT64_MAX;

    int64 timestamp_ms = convert_to_kafka_timestamp(timestamp);

    if ((type_oid == TIMESTAMPTZOID) == (column_type == TIMESTAMPTZOID))
        return timestamp_ms;
    if (!pg_get_timezone_offset(session_timezone, &zone_seconds))
        return timestamp_ms - MAX_ZONE_SHIFT_MS;
    return timestamp_ms + (type_oid == TIMESTAMPTZOID ? zone_seconds : -zone_seconds) * 1000;
}

static int64
convert_datum_to_bound(Datum datum, Oid type_oid, Oid column_type)
{
    if (!is_integer_type(type_oid))
        return get_min_kafka_timestamp(datum, type_oid, column_type);
    if (type_oid == INT8OID)
        return DatumGetInt64(datum);
    return type_oid == INT4OID ? DatumGetInt32(datum) : DatumGetInt16(datum);
}

typedef struct ValueRange
{
    int64 min;
    int64 max;
    List *partitions; /* the values that are valid partition numbers */
} ValueRange;

static void
extend_range(ValueRange *range, int64 bound_value)
{
    range->min = Min(range->min, bound_value);
    range->max = Max(range->max, bound_value);
    if (bound_value >= 0 && bound_value <= PG_INT32_MAX)
        range->partitions = lappend_int(range->partitions, (int) bound_value);
}

/*
 * Returns the range of a scalar or array expression. For NULL or an empty array, min is greater
 * than max, so no message is fetched.
 */
static ValueRange
evaluate_range(ExprState *expression_state, ExprContext *context, Oid column_type)
{
    ValueRange range = {PG_INT64_MAX, PG_INT64_MIN, NIL};
    Oid type_oid = exprType((Node *) expression_state->expr);
    bool is_null;
    Datum datum = ExecEvalExpr(expression_state, context, &is_null);

    if (!is_null && !type_is_array(type_oid))
        extend_range(&range, convert_datum_to_bound(datum, type_oid, column_type));
    else if (!is_null)
    {
        ArrayIterator element_iterator = array_create_iterator(DatumGetArrayTypeP(datum), 0, NULL);

        while (array_iterate(element_iterator, &datum, &is_null))
            if (!is_null)
                extend_range(
                    &range, convert_datum_to_bound(datum, get_element_type(type_oid), column_type));
    }
    return range;
}

static void
tighten_bounds(int64 *lower_bound, int64 *upper_bound, int btree_strategy, ValueRange range)
{
    if (btree_strategy >= BTEqualStrategyNumber)
        *lower_bound = Max(*lower_bound, range.min + (btree_strategy == BTGreaterStrategyNumber &&
                                                      range.min < PG_INT64_MAX));
    if (btree_strategy <= BTEqualStrategyNumber)
        *upper_bound = Min(*upper_bound,
                           range.max - (btree_strategy == BTLessStrategyNumber && range.max >= 0));
}

Bounds
bounds_evaluate(List *conditions, List *value_states, ExprContext *context)
{
    Bounds bounds = {.max_offset = PG_INT64_MAX - 1, .max_partition = PG_INT32_MAX};

    for (int i = 0; i < list_length(conditions); i++)
    {
        List *condition = list_nth(conditions, i);
        Metadata metadata = list_nth_int(condition, CONDITION_METADATA);
        int btree_strategy = list_nth_int(condition, CONDITION_STRATEGY);
        ValueRange range = evaluate_range(list_nth(value_states, i), context,
                                          list_nth_int(condition, CONDITION_COLUMN_TYPE));

        if (metadata == METADATA_TIMESTAMP)
            bounds.min_timestamp = Max(bounds.min_timestamp, range.min);
        else if (metadata == METADATA_OFFSET)
            tighten_bounds(&bounds.min_offset, &bounds.max_offset, btree_strategy, range);
        else if (btree_strategy == BTEqualStrategyNumber)
            bounds.partition_sets = lappend(bounds.partition_sets, range.partitions);
        else
            tighten_bounds(&bounds.min_partition, &bounds.max_partition, btree_strategy, range);
    }
    return bounds;
}

bool
bounds_allow_partition(const Bounds *bounds, int partition_number)
{
    ListCell *cell;

    foreach (cell, bounds->partition_sets)
        if (!list_member_int(lfirst(cell), partition_number))
            return false;
    return partition_number >= bounds->min_partition && partition_number <= bounds->max_partition;
}

char *
bounds_format_condition(List *condition)
{
    static const char *const metadata_names[] = {[METADATA_PARTITION] = "partition",
                                                 [METADATA_OFFSET] = "offset",
                                                 [METADATA_TIMESTAMP] = "timestamp"};
    static const char *const operator_names[] = {"", "<", "<=", "=", ">=", ">"};

    return psprintf("%s %s", metadata_names[list_nth_int(condition, CONDITION_METADATA)],
                    operator_names[list_nth_int(condition, CONDITION_STRATEGY)]);
}
