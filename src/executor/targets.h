/* Checks whether the tables that a pipeline writes already contain rows. */
#pragma once

#include "executor/pipeline_query.h"

/* Returns whether loading from the earliest offset could duplicate rows in a target of query. */
bool query_could_duplicate_rows(const PipelineQuery *query);
