/*
 * Controls deferred constraints while a pipeline's SQL runs.
 *
 * A run defers all constraints and checks them at its end, so that a message that violates one
 * becomes a dead letter. But SET CONSTRAINTS affects the whole transaction, and create_pipeline,
 * diagnose and replay run in the caller's transaction. So a run restores the caller's constraint
 * modes afterwards. If the caller has pending checks, a run sets no mode, and its checks follow the
 * caller's modes like those of any other statement.
 */
#pragma once

/* Whether this transaction has trigger events queued that SET CONSTRAINTS could fire. */
bool constraints_are_pending(void);

/*
 * Call these before and after a run, in a transaction or subtransaction that contains only that
 * run, and only if constraints_are_pending returned false. The second raises any violation.
 */
void constraints_defer(void);
void constraints_check_and_restore(void);
