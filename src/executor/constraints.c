#include "postgres.h"

#include "access/xact.h"
#include "commands/trigger.h"
#include "miscadmin.h"

#include "catalog/system_catalogs.h"
#include "executor/constraints.h"

bool
constraints_are_pending(void)
{
    /* A transaction without an ID has written no row, so it has queued no trigger event. */
    if (!TransactionIdIsValid(GetTopTransactionIdIfAny()))
        return false;

    List *relids = system_catalogs_find_deferrable_trigger_tables();

    for (int i = 0; i < list_length(relids); i++)
        if (AfterTriggerPendingOnRel(list_nth_oid(relids, i)))
            return true;
    return false;
}

static void
set_all_constraints(bool is_deferred)
{
    AfterTriggerSetState(&(ConstraintsSetStmt){T_ConstraintsSetStmt, NIL, is_deferred});
}

void
constraints_defer(void)
{
    /* PostgreSQL does not allow deferred triggers in a security-restricted operation. */
    set_all_constraints(!InSecurityRestrictedOperation());
}

void
constraints_check_and_restore(void)
{
    set_all_constraints(false);
    if (!IsSubTransaction())
        return;

    /*
     * The previous modes cannot be read, but the rollback of a subtransaction restores them. These
     * calls perform only that step of a rollback. They also discard the run's trigger events, which
     * have all fired.
     */
    AfterTriggerEndSubXact(false);
    AfterTriggerBeginSubXact();
}
