/*
 * Makes a rollup over a batch give the result of running it once for each message.
 *
 * For most data the two agree. They can differ if an aggregate skips a NULL that would have reached
 * the stored row, if ON CONFLICT does not match a group's key, if a total overflows and returns to
 * its range, or if a cast changes the order of values. A guard is a condition that the planner hook
 * adds to the statement, and that raises cardinality_violation in those cases. The caller then
 * retries with fewer messages (batch_limit.h), and runs a single message without guards.
 *
 * Guards are built whenever the statement is planned, so they follow changes of the target table.
 */
#pragma once

#include "nodes/params.h"
#include "nodes/parsenodes.h"

/* Installs the planner hook. */
void rollup_guards_init(void);

/* Whether guards can cover rollup. A rollup without guards must run once for each message. */
bool rollup_can_be_guarded(const Query *statement);

/* The parameters with which a guarded statement must be executed. */
ParamListInfo rollup_guards_build_parameters(bool has_multi_row_message);

/* The texts of the statements that get guards if they are planned now, or NIL. */
extern List *guarded_statement_texts;
