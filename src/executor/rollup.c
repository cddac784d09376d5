#include "postgres.h"

#include "catalog/pg_namespace.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"
#include "utils/lsyscache.h"

#include "executor/rollup.h"

static bool
references_table(Node *expression, int table_index)
{
    Bitmapset *column_set = NULL;

    pull_varattnos(expression, table_index, &column_set);
    return column_set != NULL;
}

bool
depends_on_old_row(const Query *statement)
{
    List *update_expressions =
        statement->commandType == CMD_UPDATE ? list_copy(statement->targetList) : NIL;
    ListCell *cell;

    if (statement->onConflict != NULL)
        update_expressions = list_make2(statement->onConflict->onConflictSet,
                                        statement->onConflict->onConflictWhere);
    foreach (cell, statement->mergeActionList)
        update_expressions =
            lappend(update_expressions, lfirst_node(MergeAction, cell)->targetList);
    return statement->commandType == CMD_DELETE ||
           references_table((Node *) update_expressions, statement->resultRelation);
}

static Node *
strip_coercions(void *expression)
{
    return strip_implicit_coercions(expression);
}

/*
 * Returns whether expression is the column or coalesce(column, 0). The latter keeps a sum of only
 * NULLs from making the total NULL.
 */
static bool
is_column_reference(void *expression, int table_index, AttrNumber column_number)
{
    const Node *node = strip_coercions(expression);
    List *coalesce_arguments = IsA(node, CoalesceExpr) ? ((CoalesceExpr *) node)->args : NIL;
    const Const *fallback_constant = list_length(coalesce_arguments) == 2
                                         ? (Const *) strip_coercions(lsecond(coalesce_arguments))
                                         : NULL;
    bool is_coalesced_to_zero = fallback_constant != NULL && IsA(fallback_constant, Const) &&
                                fallback_constant->consttype == INT4OID &&
                                DatumGetInt32(fallback_constant->constvalue) == 0;
    const Var *var =
        (Var *) (is_coalesced_to_zero ? strip_coercions(linitial(coalesce_arguments)) : node);

    return IsA(var, Var) && var->varno == table_index && var->varattno == column_number;
}

/* Returns whether operand, which is_column_reference has accepted, is coalesce(column, 0). */
static bool
is_operand_coalesced(void *operand)
{
    const Node *node = strip_coercions(operand);

    return IsA(node, CoalesceExpr) &&
           !((Const *) strip_coercions(lsecond(((CoalesceExpr *) node)->args)))->constisnull;
}

/*
 * Returns whether the update adds a count or sum to the old value, or compares a min or max with
 * the old value. On success, sets rollup_column->merge and rollup_column->coalesce_count.
 */
static bool
match_merge_expression(const Query *statement, RollupColumn *rollup_column)
{
    AttrNumber column_number = rollup_column->inserted->resno;
    const Aggref *aggregate = rollup_column->aggregate;
    const TargetEntry *assignment =
        get_tle_by_resno(statement->onConflict->onConflictSet, column_number);
    const char *aggregate_name = get_func_name(aggregate->aggfnoid);
    Node *assigned_expression = assignment ? strip_coercions(assignment->expr) : NULL;
    int excluded_index = statement->onConflict->exclRelIndex;
    List *operands = NIL;

    if (assigned_expression == NULL ||
        get_func_namespace(aggregate->aggfnoid) != PG_CATALOG_NAMESPACE)
        return false;
    if (IsA(assigned_expression, OpExpr) &&
        strcmp(get_opname(((OpExpr *) assigned_expression)->opno), "+") == 0 &&
        (strcmp(aggregate_name, "count") == 0 || strcmp(aggregate_name, "sum") == 0))
        operands = ((OpExpr *) assigned_expression)->args;
    if (IsA(assigned_expression, MinMaxExpr) &&
        strcmp(aggregate_name,
               ((MinMaxExpr *) assigned_expression)->op == IS_LEAST ? "min" : "max") == 0)
        operands = ((MinMaxExpr *) assigned_expression)->args;
    for (int old_index = 0; old_index < 2 && list_length(operands) == 2; old_index++)
        if (is_column_reference(list_nth(operands, old_index), statement->resultRelation,
                                column_number) &&
            is_column_reference(list_nth(operands, 1 - old_index), excluded_index, column_number))
        {
            rollup_column->merge = assigned_expression;
            rollup_column->coalesce_count =
                is_operand_coalesced(linitial(operands)) + is_operand_coalesced(lsecond(operands));
            return true;
        }
    return false;
}

/* A sum that is rounded once for each batch would depend on the batch boundaries. */
static bool
is_sum_rounded(const Aggref *aggregate, const Node *stored_expression)
{
    const Node *sum_input =
        aggregate->args ? (Node *) linitial_node(TargetEntry, aggregate->args)->expr : NULL;
    Oid type_oid = sum_input ? exprType(sum_input) : InvalidOid;

    if ((type_oid != NUMERICOID && type_oid != FLOAT4OID && type_oid != FLOAT8OID) ||
        strcmp(get_func_name(aggregate->aggfnoid), "sum") != 0)
        return false;

    /* The lower half of a numeric's typmod is its scale. */
    return exprType(stored_expression) != type_oid ||
           (exprTypmod(stored_expression) >= 0 &&
            (exprTypmod(sum_input) < 0 ||
             (uint16) exprTypmod(sum_input) > (uint16) exprTypmod(stored_expression)));
}

/* The SELECT that an INSERT takes its rows from, or NULL. */
static Query *
get_source_select(const Query *statement)
{
    List *from_list = statement->jointree->fromlist;

    if (list_length(from_list) != 1 || !IsA(linitial(from_list), RangeTblRef))
        return NULL;
    return rt_fetch(linitial_node(RangeTblRef, from_list)->rtindex, statement->rtable)->subquery;
}

/*
 * Adds the inserted column to rollup if it stores an aggregate. Returns false if the column's
 * expression is not allowed in a rollup.
 */
static bool
analyze_column(Rollup *rollup, TargetEntry *inserted_entry)
{
    const Var *var = (Var *) strip_coercions(inserted_entry->expr);

    if (!IsA(var, Var) || var->varattno <= 0)
        return !contain_var_clause((Node *) var);

    TargetEntry *selected_entry = get_tle_by_resno(rollup->select->targetList, var->varattno);
    Node *selected_expression = strip_coercions(selected_entry->expr);

    if (!IsA(selected_expression, Aggref))
        return !contain_aggs_of_level(selected_expression, 0);

    RollupColumn *rollup_column = palloc(sizeof(RollupColumn));

    *rollup_column = (RollupColumn){inserted_entry, selected_entry, (Aggref *) selected_expression};
    rollup->columns = lappend(rollup->columns, rollup_column);
    rollup->other_assignments =
        list_delete_ptr(rollup->other_assignments,
                        get_tle_by_resno(rollup->other_assignments, inserted_entry->resno));
    return match_merge_expression(rollup->statement, rollup_column) &&
           !is_sum_rounded(rollup_column->aggregate, (Node *) inserted_entry->expr);
}

Rollup *
rollup_analyze(const Query *statement)
{
    const OnConflictExpr *conflict_clause = statement->onConflict;
    Query *select_query = conflict_clause ? get_source_select(statement) : NULL;
    ListCell *cell;

    if (select_query == NULL || !select_query->hasAggs || select_query->groupingSets != NIL ||
        conflict_clause->action != ONCONFLICT_UPDATE || conflict_clause->onConflictWhere != NULL ||
        statement->returningList != NIL)
        return NULL;

    Rollup *rollup = palloc(sizeof(Rollup));

    *rollup =
        (Rollup){(Query *) statement, select_query, NIL, list_copy(conflict_clause->onConflictSet)};
    foreach (cell, statement->targetList)
        if (!analyze_column(rollup, lfirst(cell)))
            return NULL;
    if (references_table((Node *) rollup->other_assignments, statement->resultRelation) ||
        references_table((Node *) rollup->other_assignments, conflict_clause->exclRelIndex))
        return NULL;
    return rollup;
}
