/*
 * Bounds the cost per message while another session holds an old snapshot.
 *
 * Each commit updates the same few rows of the extension's tables. While a snapshot, such as
 * pg_dump's, prevents pruning, each access to those rows traverses all their versions. The worker
 * then delays commits, so that these updates use a fixed fraction of the CPU. Batch size and
 * latency increase, and the number of row versions grows only with the square root of the elapsed
 * time. A full batch is never delayed, and without such a snapshot no batch is.
 */
#pragma once

#include "util/clock.h"

/* Returns the CPU time of the calling thread in microseconds. */
int64 get_thread_cpu_time(void);

/*
 * Returns the minimum delay before repeating the table updates made since cpu_time_at_start. Call
 * it in the transaction that made them.
 */
long pacing_get_delay_ms(int64 cpu_time_at_start);
