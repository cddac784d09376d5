#include "postgres.h"

#include "catalog/partition.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "utils/lsyscache.h"

#include "compat.h"
#include "fdw/table.h"
#include "executor/batching.h"
#include "executor/rollup.h"
#include "executor/rollup_guards.h"

typedef struct Analysis
{
    QueryProperties properties;
    List *read_tables;    /* partition roots of the tables read, except topic tables */
    List *written_tables; /* partition roots of the tables written, once for each write */
    List *topic_ctes;     /* the names of the WITH queries whose rows come from a topic */
    List *topic_tables;
    bool has_ungrouped_aggregate; /* over topic rows; returns a row even for empty input */

    /* These two fields describe the current statement. */
    const char *merging_construct; /* the SQL construct that merges several messages; or NULL */
    bool reads_old_row;
} Analysis;

/* The state of one query level: a statement, a subquery or a WITH query. */
typedef struct QueryLevel
{
    Analysis *analysis;
    int topic_subquery_count; /* subqueries in its expressions that read a topic */
    bool has_distinct_aggregate;
} QueryLevel;

static bool analyze_query(Analysis *analysis, Query *query, const Query *parent_query);

static Oid
get_partition_root(Oid table_oid)
{
    return get_rel_relispartition(table_oid) ? llast_oid(get_partition_ancestors(table_oid))
                                             : table_oid;
}

static bool
analyze_expression(Node *node, QueryLevel *level)
{
    if (node == NULL)
        return false;
    if (IsA(node, Query))
    {
        level->topic_subquery_count += analyze_query(level->analysis, (Query *) node, NULL);
        return false;
    }
    level->has_distinct_aggregate |= IsA(node, Aggref) && ((Aggref *) node)->aggdistinct != NIL;
    return expression_tree_walker(node, analyze_expression, level);
}

/* Returns whether entry range_table_index of query yields topic rows. */
static bool
analyze_range_table_entry(Analysis *analysis, const Query *query, int range_table_index)
{
    RangeTblEntry *range_table_entry = rt_fetch(range_table_index, query->rtable);

    if (range_table_entry->rtekind == RTE_SUBQUERY)
        return analyze_query(analysis, range_table_entry->subquery, query);
    if (range_table_entry->rtekind == RTE_CTE)
        return list_member(analysis->topic_ctes, makeString(range_table_entry->ctename));
    if (range_table_entry->rtekind != RTE_RELATION || range_table_index == query->resultRelation ||
        (query->onConflict != NULL && range_table_index == query->onConflict->exclRelIndex))
        return false;
    if (is_topic_table(range_table_entry->relid))
    {
        analysis->topic_tables =
            list_append_unique_oid(analysis->topic_tables, range_table_entry->relid);
        return true;
    }
    analysis->read_tables =
        lappend_oid(analysis->read_tables, get_partition_root(range_table_entry->relid));
    return false;
}

/*
 * Returns whether a topic is on the nullable side of an outer join. Each run would then produce its
 * own null-extended rows.
 */
static bool
has_nullable_topic(const Node *node, const Bitmapset *topic_indexes, bool is_nullable)
{
    if (IsA(node, RangeTblRef))
        return is_nullable && bms_is_member(((RangeTblRef *) node)->rtindex, topic_indexes);
    if (IsA(node, JoinExpr))
    {
        const JoinExpr *join = (JoinExpr *) node;

        return has_nullable_topic(join->larg, topic_indexes,
                                  is_nullable || join->jointype == JOIN_RIGHT ||
                                      join->jointype == JOIN_FULL) ||
               has_nullable_topic(join->rarg, topic_indexes,
                                  is_nullable || join->jointype == JOIN_LEFT ||
                                      join->jointype == JOIN_FULL);
    }
    for (int i = 0; i < list_length(((FromExpr *) node)->fromlist); i++)
        if (has_nullable_topic(list_nth(((FromExpr *) node)->fromlist, i), topic_indexes,
                               is_nullable))
            return true;
    return false;
}

static bool
is_union_all_of_topics(const Node *node, const Bitmapset *topic_indexes)
{
    const SetOperationStmt *set_operation = (SetOperationStmt *) node;

    if (IsA(node, RangeTblRef))
        return bms_is_member(((RangeTblRef *) node)->rtindex, topic_indexes);
    return set_operation->op == SETOP_UNION && set_operation->all &&
           is_union_all_of_topics(set_operation->larg, topic_indexes) &&
           is_union_all_of_topics(set_operation->rarg, topic_indexes);
}

/* OFFSET 0 only keeps the planner from merging a subquery into its parent. */
static bool
has_nonzero_offset(const Query *query)
{
    const Node *offset_expression = eval_const_expressions(NULL, query->limitOffset);

    return offset_expression != NULL &&
           !(IsA(offset_expression, Const) && ((Const *) offset_expression)->constvalue == 0);
}

/* parent_query is the query whose FROM clause contains this query, or NULL. */
static void
analyze_topic_row_operations(const QueryLevel *level, const Query *query, const Query *parent_query)
{
    Analysis *analysis = level->analysis;
    bool is_upserted = parent_query != NULL && parent_query->onConflict != NULL;
    bool has_grouping = query->hasAggs || query->groupClause != NIL || query->groupingSets != NIL;
    bool is_distinct =
        query->distinctClause != NIL || (has_grouping && !query->hasAggs) ||
        (query->setOperations != NULL && !((SetOperationStmt *) query->setOperations)->all);

    if (query->havingQual != NULL)
        analysis->properties.comparing_construct = "HAVING";
    if (level->has_distinct_aggregate)
        analysis->properties.comparing_construct = "an aggregate with DISTINCT";
    if (query->hasWindowFuncs)
        analysis->merging_construct = "a window function";
    if (query->limitCount != NULL || has_nonzero_offset(query))
        analysis->merging_construct = "LIMIT";
    if (query->hasAggs && !(is_upserted && rollup_analyze(parent_query) != NULL))
        analysis->merging_construct = "an aggregate that is not added to the old row";

    /* In an upsert, DISTINCT only selects the row that would be stored last anyway. */
    if (is_distinct && parent_query != NULL && parent_query->commandType == CMD_INSERT &&
        !is_upserted)
        analysis->merging_construct = "DISTINCT or GROUP BY";
    analysis->has_ungrouped_aggregate |= query->hasAggs && query->groupClause == NIL;
    analysis->properties.has_grouping |= has_grouping || is_distinct || query->hasWindowFuncs;
    analysis->properties.depends_on_batch_boundaries |=
        is_distinct || (is_upserted && !has_grouping && query->sortClause != NIL);
}

static void
analyze_write(Analysis *analysis, const Query *query, bool has_topic)
{
    bool is_update_or_delete = query->commandType != CMD_INSERT;
    bool has_upsert = query->onConflict != NULL && query->onConflict->action == ONCONFLICT_UPDATE;
    bool is_rollup = rollup_analyze(query) != NULL;

    analysis->written_tables =
        lappend_oid(analysis->written_tables,
                    get_partition_root(rt_fetch(query->resultRelation, query->rtable)->relid));
    analysis->properties.depends_on_batch_boundaries |=
        is_update_or_delete || !has_topic || (is_rollup && !rollup_can_be_guarded(query));
    analysis->properties.overwrites_rows |= is_update_or_delete || (has_upsert && !is_rollup);
    analysis->properties.has_upsert |= has_upsert;
    analysis->properties.has_rollup |= is_rollup;
    analysis->reads_old_row |= depends_on_old_row(query);
}

/* Returns whether query yields topic rows. */
static bool
analyze_query(Analysis *analysis, Query *query, const Query *parent_query)
{
    QueryLevel level = {analysis};
    Bitmapset *topic_indexes = NULL;
    ListCell *cell;

    check_stack_depth();
    foreach (cell, query->cteList)
    {
        CommonTableExpr *cte = lfirst(cell);

        if (analyze_query(analysis, (Query *) cte->ctequery, NULL))
            analysis->topic_ctes = lappend(analysis->topic_ctes, makeString(cte->ctename));
    }
    for (int range_table_index = 1; range_table_index <= list_length(query->rtable);
         range_table_index++)
        if (analyze_range_table_entry(analysis, query, range_table_index))
            topic_indexes = bms_add_member(topic_indexes, range_table_index);
    query_tree_walker(query, analyze_expression, &level, QTW_IGNORE_RC_SUBQUERIES);
    if (query->setOperations == NULL && topic_indexes != NULL &&
        bms_num_members(topic_indexes) + level.topic_subquery_count > 1)
        analysis->properties.comparing_construct = "a join of topic rows with each other";
    if (topic_indexes != NULL)
    {
        analyze_topic_row_operations(&level, query, parent_query);
        analysis->properties.depends_on_batch_boundaries |=
            query->setOperations
                ? !is_union_all_of_topics(query->setOperations, topic_indexes)
                : has_nullable_topic((Node *) query->jointree, topic_indexes, false);
    }
    analysis->properties.depends_on_batch_boundaries |= level.topic_subquery_count > 0;
    if (query->resultRelation > 0)
        analyze_write(analysis, query, topic_indexes != NULL);
    return topic_indexes != NULL || level.topic_subquery_count > 0;
}

static bool
reads_written_table(const Analysis *analysis)
{
    return list_length(list_difference_oid(analysis->written_tables, analysis->read_tables)) <
           list_length(analysis->written_tables);
}

QueryProperties
analyze_query_properties(List *queries)
{
    Analysis analysis = {0};
    const char *stateless_construct =
        NULL; /* merges messages, and its result ignores the stored row */
    ListCell *cell;

    foreach (cell, queries)
    {
        int previous_write_count = list_length(analysis.written_tables);

        analysis.merging_construct = NULL;
        analysis.reads_old_row = false;
        analysis.topic_ctes = NIL;
        if (!analyze_query(&analysis, lfirst(cell), NULL) || analysis.merging_construct != NULL)
            analysis.properties.depends_on_batch_boundaries = true;
        if (analysis.merging_construct != NULL && !analysis.reads_old_row &&
            list_length(analysis.written_tables) > previous_write_count)
            stateless_construct = analysis.merging_construct;
    }
    if (analysis.properties.comparing_construct == NULL && !reads_written_table(&analysis))
        analysis.properties.comparing_construct = stateless_construct;
    analysis.properties.depends_on_batch_boundaries |=
        reads_written_table(&analysis) ||
        (analysis.has_ungrouped_aggregate && list_length(analysis.topic_tables) > 1) ||
        list_length(list_union_oid(NIL, analysis.written_tables)) <
            list_length(analysis.written_tables);
    return analysis.properties;
}
