#include "postgres.h"

#include "catalog/identity.h"
#include "catalog/query.h"

#define SYNC_SEQUENCE_SQL(table)                                                                   \
    "SELECT setval('weblog_ingest." table "_id_seq', max(id)) FROM weblog_ingest." table           \
    " HAVING max(id) >= (SELECT last_value FROM weblog_ingest." table "_id_seq)"

void
identity_generate_new(void)
{
    catalog_execute("WITH deleted_identity AS (DELETE FROM weblog_ingest.identity RETURNING id)"
                    " INSERT INTO weblog_ingest.identity (previous_id, adopted_at)"
                    " SELECT min(id::text)::uuid, clock_timestamp() FROM deleted_identity",
                    0, NULL);
}

void
identity_sync_sequences(void)
{
    catalog_execute(SYNC_SEQUENCE_SQL("outbox"), 0, NULL);
    catalog_execute(SYNC_SEQUENCE_SQL("dead_letters"), 0, NULL);
    catalog_execute(SYNC_SEQUENCE_SQL("unpublished"), 0, NULL);
}
