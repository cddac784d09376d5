/*
 * Copies the committed offsets to the pipeline's Kafka group. Only weblog_ingest.offsets determines
 * where reading resumes.
 */
#pragma once

#include "consumer/fetch.h"

/* Commits the offsets to the Kafka group, asynchronously and at a limited rate. */
void commit_group_offsets_if_due(Fetcher *fetcher, Client *metadata_client);

/* Commits the offsets before the worker exits, and waits for the response with a short timeout. */
void commit_final_group_offsets(const Fetcher *fetcher, Client *metadata_client);
