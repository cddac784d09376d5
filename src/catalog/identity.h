/*
 * The table weblog_ingest.identity. Its only row has the UUID in the names of this database's
 * checkpoints and transactional ids.
 */
#pragma once

/* Generates a new identity, and stores the old one as previous_id. */
void identity_generate_new(void);

/*
 * Advances the id sequences of outbox, dead_letters and unpublished to their maximum ids. Logical
 * replication copies rows, but not sequences.
 */
void identity_sync_sequences(void);
