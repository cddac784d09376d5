/* Blocks a pipeline's worker while its outbox backlog exceeds a limit. */
#pragma once

#include "pipeline/worker_state.h"

/*
 * Whether the pipeline's backlog is below MAX_BACKLOG_BYTES. Queries it, in its own transaction,
 * only after each CHECK_INTERVAL_BYTES of output. Raises an error once the limit has been exceeded
 * for BACKPRESSURE_TIMEOUT_MS.
 */
bool outbox_has_capacity(WorkerState *state);
