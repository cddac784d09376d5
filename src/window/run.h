/* Runs a window's SQL with the privileges of its pipeline's owner. */
#pragma once

#include "executor/pipeline_query.h"
#include "executor/owner.h"
#include "catalog/window_definitions.h"

/* Plans the SQL, and locks its tables. The result is freed with the current memory context. */
Statements *window_prepare_statements(const Window *window, const PipelineQuery *query);

/* Runs every statement for the period that ends at end, under snapshot. Needs a subtransaction. */
void window_run_period(const Window *window, const PipelineQuery *query,
                       const Statements *statements, TimestampTz period_end, Snapshot snapshot);

/* Switches to the pipeline's owner and the window's search path. See executor/owner.h. */
CallerState window_switch_to_owner(const Window *window, const Pipeline *pipeline);
