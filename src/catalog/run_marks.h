/*
 * The table run_marks, which records the pipelines that may run in this database.
 *
 * Its rows are not dumped and contain the database's OID, so a restored or copied database has no
 * valid row until a pipeline is started there. A row also holds the pipeline's generation, a number
 * that changes whenever a control function changes the pipeline.
 */
#pragma once

/* The generation of a pipeline that was restored or copied, and has not been started since. */
#define NO_GENERATION 0

/* The name of the run mark that lets the publishers run. It is not a valid pipeline name. */
#define PUBLISHERS_RUN_MARK ""

/* Returns NO_GENERATION if the pipeline does not exist or may not run in this database. */
int64 pipeline_get_generation(const char *pipeline_name);

/* Starts a new generation. A pipeline at NO_GENERATION stays there unless may_run is true. */
void pipeline_start_generation(const char *pipeline_name, bool may_run);

/* Records that every message before stop_at is loaded. The next generation clears the flag. */
void pipeline_mark_finished(const char *pipeline_name);

/* Returns false in a restored or copied database, until a pipeline is started there. */
bool can_run_publishers(void);
