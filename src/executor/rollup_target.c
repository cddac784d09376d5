#include "postgres.h"

#include "access/genam.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "nodes/makefuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/plancat.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "executor/rollup_target.h"

/* The range table index of the table in a stored constraint, default or index expression. */
#define STORED_VARNO 1

static Oid
get_target_oid(const Rollup *rollup)
{
    return rt_fetch(rollup->statement->resultRelation, rollup->statement->rtable)->relid;
}

static int
get_column_bit(AttrNumber column_number)
{
    return column_number - FirstLowInvalidHeapAttributeNumber;
}

/* The columns that DO UPDATE sets, and the whole row. A partition may number them differently. */
static Bitmapset *
get_updated_columns(const Rollup *rollup, Oid table_oid)
{
    Bitmapset *column_set = bms_make_singleton(get_column_bit(InvalidAttrNumber));
    ListCell *cell;

    foreach (cell, rollup->statement->onConflict->onConflictSet)
    {
        const char *column_name =
            get_attname(get_target_oid(rollup), lfirst_node(TargetEntry, cell)->resno, false);

        column_set = bms_add_member(column_set, get_column_bit(get_attnum(table_oid, column_name)));
    }
    return column_set;
}

static bool
has_user_trigger(Relation table)
{
    for (int i = 0; table->trigdesc != NULL && i < table->trigdesc->numtriggers; i++)
    {
        const Trigger *trigger = &table->trigdesc->triggers[i];

        if (!trigger->tgisinternal &&
            (TRIGGER_FOR_INSERT(trigger->tgtype) || TRIGGER_FOR_UPDATE(trigger->tgtype)))
            return true;
    }
    return false;
}

static void
add_index_columns(Relation index_relation, Bitmapset **column_set)
{
    for (int i = 0; i < index_relation->rd_index->indnkeyatts; i++)
        if (index_relation->rd_index->indkey.values[i] != InvalidAttrNumber)
            *column_set = bms_add_member(
                *column_set, get_column_bit(index_relation->rd_index->indkey.values[i]));
    pull_varattnos((Node *) RelationGetIndexExpressions(index_relation), STORED_VARNO, column_set);
    pull_varattnos((Node *) RelationGetIndexPredicate(index_relation), STORED_VARNO, column_set);
}

/* The columns that a constraint other than NOT NULL checks, or that a generated column reads. */
static Bitmapset *
get_constrained_columns(Relation table)
{
    const TupleConstr *constraints = RelationGetDescr(table)->constr;
    Bitmapset *column_set = NULL;
    ListCell *cell;

    for (int i = 0; constraints != NULL && i < constraints->num_check; i++)
        pull_varattnos(stringToNode(constraints->check[i].ccbin), STORED_VARNO, &column_set);
    for (int i = 0; constraints != NULL && i < constraints->num_defval; i++)
        pull_varattnos(stringToNode(constraints->defval[i].adbin), STORED_VARNO, &column_set);
    foreach (cell, RelationGetFKeyList(table))
    {
        const ForeignKeyCacheInfo *foreign_key = lfirst(cell);

        for (int i = 0; i < foreign_key->nkeys; i++)
            column_set = bms_add_member(column_set, get_column_bit(foreign_key->conkey[i]));
    }
    foreach (cell, RelationGetIndexList(table))
    {
        Relation index_relation = index_open(lfirst_oid(cell), AccessShareLock);

        if (index_relation->rd_index->indisunique || index_relation->rd_index->indisexclusion)
            add_index_columns(index_relation, &column_set);
        index_close(index_relation, AccessShareLock);
    }
    return column_set;
}

static bool
table_observes_updates(const Rollup *rollup, Oid table_oid)
{
    Relation table = table_open(table_oid, NoLock);
    bool observes_updates =
        has_user_trigger(table) ||
        bms_overlap(get_constrained_columns(table), get_updated_columns(rollup, table_oid));

    table_close(table, NoLock);
    return observes_updates;
}

/* Check options come from row security policies and from views WITH CHECK OPTION. */
static bool
check_options_observe_updates(const Rollup *rollup)
{
    Bitmapset *column_set = NULL;
    ListCell *cell;

    foreach (cell, rollup->statement->withCheckOptions)
    {
        Node *condition = lfirst_node(WithCheckOption, cell)->qual;

        if (checkExprHasSubLink(condition))
            return true;
        pull_varattnos(condition, rollup->statement->resultRelation, &column_set);
    }
    return bms_overlap(column_set, get_updated_columns(rollup, get_target_oid(rollup)));
}

bool
target_observes_updates(const Rollup *rollup)
{
    Oid target_oid = get_target_oid(rollup);
    ListCell *cell;

    foreach (cell, rollup->statement->onConflict->onConflictSet)
        if (get_typtype(get_atttype(target_oid, lfirst_node(TargetEntry, cell)->resno)) ==
            TYPTYPE_DOMAIN)
            return true;
    foreach (cell, find_all_inheritors(target_oid, AccessShareLock, NULL))
        if (table_observes_updates(rollup, lfirst_oid(cell)))
            return true;
    return check_options_observe_updates(rollup);
}

bool
target_column_is_not_null(const Rollup *rollup, AttrNumber column_number)
{
    Relation table = table_open(get_target_oid(rollup), NoLock);
    bool is_not_null = TupleDescAttr(RelationGetDescr(table), column_number - 1)->attnotnull;

    table_close(table, NoLock);
    return is_not_null;
}

/* infer_arbiter_indexes reads only root->parse, and expects its expressions to be simplified. */
static List *
get_arbiter_indexes(const Query *statement)
{
    Query simplified_statement = *statement;
    OnConflictExpr conflict_clause = *statement->onConflict;
    PlannerInfo root = {.type = T_PlannerInfo, .parse = &simplified_statement};
    Expr *arbiter_predicate = (Expr *) eval_const_expressions(NULL, conflict_clause.arbiterWhere);

    conflict_clause.arbiterElems =
        (List *) eval_const_expressions(NULL, (Node *) conflict_clause.arbiterElems);
    conflict_clause.arbiterWhere =
        (Node *) make_ands_implicit(canonicalize_qual(arbiter_predicate, false));
    simplified_statement.onConflict = &conflict_clause;
    return infer_arbiter_indexes(&root);
}

static Expr *
build_column_reference(const Rollup *rollup, AttrNumber column_number)
{
    Oid type_oid;
    int32 typmod;
    Oid collation_oid;

    get_atttypetypmodcoll(get_target_oid(rollup), column_number, &type_oid, &typmod,
                          &collation_oid);
    return (Expr *) makeVar(STORED_VARNO, column_number, type_oid, typmod, collation_oid, 0);
}

static List *
build_null_key_conditions(const Rollup *rollup, Relation index_relation)
{
    List *key_expressions = RelationGetIndexExpressions(index_relation);
    List *conditions = NIL;
    ListCell *cell;

    for (int i = 0; i < index_relation->rd_index->indnkeyatts; i++)
    {
        AttrNumber column_number = index_relation->rd_index->indkey.values[i];

        if (column_number != InvalidAttrNumber && !target_column_is_not_null(rollup, column_number))
            key_expressions =
                lappend(key_expressions, build_column_reference(rollup, column_number));
    }
    foreach (cell, key_expressions)
    {
        NullTest *null_test = makeNode(NullTest);

        null_test->arg = lfirst(cell);
        null_test->nulltesttype = IS_NULL;
        null_test->location = -1;
        conditions = lappend(conditions, null_test);
    }
    return conditions;
}

static BooleanTest *
build_outside_index_condition(List *index_predicate)
{
    BooleanTest *test = makeNode(BooleanTest);

    test->arg = make_ands_explicit(index_predicate);
    test->booltesttype = IS_NOT_TRUE;
    test->location = -1;
    return test;
}

List *
build_unmatched_key_conditions(const Rollup *rollup, Bitmapset **key_columns)
{
    List *conditions = NIL;
    ListCell *cell;

    foreach (cell, get_arbiter_indexes(rollup->statement))
    {
        Relation index_relation = index_open(lfirst_oid(cell), AccessShareLock);
        List *index_predicate = RelationGetIndexPredicate(index_relation);

        if (!index_relation->rd_index->indnullsnotdistinct)
            conditions = list_concat(conditions, build_null_key_conditions(rollup, index_relation));
        if (index_predicate != NIL)
            conditions = lappend(conditions, build_outside_index_condition(index_predicate));
        add_index_columns(index_relation, key_columns);
        index_close(index_relation, AccessShareLock);
    }
    return conditions;
}
