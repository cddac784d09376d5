/*
 * Predicate pushdown: turns conditions on the partition, offset and timestamp columns into bounds
 * on the messages that a direct scan fetches.
 */
#pragma once

#include "nodes/execnodes.h"
#include "nodes/pathnodes.h"

#include "fdw/table.h"

/*
 * Inclusive bounds. They may admit messages that fail the conditions, which the executor rechecks.
 */
typedef struct Bounds
{
    int64 min_offset;
    int64 max_offset;
    int64 min_timestamp; /* there is no maximum, because Kafka timestamps are not monotonic */
    int64 min_partition;
    int64 max_partition;
    List *partition_sets; /* of integer lists; a partition must be in each */
    int tail_count; /* if positive, read only this many offsets in total, from the partitions' ends
                     */
} Bounds;

/*
 * Selects the clauses that can be pushed down. Returns a condition descriptor for each, and stores
 * the corresponding value expressions in *value_expressions.
 */
List *bounds_plan_conditions(const TopicTable *table, Index range_table_index, List *clauses,
                             List **value_expressions);

/*
 * Evaluates value_states, the initialized value expressions of conditions, and intersects the
 * results.
 */
Bounds bounds_evaluate(List *conditions, List *value_states, ExprContext *context);
bool bounds_allow_partition(const Bounds *bounds, int partition_number);

/* Returns the column and operator of condition, such as "offset >=", for EXPLAIN. */
char *bounds_format_condition(List *condition);
