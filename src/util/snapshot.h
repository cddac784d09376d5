/* Lets an SQL function wait without blocking the pruning of other sessions' row versions. */
#pragma once

#include "fmgr.h"

/*
 * Releases the snapshot of the calling statement, if that is "SELECT function(...)" and therefore
 * reads nothing after the call. Returns whether it did. Snapshots that the transaction or a cursor
 * holds stay. Unless it raises an error, the function must then call restore_statement_snapshot.
 */
bool release_statement_snapshot(FunctionCallInfo fcinfo);

/* Gives the calling statement a new snapshot. */
void restore_statement_snapshot(void);
