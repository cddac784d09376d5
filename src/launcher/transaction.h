/*
 * Transaction control for a worker, publisher or probe. Each function preserves the current memory
 * context.
 */
#pragma once

/* Exits the process if the extension is dropped or its version differs from the library's. */
void transaction_begin(void);

/* Returns only once the commit is durable, on a synchronous standby too. */
void transaction_commit(void);

void transaction_abort(void);
