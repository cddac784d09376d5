/*
 * The options of create_pipeline and alter_pipeline.
 *
 * One descriptor table in pipeline_options.c drives validation, storage, the argument reset, and
 * the comparison for or_replace. A new option needs a row in that table, a column of the same name
 * in weblog_ingest.pipelines, and an argument of the same name in the SQL functions.
 */
#pragma once

#include "fmgr.h"

/*
 * Validates the options of the call and stores them for the pipeline pipeline_name, which must be
 * locked exclusively. Also checks the pipeline's query if an option affects it. If
 * resets_all_options is true, each resettable option that the call omits is restored to its
 * default.
 */
void apply_pipeline_options(FunctionCallInfo fcinfo, const char *pipeline_name,
                            bool resets_all_options);

/* Returns the stored values of all options as one string, for an equality comparison. */
char *serialize_pipeline_options(const char *pipeline_name);
