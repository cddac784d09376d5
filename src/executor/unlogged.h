/*
 * Detects that crash recovery has truncated an unlogged table that a pipeline writes. The
 * pipeline's offsets survive such a crash, so its rows would be lost silently. See
 * catalog/crash_witnesses.h.
 */
#pragma once

#include "executor/pipeline_query.h"

/* Returns the name of an unlogged target of query, or of a partition of one; or NULL. */
char *find_unlogged_target(const PipelineQuery *query);

/*
 * Called when a worker starts. Raises an error if an unlogged target was truncated. Otherwise
 * records the current unlogged target, for the next check.
 */
void check_unlogged_targets(const PipelineQuery *query);

/* Clears the truncation error. Called by control functions such as start and seek. */
void clear_unlogged_target_error(const char *pipeline_name);
