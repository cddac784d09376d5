/* Inspects the table that a rollup writes. The caller must hold a lock on that table. */
#pragma once

#include "executor/rollup.h"

/*
 * A batch stores only the last value of each total. Returns whether a trigger, constraint, domain,
 * policy or generated column of the target or its partitions would see the values in between.
 */
bool target_observes_updates(const Rollup *rollup);

/*
 * Returns conditions on the proposed row. If one is true, ON CONFLICT would not match a second
 * copy of that row: its key has a NULL, or it is outside a partial index. Adds the columns that
 * are in those indexes to *key_columns, numbered as by pull_varattnos.
 */
List *build_unmatched_key_conditions(const Rollup *rollup, Bitmapset **key_columns);

bool target_column_is_not_null(const Rollup *rollup, AttrNumber column_number);
