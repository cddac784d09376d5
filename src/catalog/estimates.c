#include "postgres.h"

#include "catalog/namespace.h"
#include "optimizer/plancat.h"
#include "utils/lsyscache.h"
#include "utils/selfuncs.h"

#include "catalog/estimates.h"
#include "catalog/query.h"

#define ASSUMED_ROW_COUNT 1000000
#define ASSUMED_TABLE_PAGES 20000
#define ASSUMED_INDEX_PAGES 5000
#define ASSUMED_INDEX_HEIGHT 2

bool use_fixed_estimates;

static get_relation_info_hook_type next_size_hook;
static get_relation_stats_hook_type next_statistics_hook;

static bool
needs_fixed_estimates(Oid relid)
{
    return use_fixed_estimates &&
           get_rel_namespace(relid) == get_namespace_oid(EXTENSION_NAME, true);
}

static void
set_relation_size(PlannerInfo *root, Oid relid, bool is_parent, RelOptInfo *relation_info)
{
    ListCell *cell;

    if (next_size_hook != NULL)
        next_size_hook(root, relid, is_parent, relation_info);
    if (!needs_fixed_estimates(relid))
        return;
    relation_info->pages = ASSUMED_TABLE_PAGES;
    relation_info->tuples = ASSUMED_ROW_COUNT;
    relation_info->allvisfrac = 0;
    foreach (cell, relation_info->indexlist)
    {
        IndexOptInfo *index_info = lfirst(cell);

        index_info->pages = ASSUMED_INDEX_PAGES;
        index_info->tuples = ASSUMED_ROW_COUNT;
        index_info->tree_height = ASSUMED_INDEX_HEIGHT;
    }
}

/* Returning true with no statistics tuple makes the planner use its default selectivities. */
static bool
hide_column_statistics(PlannerInfo *root, RangeTblEntry *range_table_entry,
                       AttrNumber column_number, VariableStatData *statistics)
{
    if (range_table_entry->rtekind == RTE_RELATION &&
        needs_fixed_estimates(range_table_entry->relid))
        return true;
    return next_statistics_hook != NULL &&
           next_statistics_hook(root, range_table_entry, column_number, statistics);
}

void
install_estimate_hooks(void)
{
    next_size_hook = get_relation_info_hook;
    get_relation_info_hook = set_relation_size;
    next_statistics_hook = get_relation_stats_hook;
    get_relation_stats_hook = hide_column_statistics;
}
