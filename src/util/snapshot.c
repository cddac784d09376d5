#include "postgres.h"

#include "tcop/pquery.h"
#include "utils/snapmgr.h"

#include "util/snapshot.h"

static bool
is_only_expression(const QueryDesc *query, const Node *call_expression)
{
    const Plan *plan = query->plannedstmt->planTree;

    return query->operation == CMD_SELECT && IsA(plan, Result) && outerPlan(plan) == NULL &&
           query->plannedstmt->subplans == NIL && list_length(plan->targetlist) == 1 &&
           (Node *) linitial_node(TargetEntry, plan->targetlist)->expr == call_expression;
}

/* PortalStart has registered the snapshot twice, and PortalRunSelect has pushed it. */
bool
release_statement_snapshot(FunctionCallInfo fcinfo)
{
    QueryDesc *query = ActivePortal ? ActivePortal->queryDesc : NULL;

    if (query == NULL || !is_only_expression(query, fcinfo->flinfo->fn_expr) ||
        CurrentResourceOwner != ActivePortal->resowner || GetActiveSnapshot() != query->snapshot)
        return false;
    UnregisterSnapshot(query->snapshot);
    UnregisterSnapshot(query->estate->es_snapshot);
    query->snapshot = query->estate->es_snapshot = InvalidSnapshot;
    PopActiveSnapshot();
    return true;
}

void
restore_statement_snapshot(void)
{
    QueryDesc *query = ActivePortal->queryDesc;

    PushActiveSnapshot(GetTransactionSnapshot());
    query->snapshot = RegisterSnapshot(GetActiveSnapshot());
    query->estate->es_snapshot = RegisterSnapshot(query->snapshot);
}
