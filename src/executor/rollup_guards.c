#include "postgres.h"

#include "access/sysattr.h"
#include "access/transam.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/planner.h"
#include "parser/parse_coerce.h"
#include "parser/parse_collate.h"
#include "parser/parse_expr.h"
#include "parser/parser.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "executor/owner.h"
#include "executor/rollup_guards.h"
#include "executor/rollup_target.h"

/* If $1 is true, the two-row subquery raises cardinality_violation. Otherwise yields true. */
#define RAISE_IF "CASE WHEN $1 THEN (VALUES (true), (true)) ELSE true END"

/* The conditions under which a batch could give a different result than one run per message. */
typedef struct Guards
{
    const Rollup *rollup;
    List *group_conditions;  /* on a group of the SELECT */
    List *stored_conditions; /* on the stored row that a group conflicts with */
} Guards;

List *guarded_statement_texts;

static planner_hook_type previous_planner;

static Node *
resolve_argument(ParseState *state, ParamRef *parameter_reference)
{
    return copyObjectImpl(list_nth(state->p_ref_hook_state, parameter_reference->number - 1));
}

/* Parses an SQL expression in which $1, $2, ... stand for the nodes in arguments. */
static Node *
build_expression(const char *sql, List *arguments)
{
    const RawStmt *raw_statement = linitial(raw_parser(sql, RAW_PARSE_PLPGSQL_EXPR));
    const ResTarget *target = linitial(castNode(SelectStmt, raw_statement->stmt)->targetList);
    ParseState *state = make_parsestate(NULL);
    int guc_nest_level = NewGUCNestLevel();

    set_local_guc("search_path", "pg_catalog, pg_temp");
    state->p_paramref_hook = resolve_argument;
    state->p_ref_hook_state = arguments;

    Node *expression = transformExpr(state, target->val, EXPR_KIND_HAVING);

    assign_expr_collations(state, expression);
    free_parsestate(state);
    AtEOXact_GUC(false, guc_nest_level);
    return expression;
}

/* Replaces each Var by the entry of target_list that it refers to, or by NULL if there is none. */
static Node *
substitute_columns(Node *node, List *target_list)
{
    if (node == NULL)
        return NULL;
    if (!IsA(node, Var))
        return expression_tree_mutator(node, (void *) substitute_columns, target_list);

    const Var *var = (Var *) node;
    const TargetEntry *entry = get_tle_by_resno(target_list, var->varattno);

    return entry != NULL ? copyObjectImpl(entry->expr)
                         : (Node *) makeNullConst(var->vartype, var->vartypmod, var->varcollid);
}

/* Whether a guard can evaluate a copy of the expression, and get the statement's own value. */
static bool
is_expression_repeatable(Node *expression)
{
    return !contain_volatile_functions(expression) && !expression_returns_set(expression);
}

/* Whether FROM is one table, so that no join repeats or drops the rows of a message. */
static bool
scans_one_table(const Query *select_query)
{
    List *from_list = select_query->jointree->fromlist;

    return list_length(from_list) == 1 && IsA(linitial(from_list), RangeTblRef) &&
           rt_fetch(linitial_node(RangeTblRef, from_list)->rtindex, select_query->rtable)
                   ->rtekind == RTE_RELATION;
}

static Node *
get_aggregate_input(const RollupColumn *column)
{
    return (Node *) linitial_node(TargetEntry, column->aggregate->args)->expr;
}

/* In sql, $1 is the aggregate's input, $2 is its FILTER condition, and extra_arguments follow. */
static void
add_input_condition(Guards *guards, const RollupColumn *column, const char *sql,
                    List *extra_arguments)
{
    Node *aggregate_filter = (Node *) column->aggregate->aggfilter;
    List *arguments =
        list_concat(list_make2(get_aggregate_input(column),
                               aggregate_filter ? aggregate_filter : makeBoolConst(true, false)),
                    extra_arguments);

    guards->group_conditions = lappend(guards->group_conditions, build_expression(sql, arguments));
}

/* The parameter that rollup_guards_build_parameters sets to has_multi_row_message. */
static Param *
build_multi_row_parameter(void)
{
    Param *parameter = makeNode(Param);

    parameter->paramkind = PARAM_EXTERN;
    parameter->paramid = 1;
    parameter->paramtype = BOOLOID;
    parameter->paramtypmod = -1;
    parameter->location = -1;
    return parameter;
}

ParamListInfo
rollup_guards_build_parameters(bool has_multi_row_message)
{
    ParamListInfo parameters = makeParamList(1);

    parameters->params[0] =
        (ParamExternData){.value = BoolGetDatum(has_multi_row_message), .ptype = BOOLOID};
    return parameters;
}

/*
 * With coalesce on both operands, the per-batch and per-message results differ only if all inputs
 * are NULL: the first message inserts NULL, and the second changes the total to 0. If each row is
 * one message, the guarded expression reproduces that result.
 */
static void
guard_coalesced_sum(Guards *guards, const RollupColumn *column)
{
    const Query *select_query = guards->rollup->select;
    bool rows_are_messages = select_query->groupClause != NIL && scans_one_table(select_query) &&
                             !select_query->hasTargetSRFs;

    add_input_condition(guards, column, "$3 AND count($1) FILTER (WHERE $2) = 0",
                        list_make1(rows_are_messages ? (Node *) build_multi_row_parameter()
                                                     : makeBoolConst(true, false)));
    if (rows_are_messages)
        column->selected->expr = (Expr *) build_expression(
            "coalesce($1, CASE WHEN count(*) > 1 THEN 0 END)", list_make1(column->selected->expr));
}

static bool
guard_null_inputs(Guards *guards, const RollupColumn *column)
{
    const Query *select_query = guards->rollup->select;
    bool is_nullable = !target_column_is_not_null(guards->rollup, column->inserted->resno);

    if (is_nullable && IsA(column->merge, MinMaxExpr) && column->coalesce_count == 0)
        return true;
    if (is_nullable && IsA(column->merge, OpExpr) && column->coalesce_count == 2)
    {
        guard_coalesced_sum(guards, column);
        return true;
    }
    add_input_condition(guards, column, "count($1) FILTER (WHERE $2) < count(*)", NIL);

    /* Without GROUP BY, a message that yields no row proposes a NULL, which no guard can see. */
    return select_query->groupClause != NIL ||
           (scans_one_table(select_query) && select_query->jointree->quals == NULL);
}

/* The scale is a signed 11-bit field of the typmod, and the precision is in its upper half. */
static int
get_numeric_scale(int32 typmod)
{
    return (((typmod - VARHDRSZ) & 0x7ff) ^ 1024) - 1024;
}

/* The bound on the magnitude of an integer or numeric, as an SQL literal. NULL if there is none. */
static const char *
get_magnitude_bound(Oid type_oid, int32 typmod)
{
    if (type_oid == INT2OID || type_oid == INT4OID || type_oid == INT8OID)
        return psprintf(INT64_FORMAT, PG_INT64_MAX >> (64 - BITS_PER_BYTE * get_typlen(type_oid)));
    if (type_oid == NUMERICOID && typmod >= 0)
        return psprintf("1e%d", ((typmod - VARHDRSZ) >> 16) - get_numeric_scale(typmod));
    return NULL;
}

/*
 * Inputs of one sign move a total in one direction, so the batch overflows if a message does. With
 * both signs, no total in between overflows while the stored one uses at most 80% of the range, and
 * the inputs at most 10%.
 */
static void
guard_overflow(Guards *guards, const RollupColumn *column)
{
    Node *stored_expression = (Node *) column->inserted->expr;
    const char *magnitude_bound =
        get_magnitude_bound(exprType(stored_expression), exprTypmod(stored_expression));
    Oid input_type = exprType(get_aggregate_input(column));

    if (magnitude_bound == NULL)
        return;

    Var *stored_total =
        makeVar(guards->rollup->statement->resultRelation, column->inserted->resno,
                exprType(stored_expression), exprTypmod(stored_expression), InvalidOid, 0);

    guards->stored_conditions =
        lappend(guards->stored_conditions,
                build_expression(psprintf("abs($1::numeric) > 0.8 * %s", magnitude_bound),
                                 list_make1(stored_total)));

    /* No batch has enough rows for smallint or integer inputs to reach 10% of a bigint. */
    if (exprType(stored_expression) == INT8OID && (input_type == INT2OID || input_type == INT4OID))
        return;
    add_input_condition(guards, column,
                        psprintf("min($1) FILTER (WHERE $2) < 0 AND max($1) FILTER (WHERE $2) > 0"
                                 " AND (max($1) FILTER (WHERE $2)::numeric"
                                 "  - min($1) FILTER (WHERE $2)) * count(*) > 0.1 * %s",
                                 magnitude_bound),
                        NIL);
}

/* Floating-point addition is not associative, and a negative scale rounds each addition. */
static bool
is_addition_exact(const RollupColumn *column)
{
    Oid type_oid = exprType((Node *) column->inserted->expr);
    int32 typmod = exprTypmod((Node *) column->inserted->expr);

    if (type_oid == NUMERICOID)
        return typmod < 0 || get_numeric_scale(typmod) >= 0;
    if (type_oid == INTERVALOID || type_oid == MONEYOID)
        return typmod < 0 && type_oid == column->aggregate->aggtype;
    return type_oid == INT2OID || type_oid == INT4OID || type_oid == INT8OID;
}

/*
 * For min and max: the cast to the column's type must succeed for each input, and must preserve
 * which input is the minimum or maximum. Returns false if no guard can check that.
 */
static bool
guard_extreme_value(Guards *guards, const RollupColumn *column)
{
    Node *stored_expression = (Node *) column->inserted->expr;
    Node *aggregate_input = get_aggregate_input(column);
    Oid collation_oid = castNode(MinMaxExpr, column->merge)->inputcollid;
    const char *aggregate_name = get_func_name(column->aggregate->aggfnoid);
    TYPCATEGORY category = TypeCategory(exprType(stored_expression));

    if (OidIsValid(collation_oid) && collation_oid != column->aggregate->inputcollid)
        return false;
    if (exprType(stored_expression) == exprType(aggregate_input) &&
        (exprTypmod(stored_expression) < 0 ||
         exprTypmod(stored_expression) == exprTypmod(aggregate_input)))
        return true;

    /* Only built-in numeric, date/time and string types are known to have min, max and equality. */
    if (exprType(stored_expression) >= FirstGenbkiObjectId ||
        (category != TYPCATEGORY_NUMERIC && category != TYPCATEGORY_DATETIME &&
         category != TYPCATEGORY_STRING))
        return false;

    Node *cast_input = substitute_columns(
        stored_expression, list_make1(makeTargetEntry((Expr *) aggregate_input,
                                                      column->selected->resno, NULL, false)));
    Node *cast_result = substitute_columns(stored_expression, guards->rollup->select->targetList);

    add_input_condition(guards, column, psprintf("%s($3) FILTER (WHERE $2) <> $4", aggregate_name),
                        list_make2(cast_input, cast_result));
    return true;
}

static bool
guard_column(Guards *guards, const RollupColumn *column)
{
    if (strcmp(get_func_name(column->aggregate->aggfnoid), "count") == 0)
        return is_addition_exact(column);
    if (!is_expression_repeatable((Node *) column->aggregate))
        return false;
    if (IsA(column->merge, MinMaxExpr))
        return guard_extreme_value(guards, column) && guard_null_inputs(guards, column);
    if (!is_addition_exact(column))
        return false;
    guard_overflow(guards, column);
    return guard_null_inputs(guards, column);
}

/* Rewrites an expression over the target's columns as one over the groups of the SELECT. */
static Node *
rewrite_expression_over_groups(const Rollup *rollup, Node *expression)
{
    return substitute_columns(substitute_columns(expression, rollup->statement->targetList),
                              rollup->select->targetList);
}

static bool
guard_conflict_key(Guards *guards)
{
    const Rollup *rollup = guards->rollup;
    Bitmapset *key_columns = NULL;
    List *conditions = build_unmatched_key_conditions(rollup, &key_columns);
    ListCell *cell;

    /* A key from a sequence or from random() is different for each message. */
    foreach (cell, rollup->statement->targetList)
    {
        const TargetEntry *entry = lfirst(cell);

        if (bms_is_member(entry->resno - FirstLowInvalidHeapAttributeNumber, key_columns) &&
            contain_volatile_functions(
                substitute_columns((Node *) entry->expr, rollup->select->targetList)))
            return false;
    }
    conditions = (List *) rewrite_expression_over_groups(rollup, (Node *) conditions);
    guards->group_conditions = list_concat(guards->group_conditions, conditions);
    return is_expression_repeatable((Node *) conditions);
}

/*
 * For a new key, a batch only inserts the row, whereas a second message would update that row. So
 * the update must assign the same value as the insert. Expressions such as now() depend on the time
 * of the run in both modes.
 */
static bool
is_assignment_redundant(const Rollup *rollup, const TargetEntry *assignment)
{
    const TargetEntry *entry = get_tle_by_resno(rollup->statement->targetList, assignment->resno);
    Node *inserted_expression =
        entry ? substitute_columns((Node *) entry->expr, rollup->select->targetList) : NULL;

    return equal(inserted_expression, assignment->expr) ||
           (contain_mutable_functions(inserted_expression) &&
            !contain_var_clause(inserted_expression) &&
            contain_mutable_functions((Node *) assignment->expr));
}

/* Returns false if no guard can cover the rollup. */
static bool
collect_guards(Guards *guards)
{
    ListCell *cell;

    if (target_observes_updates(guards->rollup) || !guard_conflict_key(guards))
        return false;
    foreach (cell, guards->rollup->other_assignments)
        if (!is_assignment_redundant(guards->rollup, lfirst(cell)))
            return false;
    foreach (cell, guards->rollup->columns)
        if (!guard_column(guards, lfirst(cell)))
            return false;
    return true;
}

bool
rollup_can_be_guarded(const Query *statement)
{
    return collect_guards(&(Guards){rollup_analyze(copyObjectImpl(statement))});
}

static Node *
build_disjunction(List *conditions)
{
    return list_length(conditions) == 1 ? linitial(conditions) : make_orclause(conditions);
}

static void
add_guards(const Rollup *rollup)
{
    Guards guards = {rollup};
    Query *select_query = rollup->select;

    /* The target has changed since the pipeline was prepared. */
    if (!collect_guards(&guards))
        guards.group_conditions = list_make1(makeBoolConst(true, false));
    if (guards.group_conditions != NIL)
    {
        /*
         * A group of one row comes from one message. The aggregate also prevents the planner from
         * moving the guard to WHERE.
         */
        Node *condition = build_expression(
            select_query->groupClause != NIL ? "count(*) > 1 AND $1" : "count(*) >= 0 AND $1",
            list_make1(build_disjunction(guards.group_conditions)));

        select_query->havingQual = make_and_qual(select_query->havingQual,
                                                 build_expression(RAISE_IF, list_make1(condition)));
        select_query->hasSubLinks = true;
    }
    if (guards.stored_conditions != NIL)
    {
        rollup->statement->onConflict->onConflictWhere =
            build_expression(RAISE_IF, list_make1(build_disjunction(guards.stored_conditions)));
        rollup->statement->hasSubLinks = true;
    }
}

/* An INSERT is a statement itself, or one of that statement's WITH queries. */
static void
add_guards_to_statement(Query *statement)
{
    const Rollup *rollup = rollup_analyze(statement);
    ListCell *cell;

    if (rollup != NULL)
        add_guards(rollup);
    foreach (cell, statement->cteList)
        add_guards_to_statement((Query *) lfirst_node(CommonTableExpr, cell)->ctequery);
}

static PlannedStmt *
plan_with_guards(Query *query, const char *query_string, int cursor_options,
                 ParamListInfo parameters)
{
    ListCell *cell;

    foreach (cell, guarded_statement_texts)
        if (query_string != NULL && strcmp(query_string, lfirst(cell)) == 0)
        {
            add_guards_to_statement(query);
            break;
        }
    return (previous_planner ? previous_planner : standard_planner)(query, query_string,
                                                                    cursor_options, parameters);
}

void
rollup_guards_init(void)
{
    previous_planner = planner_hook;
    planner_hook = plan_with_guards;
}
