/*
 * Schedules the refresh of a publisher's checkpoints, published offsets and owner records.
 *
 * Kafka deletes a group's offsets offsets.retention.minutes after their last commit. A running
 * server commits them again well before that, so a missing checkpoint means that no server has run
 * for that long, and that this one may be an old backup. The schedule is stored in the publisher's
 * job in shared memory, which outlives the process. A new job is due immediately.
 */
#pragma once

#include "kafka/client.h"

/* Returns whether a refresh is due, and if so schedules the next one. */
bool refresh_start_if_due(void);

/* Derives the interval from the broker's retention, which is requested once for each refresh. */
void refresh_update_interval(Client *producer);
