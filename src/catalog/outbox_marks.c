#include "postgres.h"

#include "catalog/outbox_marks.h"
#include "catalog/query.h"

static List *
read_text_list(Rows rows, const char *column_name)
{
    List *text_values = NIL;

    for (int i = 0; i < rows.count; i++)
        text_values = lappend(text_values, get_text_column(rows, i, column_name));
    return text_values;
}

QueueRecord
outbox_marks_load(QueueKey key)
{
    Rows rows = execute_catalog_query(
        "SELECT number, coalesce(token, '') AS token, claim_token, accepted, replays_in_doubt,"
        "  id::text AS database_identity,"
        "  CASE WHEN previous_id IS NOT NULL THEN adopted_at END AS adopted_at,"
        "  previous_id::text AS previous_identity, m.identity::text AS writer_identity,"
        "  kafka_name, coalesce(progress, '') AS progress,"
        "  error, retry_at = 'infinity' AS is_stopped, owner, term, requested"
        " FROM weblog_ingest.identity"
        " LEFT JOIN weblog_ingest.outbox_marks m ON" MATCHES_QUEUE_KEY,
        QUEUE_KEY_ARGS(key));

    if (rows.count == 0)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("table \"weblog_ingest.identity\" is empty"),
                errhint("Call weblog_ingest.start for any pipeline."));
    return (QueueRecord){.checkpoint_number = get_int64_column(rows, 0, "number"),
                         .checkpoint_metadata = get_text_column(rows, 0, "token"),
                         .checkpoint_name = get_text_column(rows, 0, "kafka_name"),
                         .writer_identity = get_text_column(rows, 0, "writer_identity"),
                         .published_offsets = get_text_column(rows, 0, "progress"),
                         .claim_metadata = get_text_column(rows, 0, "claim_token"),
                         .is_accepted = get_bool_column(rows, 0, "accepted"),
                         .has_replays_in_doubt = get_bool_column(rows, 0, "replays_in_doubt"),
                         .error = get_text_column(rows, 0, "error"),
                         .is_stopped = get_bool_column(rows, 0, "is_stopped"),
                         .owner = get_text_column(rows, 0, "owner"),
                         .term = get_int64_column(rows, 0, "term"),
                         .is_requested = get_bool_column(rows, 0, "requested"),
                         .identity = get_text_column(rows, 0, "database_identity"),
                         .previous_identity = get_text_column(rows, 0, "previous_identity"),
                         .adopted_at = get_timestamp_column(rows, 0, "adopted_at")};
}

void
outbox_marks_touch_row(QueueKey key)
{
    execute_catalog_query(
        "INSERT INTO weblog_ingest.outbox_marks AS m VALUES ($1, $2, $3)"
        " ON CONFLICT (server, mapped_role, topic) DO UPDATE SET number = m.number",
        QUEUE_KEY_ARGS(key));
}

List *
outbox_marks_list_refreshable_topics(const char *server_name, Oid mapped_role)
{
    Rows rows = execute_catalog_query(
        "SELECT topic FROM weblog_ingest.outbox_marks"
        " WHERE server = $1 AND mapped_role = $2::regrole AND identity IS NOT NULL"
        "  AND retry_at IS DISTINCT FROM 'infinity'"
        "  AND EXISTS (SELECT FROM pg_foreign_server WHERE srvname = $1)",
        make_text_arg(server_name), make_oid_arg(mapped_role));

    return read_text_list(rows, "topic");
}

List *
outbox_marks_list_pipeline_ids(QueueKey key)
{
    Rows rows =
        execute_catalog_query("SELECT p.id::text AS pipeline_id"
                              " FROM weblog_ingest.pipelines p, weblog_ingest.outbox_marks"
                              " WHERE" MATCHES_QUEUE_KEY " AND strpos(progress, p.id::text) > 0"
                              " UNION SELECT split_part(sources, ' ', 1) FROM weblog_ingest.outbox"
                              " WHERE" MATCHES_QUEUE_KEY " AND sources IS NOT NULL ORDER BY 1",
                              QUEUE_KEY_ARGS(key));

    return read_text_list(rows, "pipeline_id");
}

void
outbox_marks_store_checkpoint(QueueKey key, const QueueRecord *queue_record)
{
    Rows rows = execute_catalog_query(
        "UPDATE weblog_ingest.outbox_marks"
        " SET number = $4, token = $5, progress = $6, identity = $7::uuid, kafka_name = $8,"
        "  replays_in_doubt = $9, accepted = false, claim = NULL, claim_token = NULL"
        " WHERE" MATCHES_QUEUE_KEY,
        QUEUE_KEY_ARGS(key), make_int64_arg(queue_record->checkpoint_number),
        make_text_arg(queue_record->checkpoint_metadata),
        make_text_arg(queue_record->published_offsets),
        make_text_arg(queue_record->writer_identity), make_text_arg(queue_record->checkpoint_name),
        make_bool_arg(queue_record->has_replays_in_doubt));

    if (rows.count == 0)
        ereport(
            ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg(
                "could not find the row for topic \"%s\" in table \"weblog_ingest.outbox_marks\"",
                key.topic));
}

void
outbox_marks_store_published_offsets(QueueKey key, const char *published_offsets)
{
    execute_catalog_query("UPDATE weblog_ingest.outbox_marks SET progress = $4"
                          " WHERE" MATCHES_QUEUE_KEY " AND progress IS DISTINCT FROM $4",
                          QUEUE_KEY_ARGS(key), make_text_arg(published_offsets));
}

char *
outbox_marks_store_claim(QueueKey key, const OutboxIdList *row_ids, const char *metadata_suffix)
{
    Rows rows = catalog_execute_for_rowset(
        "UPDATE weblog_ingest.outbox_marks SET claim = $5, claim_token = gen_random_uuid() || $4"
        " WHERE" MATCHES_QUEUE_KEY " RETURNING claim_token",
        outbox_make_id_rowset(row_ids), ARGS(QUEUE_KEY_ARGS(key), make_text_arg(metadata_suffix)));

    return rows.count > 0 ? get_text_column(rows, 0, "claim_token") : NULL;
}

void
outbox_marks_clear_claim(QueueKey key)
{
    execute_catalog_query("UPDATE weblog_ingest.outbox_marks SET claim = NULL, claim_token = NULL"
                          " WHERE" MATCHES_QUEUE_KEY,
                          QUEUE_KEY_ARGS(key));
}

void
outbox_marks_store_batches_in_doubt(QueueKey key, const OutboxIdList *last_ids)
{
    catalog_execute_for_rowset(
        "UPDATE weblog_ingest.outbox_marks SET claim_token = NULL, claim = ARRAY("
        " SELECT id FROM weblog_ingest.outbox WHERE" MATCHES_QUEUE_KEY " AND batch_end = ANY ($4))"
        " WHERE" MATCHES_QUEUE_KEY,
        outbox_make_id_rowset(last_ids), ARGS(QUEUE_KEY_ARGS(key)));
}

#define STORE_ROWS_IN_DOUBT_SQL(condition)                                                         \
    "UPDATE weblog_ingest.outbox_marks SET claim = ids, claim_token = NULL FROM ("                 \
    " SELECT array_agg(id) AS ids, sum(messages) AS total FROM weblog_ingest.outbox"               \
    " WHERE" MATCHES_QUEUE_KEY " AND batch_end IS NULL AND " condition ") in_doubt_rows"           \
    " WHERE" MATCHES_QUEUE_KEY " AND ids IS NOT NULL"                                              \
    "  AND (NOT accepted OR EXISTS (SELECT unnest(ids) EXCEPT SELECT unnest(claim)))"              \
    " RETURNING total"

static bool
read_in_doubt_count(Rows rows, int64 *message_count)
{
    *message_count = rows.count > 0 ? get_int64_column(rows, 0, "total") : 0;
    return rows.count > 0;
}

bool
outbox_marks_store_inserts_in_doubt(QueueKey key, int64 max_id, TimestampTz max_created_at,
                                    int64 *message_count)
{
    Rows rows = execute_catalog_query(STORE_ROWS_IN_DOUBT_SQL("id <= $4 AND created_at <= $5"),
                                      QUEUE_KEY_ARGS(key), make_int64_arg(max_id),
                                      make_nullable_time_arg(max_created_at));

    return read_in_doubt_count(rows, message_count);
}

bool
outbox_marks_store_replays_in_doubt(QueueKey key, int64 *message_count)
{
    Rows rows =
        execute_catalog_query(STORE_ROWS_IN_DOUBT_SQL("pipeline IS NOT NULL"), QUEUE_KEY_ARGS(key));

    return read_in_doubt_count(rows, message_count);
}

/*
 * The join with pg_foreign_server prevents a row under the old name of a renamed server. A repeated
 * identical failure to refresh an idle queue writes nothing.
 */
void
outbox_marks_record_failure(QueueKey key, const char *failure_reason, bool requires_intervention,
                            int retry_delay_ms)
{
    execute_catalog_query(
        "WITH stored_queue AS (SELECT * FROM weblog_ingest.outbox_marks WHERE" MATCHES_QUEUE_KEY
        "),"
        " failure AS (SELECT CASE WHEN $5 THEN 'infinity'"
        "  WHEN (SELECT min(id) FROM weblog_ingest.outbox WHERE" MATCHES_QUEUE_KEY ") IS NOT NULL"
        "   OR (SELECT requested FROM stored_queue)"
        "  THEN now() + $6 * interval '1 ms' END AS retry_at)"
        " INSERT INTO weblog_ingest.outbox_marks"
        "  (server, mapped_role, topic, error, error_time, retry_at)"
        " SELECT $1, $2, $3, $4, now(), f.retry_at FROM failure f, pg_foreign_server"
        " WHERE srvname = $1 AND NOT EXISTS (SELECT FROM stored_queue s"
        "  WHERE s.retry_at = 'infinity'"
        "  OR (s.error = $4 AND s.retry_at IS NULL AND f.retry_at IS NULL))"
        " ON CONFLICT (server, mapped_role, topic) DO UPDATE"
        " SET error = $4, error_time = now(), retry_at = excluded.retry_at, requested = false",
        QUEUE_KEY_ARGS(key), make_text_arg(failure_reason), make_bool_arg(requires_intervention),
        make_int32_arg(retry_delay_ms));
}

void
outbox_marks_clear_failure(QueueKey key)
{
    execute_catalog_query("UPDATE weblog_ingest.outbox_marks SET retry_at = NULL"
                          " WHERE" MATCHES_QUEUE_KEY " AND retry_at < 'infinity'",
                          QUEUE_KEY_ARGS(key));
}

void
outbox_marks_record_error(QueueKey key, const char *error_message)
{
    execute_catalog_query("UPDATE weblog_ingest.outbox_marks SET error = $4, error_time = now()"
                          " WHERE" MATCHES_QUEUE_KEY,
                          QUEUE_KEY_ARGS(key), make_text_arg(error_message));
}

List *
outbox_marks_resume_queues(const char *topic_name, bool skip_in_doubt)
{
    List *queue_keys = NIL;
    Rows rows = execute_catalog_query(
        "WITH failed_queues AS (SELECT * FROM weblog_ingest.outbox_marks"
        "  WHERE topic = $1 AND (retry_at = 'infinity' OR accepted) FOR UPDATE),"
        " in_doubt_rows AS (SELECT ARRAY(SELECT unnest(claim) FROM failed_queues"
        "  WHERE NOT superseded) AS ids),"
        " deleted_rows AS (DELETE FROM weblog_ingest.outbox"
        "  WHERE $2 AND id = ANY ((TABLE in_doubt_rows)::bigint[])),"
        " rows_to_republish AS (UPDATE weblog_ingest.outbox SET source_starts = NULL"
        "  WHERE NOT $2 AND id = ANY ((TABLE in_doubt_rows)::bigint[]))"
        " UPDATE weblog_ingest.outbox_marks m SET retry_at = now(), superseded = false,"
        "  accepted = NOT f.superseded, replays_in_doubt = f.superseded AND f.replays_in_doubt,"
        "  claim = CASE WHEN NOT f.superseded OR f.claim_token IS NOT NULL THEN f.claim END,"
        "  claim_token = CASE WHEN f.superseded THEN f.claim_token END FROM failed_queues f"
        " WHERE (m.server, m.mapped_role, m.topic) = (f.server, f.mapped_role, f.topic)"
        " RETURNING m.server, m.mapped_role::oid AS mapped_role",
        make_text_arg(topic_name), make_bool_arg(skip_in_doubt));

    for (int i = 0; i < rows.count; i++)
    {
        QueueKey *key = palloc(sizeof(QueueKey));

        *key = (QueueKey){get_text_column(rows, i, "server"),
                          get_oid_column(rows, i, "mapped_role"), topic_name};
        queue_keys = lappend(queue_keys, key);
    }
    return queue_keys;
}

/* Selecting from pg_foreign_server prevents a row under the old name of a renamed server. */
void
outbox_marks_request_ownership(QueueKey key, const char *instance_id)
{
    execute_catalog_query(
        "INSERT INTO weblog_ingest.outbox_marks AS m (server, mapped_role, topic, requested)"
        " SELECT $1, $2, $3, true FROM pg_foreign_server WHERE srvname = $1"
        " ON CONFLICT (server, mapped_role, topic) DO UPDATE SET requested = true"
        " WHERE m.owner IS DISTINCT FROM $4",
        QUEUE_KEY_ARGS(key), make_text_arg(instance_id));
}

void
outbox_marks_store_owner(QueueKey key, const char *instance_id)
{
    execute_catalog_query(
        "UPDATE weblog_ingest.outbox_marks SET owner = $4, term = term + 1, requested = false"
        " WHERE" MATCHES_QUEUE_KEY,
        QUEUE_KEY_ARGS(key), make_text_arg(instance_id));
}

void
outbox_marks_store_superseding_owner(QueueKey key, const char *instance_id)
{
    execute_catalog_query(
        "UPDATE weblog_ingest.outbox_marks SET owner = $4, term = term + 1, superseded = true"
        " WHERE" MATCHES_QUEUE_KEY,
        QUEUE_KEY_ARGS(key), make_text_arg(instance_id));
}

#define SELECT_TERM_SQL                                                                            \
    "SELECT FROM weblog_ingest.outbox_marks WHERE" MATCHES_QUEUE_KEY " AND term = $4"

bool
outbox_marks_is_current_term(QueueKey key, int64 term, bool lock_row)
{
    Rows rows = execute_catalog_query(lock_row ? SELECT_TERM_SQL " FOR SHARE" : SELECT_TERM_SQL,
                                      QUEUE_KEY_ARGS(key), make_int64_arg(term));

    return rows.count > 0;
}

List *
outbox_marks_list_unnamed_checkpoints(const char *server_name)
{
    List *checkpoints = NIL;
    Rows rows = execute_catalog_query(
        "SELECT DISTINCT mapped_role::oid AS mapped_role, identity::text AS writer_identity"
        " FROM weblog_ingest.outbox_marks"
        " WHERE server = $1 AND identity IS NOT NULL AND kafka_name IS NULL",
        make_text_arg(server_name));

    for (int i = 0; i < rows.count; i++)
    {
        UnnamedCheckpoint *checkpoint = palloc(sizeof(UnnamedCheckpoint));

        *checkpoint = (UnnamedCheckpoint){get_oid_column(rows, i, "mapped_role"),
                                          get_text_column(rows, i, "writer_identity")};
        checkpoints = lappend(checkpoints, checkpoint);
    }
    return checkpoints;
}

void
outbox_marks_store_checkpoint_name(const char *server_name, const UnnamedCheckpoint *checkpoint,
                                   const char *checkpoint_name)
{
    execute_catalog_query("UPDATE weblog_ingest.outbox_marks SET kafka_name = $4"
                          " WHERE (server, mapped_role, identity) = ($1, $2::regrole, $3::uuid)"
                          "  AND kafka_name IS NULL",
                          make_text_arg(server_name), make_oid_arg(checkpoint->mapped_role),
                          make_text_arg(checkpoint->writer_identity),
                          make_text_arg(checkpoint_name));
}

void
outbox_marks_rename_server(const char *old_name, const char *new_name)
{
    /* A dropped server may have left conflicting rows under new_name. */
    execute_catalog_query(
        "DELETE FROM weblog_ingest.outbox_marks WHERE server = $2 AND (mapped_role, topic) IN"
        " (SELECT mapped_role, topic FROM weblog_ingest.outbox_marks WHERE server = $1)",
        make_text_arg(old_name), make_text_arg(new_name));
    execute_catalog_query(
        "WITH updated_outbox AS (UPDATE weblog_ingest.outbox SET server = $2 WHERE server = $1),"
        " updated_unpublished AS (UPDATE weblog_ingest.unpublished SET server = $2"
        "  WHERE server = $1)"
        " UPDATE weblog_ingest.outbox_marks SET server = $2 WHERE server = $1",
        make_text_arg(old_name), make_text_arg(new_name));
}

List *
outbox_marks_list_required_publishers(void)
{
    List *publishers = NIL;
    Rows rows = catalog_execute(
        "SELECT server, mapped_role::oid AS role_id,"
        "  bool_or(o.topic IS NOT NULL OR retry_at IS NOT NULL) AS has_work"
        " FROM (SELECT DISTINCT server, mapped_role, topic FROM weblog_ingest.outbox) o"
        " FULL JOIN weblog_ingest.outbox_marks m USING (server, mapped_role, topic)"
        " WHERE retry_at IS DISTINCT FROM 'infinity'"
        "  AND (o.topic IS NOT NULL"
        "   OR (identity IS NOT NULL AND server IN (SELECT srvname FROM pg_foreign_server)))"
        " GROUP BY 1, 2",
        0, NULL);

    for (int i = 0; i < rows.count; i++)
    {
        RequiredPublisher *publisher = palloc(sizeof(RequiredPublisher));

        *publisher = (RequiredPublisher){get_text_column(rows, i, "server"),
                                         get_oid_column(rows, i, "role_id"),
                                         get_bool_column(rows, i, "has_work")};
        publishers = lappend(publishers, publisher);
    }
    return publishers;
}
