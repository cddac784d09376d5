/*
 * Restarts a worker whose fetch responses decompress to far more memory than the fetch size allows.
 *
 * The fetch size follows the measured compression ratio (fetch_size.h). If the ratio rises
 * suddenly, librdkafka decompresses and parses megabytes of records in one call, which cannot be
 * interrupted and queues nothing before it returns. Only the exit of the process stops it. So a
 * thread cancels the worker, and the next worker starts with small fetches.
 *
 * The measure is the number of page faults of each broker thread since its latest fetch response
 * arrived. That excludes the memory of SQL, of caches and of earlier responses.
 */
#pragma once

#include "kafka/client.h"

/* Starts to monitor consumer. Only for a background process that exits when it is cancelled. */
void watchdog_monitor_consumer(Client *consumer);

/* Returns whether the watchdog has sent the query cancel signal. */
bool watchdog_has_fired(void);

/*
 * Returns freed memory to the operating system if the process is large. Each broker thread has its
 * own malloc arena, which would otherwise stay at the peak size of the whole queue.
 */
void watchdog_trim_memory(void);
