#include "postgres.h"

#include "catalog/namespace.h"
#include "nodes/makefuncs.h"

#include "fdw/packed.h"
#include "catalog/outbox.h"
#include "catalog/query.h"

#define INITIAL_ID_CAPACITY 16

void
outbox_add_id(OutboxIdList *row_ids, int64 row_id)
{
    if (row_ids->count == row_ids->capacity)
    {
        row_ids->capacity = Max(row_ids->capacity * 2, INITIAL_ID_CAPACITY);
        row_ids->items = row_ids->items
                             ? repalloc(row_ids->items, row_ids->capacity * sizeof(int64))
                             : palloc(row_ids->capacity * sizeof(int64));
    }
    row_ids->items[row_ids->count++] = row_id;
}

const Rowset *
outbox_make_id_rowset(const OutboxIdList *row_ids)
{
    Rowset *rowset = palloc0(sizeof(Rowset));

    for (int i = 0; i < row_ids->count; i++)
        rowset_add_row(rowset, ARGS(make_int64_arg(row_ids->items[i])));
    return rowset;
}

RangeVar *
outbox_make_range_var(void)
{
    return makeRangeVar(EXTENSION_NAME, "outbox", -1);
}

void
outbox_lock_table(LOCKMODE mode)
{
    RangeVarGetRelid(outbox_make_range_var(), mode, false);
}

int64
outbox_insert_row(QueueKey key, const char *pipeline_name, StringInfo packed_messages,
                  int message_count)
{
    Rows rows = execute_catalog_query(
        "INSERT INTO weblog_ingest.outbox"
        " (server, mapped_role, topic, pipeline, messages, payload, format_version)"
        " VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING id",
        QUEUE_KEY_ARGS(key), make_text_arg(pipeline_name), make_int32_arg(message_count),
        make_bytes_arg((Bytes){packed_messages->data, packed_messages->len}),
        make_int32_arg(PACKED_VERSION));

    return get_int64_column(rows, 0, "id");
}

void
outbox_mark_batch(const OutboxIdList *row_ids, const char *source_starts, const char *source_ends)
{
    catalog_execute_for_rowset(
        "UPDATE weblog_ingest.outbox SET batch_end = last_id,"
        "  source_starts = CASE WHEN id = last_id THEN $1 END,"
        "  sources = CASE WHEN id = last_id THEN $2 END"
        " FROM (SELECT max(id) AS last_id FROM weblog_ingest.outbox WHERE id = ANY ($3)) batch"
        " WHERE id = ANY ($3)",
        outbox_make_id_rowset(row_ids),
        ARGS(make_text_arg(source_starts), make_text_arg(source_ends)));
}

/* The recursive query is a loose index scan, so its cost is independent of the backlog size. */
List *
outbox_list_pending_queues(const char *server_name, Oid mapped_role)
{
    List *pending_queues = NIL;
    Rows rows = execute_catalog_query(
        "WITH RECURSIVE pending_topics (topic) AS (SELECT '' UNION ALL"
        "  SELECT (SELECT min(topic) FROM weblog_ingest.outbox o"
        "   WHERE server = $1 AND mapped_role = $2::regrole AND o.topic > w.topic)"
        "  FROM pending_topics w WHERE topic IS NOT NULL)"
        " SELECT topic, retry_at IS NOT NULL AS is_failing,"
        "  coalesce(requested OR accepted, true) AS needs_recovery"
        " FROM (SELECT topic FROM pending_topics WHERE topic <> '') w"
        " FULL JOIN (SELECT * FROM weblog_ingest.outbox_marks"
        "  WHERE server = $1 AND mapped_role = $2::regrole) m USING (topic)"
        " WHERE retry_at IS DISTINCT FROM 'infinity'"
        "  AND (w.topic IS NOT NULL OR requested OR retry_at IS NOT NULL)",
        make_text_arg(server_name), make_oid_arg(mapped_role));

    for (int i = 0; i < rows.count; i++)
    {
        PendingQueue *queue = palloc(sizeof(PendingQueue));

        *queue = (PendingQueue){.topic = get_text_column(rows, i, "topic"),
                                .is_failing = get_bool_column(rows, i, "is_failing"),
                                .needs_recovery = get_bool_column(rows, i, "needs_recovery")};
        pending_queues = lappend(pending_queues, queue);
    }
    return pending_queues;
}

/* All rows of a batch precede the worker's next batch, so whole batches preserve the order. */
OldestRows
outbox_get_oldest_rows(QueueKey key, int max_row_count, int target_bytes, int64 max_published_id)
{
    Rows rows = execute_catalog_query(
        "WITH selected_rows AS (SELECT id, coalesce(batch_end, id) AS batch_end_id FROM ("
        "  SELECT *, sum(payload_bytes) OVER (ORDER BY id) - payload_bytes AS preceding_bytes"
        "  FROM ("
        "   SELECT id, batch_end, octet_length(payload) AS payload_bytes FROM weblog_ingest.outbox"
        "   WHERE" MATCHES_QUEUE_KEY
        " ORDER BY id LIMIT $4) oldest_rows) rows_with_sizes WHERE preceding_bytes < $5)"
        " SELECT id, octet_length(payload) AS byte_count, sources,"
        "  pipeline IS NOT NULL AND batch_end IS NULL AS is_replay, created_at,"
        "  (SELECT min(id) FROM weblog_ingest.outbox WHERE" MATCHES_QUEUE_KEY
        "   AND batch_end IS NULL AND id > (SELECT max(id) FROM selected_rows)"
        "   AND id <= (SELECT greatest(max(batch_end_id), $6) FROM selected_rows))"
        "   AS first_omitted_id"
        " FROM weblog_ingest.outbox WHERE" MATCHES_QUEUE_KEY
        "  AND id BETWEEN (SELECT min(id) FROM selected_rows)"
        "   AND (SELECT max(batch_end_id) FROM selected_rows)"
        "  AND (coalesce(batch_end, id) IN (SELECT batch_end_id FROM selected_rows)) IS TRUE"
        " ORDER BY id",
        QUEUE_KEY_ARGS(key), make_int32_arg(max_row_count), make_int32_arg(target_bytes),
        make_int64_arg(max_published_id));
    OutboxRow *oldest_rows = palloc((rows.count + 1) * sizeof(OutboxRow));

    for (int i = 0; i < rows.count; i++)
        oldest_rows[i] = (OutboxRow){.id = get_int64_column(rows, i, "id"),
                                     .byte_count = get_int32_column(rows, i, "byte_count"),
                                     .source_ends = get_text_column(rows, i, "sources"),
                                     .is_replay = get_bool_column(rows, i, "is_replay"),
                                     .created_at = get_timestamp_column(rows, i, "created_at")};
    return (OldestRows){oldest_rows, rows.count,
                        rows.count > 0 ? get_int64_column(rows, 0, "first_omitted_id") : 0};
}

static void
read_payload(OutboxRow *row, Rows result_rows, int result_index)
{
    Bytes payload = get_bytes_column(result_rows, result_index, "payload");
    int format_version = get_int32_column(result_rows, result_index, "format_version");

    if (format_version != PACKED_VERSION)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("outbox row %lld has unsupported format version %d (expected %d)",
                       (long long) row->id, format_version, PACKED_VERSION),
                errhint("Install the version of weblog_ingest that wrote the row."));
    row->pipeline = get_text_column(result_rows, result_index, "pipeline");
    row->message_count = get_int32_column(result_rows, result_index, "messages");
    row->packed = (StringInfoData){.data = (char *) payload.data, .len = payload.length};
}

int
outbox_load_payloads(OutboxRow *outbox_rows, int row_count)
{
    Rowset id_rowset = {0};
    int message_count = 0;

    for (int i = 0; i < row_count; i++)
        rowset_add_row(&id_rowset, ARGS(make_int64_arg(outbox_rows[i].id)));

    Rows result_rows = catalog_execute_for_rowset(
        "SELECT id, pipeline, messages, payload, format_version::int AS format_version"
        " FROM weblog_ingest.outbox WHERE id = ANY ($1) ORDER BY id",
        &id_rowset, 0, NULL);

    for (int i = 0, result_index = 0; i < row_count && result_index < result_rows.count; i++)
    {
        if (outbox_rows[i].id == get_int64_column(result_rows, result_index, "id"))
            read_payload(&outbox_rows[i], result_rows, result_index++);
        message_count += outbox_rows[i].message_count;
    }
    return message_count;
}

void
outbox_update_payload(int64 row_id, Bytes payload, int removed_count)
{
    execute_catalog_query(
        "UPDATE weblog_ingest.outbox SET payload = $2, messages = messages - $3 WHERE id = $1",
        make_int64_arg(row_id), make_bytes_arg(payload), make_int32_arg(removed_count));
}

static List *
read_batches(Rows rows, bool has_starts)
{
    List *batches = NIL;

    for (int i = 0; i < rows.count; i++)
    {
        OutboxBatch *batch = palloc(sizeof(OutboxBatch));

        *batch = (OutboxBatch){.last_id = get_int64_column(rows, i, "id"),
                               .source_ends = get_text_column(rows, i, "sources")};
        if (has_starts)
            batch->source_starts = get_text_column(rows, i, "source_starts");
        batches = lappend(batches, batch);
    }
    return batches;
}

List *
outbox_list_batches(QueueKey key)
{
    Rows rows = execute_catalog_query("SELECT id, sources FROM weblog_ingest.outbox"
                                      " WHERE" MATCHES_QUEUE_KEY " AND sources IS NOT NULL",
                                      QUEUE_KEY_ARGS(key));

    return read_batches(rows, false);
}

List *
outbox_list_batches_with_starts(QueueKey key)
{
    Rows rows = execute_catalog_query("SELECT id, source_starts, sources FROM weblog_ingest.outbox"
                                      " WHERE" MATCHES_QUEUE_KEY " AND source_starts IS NOT NULL",
                                      QUEUE_KEY_ARGS(key));

    return read_batches(rows, true);
}

int64
outbox_get_backlog_bytes(const char *pipeline_name)
{
    Rows rows = execute_catalog_query("SELECT coalesce(sum(octet_length(payload)), 0) AS byte_count"
                                      " FROM weblog_ingest.outbox WHERE pipeline = $1",
                                      make_text_arg(pipeline_name));

    return get_int64_column(rows, 0, "byte_count");
}

void
outbox_delete_claimed_rows(QueueKey key)
{
    execute_catalog_query("DELETE FROM weblog_ingest.outbox WHERE id = ANY ("
                          "(SELECT claim FROM weblog_ingest.outbox_marks WHERE" MATCHES_QUEUE_KEY
                          ")::bigint[])",
                          QUEUE_KEY_ARGS(key));
}

void
outbox_delete_batches(QueueKey key, const OutboxIdList *last_ids)
{
    catalog_execute_for_rowset("DELETE FROM weblog_ingest.outbox"
                               " WHERE" MATCHES_QUEUE_KEY " AND batch_end = ANY ($4)",
                               outbox_make_id_rowset(last_ids), ARGS(QUEUE_KEY_ARGS(key)));
}

void
outbox_delete_restored_rows(QueueKey key, const char *pipeline_name)
{
    execute_catalog_query(
        "DELETE FROM weblog_ingest.outbox WHERE" MATCHES_QUEUE_KEY " AND pipeline = $4"
        " AND (batch_end IS NOT NULL OR created_at < (SELECT CASE WHEN previous_id IS NULL"
        "  THEN pg_postmaster_start_time() ELSE adopted_at END FROM weblog_ingest.identity))",
        QUEUE_KEY_ARGS(key), make_text_arg(pipeline_name));
}

void
outbox_advance_id_sequence(int64 max_used_id)
{
    execute_catalog_query("SELECT setval('weblog_ingest.outbox_id_seq', $1)"
                          " FROM weblog_ingest.outbox_id_seq WHERE last_value < $1",
                          make_int64_arg(max_used_id));
}

List *
outbox_list_pipeline_queues(const char *pipeline_name, int64 max_id)
{
    List *queue_summaries = NIL;
    Rows rows = execute_catalog_query(
        "SELECT server, mapped_role::oid AS role_id, topic, retry_at = 'infinity' AS is_stopped,"
        "  retry_at < 'infinity' AS is_retrying, error"
        " FROM (SELECT DISTINCT server, mapped_role, topic FROM weblog_ingest.outbox"
        "  WHERE pipeline = $1 AND id <= $2) o"
        " LEFT JOIN weblog_ingest.outbox_marks USING (server, mapped_role, topic) ORDER BY topic",
        make_text_arg(pipeline_name), make_int64_arg(max_id));

    for (int i = 0; i < rows.count; i++)
    {
        QueueSummary *queue_summary = palloc(sizeof(QueueSummary));

        *queue_summary = (QueueSummary){.key = {get_text_column(rows, i, "server"),
                                                get_oid_column(rows, i, "role_id"),
                                                get_text_column(rows, i, "topic")},
                                        .has_messages = true,
                                        .is_stopped = get_bool_column(rows, i, "is_stopped"),
                                        .is_retrying = get_bool_column(rows, i, "is_retrying"),
                                        .error = get_text_column(rows, i, "error")};
        queue_summaries = lappend(queue_summaries, queue_summary);
    }
    return queue_summaries;
}

TimestampTz
outbox_get_min_created_at(QueueKey key)
{
    Rows rows =
        execute_catalog_query("SELECT min(created_at) AS min_created_at FROM weblog_ingest.outbox"
                              " WHERE" MATCHES_QUEUE_KEY,
                              QUEUE_KEY_ARGS(key));

    return get_timestamp_column(rows, 0, "min_created_at");
}

int64
outbox_get_max_pipeline_id(const char *pipeline_name)
{
    Rows rows = execute_catalog_query(
        "SELECT coalesce(max(id), -1) AS max_id FROM weblog_ingest.outbox WHERE pipeline = $1",
        make_text_arg(pipeline_name));

    return get_int64_column(rows, 0, "max_id");
}
