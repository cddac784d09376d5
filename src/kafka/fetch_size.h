/*
 * Adapts a consumer's fetch size to the compression ratio and to quotas.
 *
 * Kafka limits compressed bytes, and librdkafka decompresses a whole response at once. Its queue
 * size limit also excludes keys and headers. A fixed size is therefore either slow for typical
 * messages or uses gigabytes for highly compressed ones. So a consumer starts with a small size,
 * measures the memory used per fetched byte, and is replaced by one with a suitable size.
 * librdkafka cannot change the size of an existing handle.
 */
#pragma once

#include "kafka/client.h"

typedef struct FetchSize
{
    int bytes;           /* per response; a larger record batch is still returned whole */
    int queued_messages; /* queue length at which librdkafka stops fetching */
} FetchSize;

#define MIN_FETCH_BYTES 1024
#define INITIAL_FETCH_SIZE ((FetchSize) {8 << 10, 100})

/*
 * Returns true and sets *new_size if the size is far too large, or if can_grow and it is far too
 * small.
 */
bool fetch_size_fit_memory(Client *consumer, bool can_grow, FetchSize *new_size);

/*
 * For a throttled consumer. Returns true and sets a smaller *new_size if the current size wastes
 * much of the quota. record_batch_bytes is the size of a typical record batch, or 0 if unknown.
 */
bool fetch_size_fit_quota(Client *consumer, int64 record_batch_bytes, FetchSize *new_size);
