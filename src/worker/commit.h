/* Commits a batch: target rows, dead letters and offsets in the same transaction. */
#pragma once

#include "consumer/fetch.h"

/*
 * Commits all messages of pending_batch, which must be sealed, verified and decoded. Raises an
 * error at the first rejected message if on_error is stop. Exits the process if the pipeline has
 * changed.
 */
void commit_batch(Fetcher *fetcher, const PendingBatch *pending_batch);
