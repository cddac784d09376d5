/*
 * Analyzes whether a pipeline's SQL may run once for a whole batch.
 *
 * The result of a pipeline is defined as that of running its SQL once for each message, in order.
 * Batches are used only where they give the same result. docs/pipelines.md has the rules for users.
 */
#pragma once

#include "nodes/parsenodes.h"

/* The properties of the statements that affect batching. Functions and triggers are ignored. */
typedef struct QueryProperties
{
    const char *comparing_construct;  /* the SQL construct that compares messages, if any */
    bool has_grouping;                /* groups, aggregates or deduplicates topic rows */
    bool depends_on_batch_boundaries; /* the result can change with the batch size */
    bool overwrites_rows;             /* updates or deletes rows, other than as a rollup */
    bool has_upsert;                  /* has ON CONFLICT DO UPDATE */
    bool has_rollup;                  /* see rollup.h */
} QueryProperties;

/* queries is a list of rewritten Query nodes, in which views are expanded. */
QueryProperties analyze_query_properties(List *queries);
