/*
 * The unlogged table crash_witnesses, which detects that crash recovery has reset unlogged tables.
 *
 * A pipeline with an unlogged target has a row here, and the target's name in the logged column
 * run_marks.unlogged_target. If the name is set and the row is missing, the target was truncated.
 */
#pragma once

/* Returns the name of the pipeline's unlogged target if a crash has truncated it, or else NULL. */
char *crash_witnesses_find_truncated_target(const char *pipeline_name);

/*
 * Records the name of the pipeline's unlogged target. target_table_name is NULL if there is none.
 */
void crash_witnesses_record_target(const char *pipeline_name, const char *target_table_name);

/* Clears the recorded target if a crash has truncated it. */
void crash_witnesses_clear_truncated_target(const char *pipeline_name);
