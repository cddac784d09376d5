/* Whether the server has enough background worker slots for the pipelines. */
#pragma once

/* Returns by how many the required background workers exceed max_worker_processes, or 0. */
int count_missing_worker_slots(void);
