/*
 * Sets per_batch for the pipelines that 0.1.0 stored, which have NULL there.
 *
 * The value depends on the pipeline's SQL, which its owner cannot parse until a restore has
 * finished. So the update migrates all pipelines, and pipeline_open migrates a restored one before
 * it can run.
 */
#pragma once

/* Does nothing unless per_batch is NULL for the pipeline called pipeline_name. */
void migrate_per_batch(const char *pipeline_name);
