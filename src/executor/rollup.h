/* Recognizes a rollup: an upsert that merges count, sum, min and max by group into stored rows. */
#pragma once

#include "nodes/parsenodes.h"

/* One aggregate of a rollup, with the column that stores it. */
typedef struct RollupColumn
{
    TargetEntry *inserted; /* of the INSERT: the aggregate's result, cast to the column's type */
    TargetEntry *selected; /* of the SELECT */
    Aggref *aggregate;
    Node *merge;        /* old + excluded, least(old, excluded) or greatest(old, excluded) */
    int coalesce_count; /* how many of the two operands are written as coalesce(operand, 0) */
} RollupColumn;

typedef struct Rollup
{
    Query *statement;
    Query *select;
    List *columns;           /* of RollupColumn */
    List *other_assignments; /* of DO UPDATE SET; they read neither the old nor the proposed row */
} Rollup;

/* Returns NULL if the statement is not a rollup. The result points into the statement. */
Rollup *rollup_analyze(const Query *statement);

/* Whether the new value of any column is computed from the row's old values. */
bool depends_on_old_row(const Query *statement);
