/* Appends the output of INSERT statements to the outbox, and wakes the publisher. */
#pragma once

#include "fdw/insert.h"

/* The total payload size that this process has appended, including uncommitted rows. */
extern int64 outbox_appended_bytes;

/* Routes inserts into topics to the outbox. */
void outbox_init(void);

/* Adds a row, and returns its id. The publisher is woken when the transaction commits. */
int64 outbox_append(const Destination *destination, StringInfo packed_messages, int message_count);

/*
 * Moves a foreign server's queues to new_name. The tables store the server's name, because a dump
 * does not keep OIDs.
 */
void outbox_rename_server(const char *old_name, const char *new_name);
