/* The configuration parameters of pipelines. A pipeline option of the same name overrides one. */
#pragma once

#include "util/text.h"

#define MAX_WORKERS 64
#define MAX_BATCH_SIZE 1000000
#define MAX_BATCH_TIMEOUT_MS (3600 * 1000)

typedef enum OnError
{
    ON_ERROR_DEAD_LETTER,
    ON_ERROR_NULL,
    ON_ERROR_STOP
} OnError;

extern const EnumOption on_error_names[];

typedef struct PipelineSettings
{
    bool enabled;
    int max_pipelines;
    char *group_id;
    char *startup_mode;
    int on_error;
    int worker_count;
    int batch_size;
    int batch_timeout_ms;
    int max_dead_letter_kb;
    int dead_letter_retention_s;
    int stall_timeout_ms;
} PipelineSettings;

extern PipelineSettings pipeline_settings;

void pipeline_define_settings(void);

/*
 * Applies the extension's settings from ALTER DATABASE SET, which a session that started before
 * that command does not have. They last until the current GUC nesting level ends.
 */
void apply_database_settings(void);
