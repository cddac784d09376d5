/* Gives a restored or copied database its own identity in Kafka. */
#pragma once

/*
 * Enables the publishers of this database under a new identity, unless they are already enabled.
 * Raises an error if the database is a logical replication subscriber of the extension's tables.
 */
void identity_adopt_database(void);
