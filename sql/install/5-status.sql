-- These four functions read shared memory. A role without pg_monitor sees only its own jobs.

CREATE FUNCTION weblog_ingest.pipeline_state(
    name text, generation bigint,
    OUT state text, OUT reason text, OUT since timestamptz, OUT workers integer,
    OUT messages_per_second double precision, OUT checked_at timestamptz,
    OUT last_error text, OUT last_error_time timestamptz, OUT group_id text)
LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_pipeline_state';
COMMENT ON FUNCTION weblog_ingest.pipeline_state IS 'Internal: the health of a pipeline and the statistics of its workers';

CREATE FUNCTION weblog_ingest.publisher_state(
    server text, mapped_role oid,
    OUT state text, OUT reason text, OUT since timestamptz, OUT workers integer,
    OUT messages_per_second double precision, OUT checked_at timestamptz,
    OUT last_error text, OUT last_error_time timestamptz)
LANGUAGE c STRICT SET jit = off AS 'MODULE_PATHNAME', 'weblog_publisher_state';
COMMENT ON FUNCTION weblog_ingest.publisher_state IS 'Internal: the health and statistics of a publisher';

CREATE FUNCTION weblog_ingest.topic_state(
    server text, mapped_role oid, topic text, has_messages boolean, is_stopped boolean, is_retrying boolean, error text,
    OUT state text, OUT reason text)
LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_topic_state';
COMMENT ON FUNCTION weblog_ingest.topic_state IS 'Internal: the health of an output topic';

CREATE FUNCTION weblog_ingest.partition_states(
    OUT pipeline text, OUT topic text, OUT partition integer, OUT end_offset bigint,
    OUT behind_since timestamptz, OUT pid integer)
RETURNS SETOF record LANGUAGE c ROWS 50 AS 'MODULE_PATHNAME', 'weblog_partition_states';
COMMENT ON FUNCTION weblog_ingest.partition_states IS 'Internal: the end offsets that the workers last reported';

CREATE VIEW weblog_ingest.partitions WITH (security_barrier) AS
SELECT o.pipeline, o.topic, o.partition, o.next_offset,
       s.end_offset + greatest(o.next_offset - s.end_offset, 0) AS end_offset,
       s.end_offset - least(o.next_offset, s.end_offset) AS lag,
       CASE WHEN s.end_offset <= o.next_offset THEN interval '0'
            ELSE clock_timestamp() - s.behind_since END AS lag_time,
       s.pid
FROM weblog_ingest.offsets o
JOIN weblog_ingest.pipelines p ON p.name = o.pipeline
LEFT JOIN weblog_ingest.partition_states() s
    ON (s.pipeline, s.topic, s.partition) = (o.pipeline, o.topic, o.partition) AND NOT p.paused
WHERE pg_has_role(p.owner::oid, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW weblog_ingest.partitions IS 'Position and lag of each pipeline in each partition';

CREATE VIEW weblog_ingest.status WITH (security_barrier) AS
WITH lags AS MATERIALIZED (
    -- A partition that no worker reports is not currently assigned to this pipeline.
    -- A partition without a leader since its discovery has no stored offset, so its lag is unknown.
    SELECT pipeline, sum(lag)::bigint AS lag,
           bool_and(lag IS NOT NULL) AND pipeline NOT IN (
               SELECT pipeline FROM weblog_ingest.partition_states() WHERE end_offset IS NULL) AS is_known,
           CASE WHEN bool_and(lag_time IS NOT NULL) THEN max(lag_time) END AS lag_time
    FROM weblog_ingest.partitions WHERE pid IS NOT NULL GROUP BY pipeline)
SELECT p.name AS pipeline, s.state, s.state IN ('running', 'finished') AS healthy, s.reason,
       coalesce(s.since, m.changed_at) AS since,
       s.workers, c.messages, c.rows, c.skipped, c.rejected,
       coalesce(d.count, 0) AS dead_letters, c.nulled,
       CASE WHEN m.finished THEN 0 WHEN s.checked_at IS NOT NULL AND NOT p.paused AND l.is_known THEN l.lag END AS lag,
       CASE WHEN m.finished THEN '0' WHEN s.checked_at IS NOT NULL AND NOT p.paused AND l.is_known THEN l.lag_time END AS lag_time,
       s.messages_per_second, c.last_commit, s.last_error, s.last_error_time, s.group_id
FROM weblog_ingest.pipelines p
LEFT JOIN weblog_ingest.run_marks m
    ON m.pipeline = p.name AND m.database = (SELECT oid FROM pg_database WHERE datname = current_database())
LEFT JOIN lags l ON l.pipeline = p.name
LEFT JOIN (SELECT pipeline, count(*) FROM weblog_ingest.dead_letters GROUP BY pipeline) d ON d.pipeline = p.name
CROSS JOIN LATERAL weblog_ingest.pipeline_state(p.name, m.generation) s
CROSS JOIN LATERAL (
    SELECT coalesce(sum(messages), 0)::bigint AS messages, coalesce(sum(rows), 0)::bigint AS rows,
           coalesce(sum(skipped), 0)::bigint AS skipped, coalesce(sum(rejected), 0)::bigint AS rejected,
           coalesce(sum(nulled), 0)::bigint AS nulled, max(last_commit) AS last_commit
    FROM weblog_ingest.counters WHERE pipeline = p.name) c
WHERE pg_has_role(p.owner::oid, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW weblog_ingest.status IS 'State, totals and lag of each pipeline';

CREATE VIEW weblog_ingest.outbox_status WITH (security_barrier) AS
SELECT server, topic, nullif(mapped_role::oid, 0)::regrole AS mapped_role, h.state, h.reason,
       coalesce(b.messages, 0) AS messages, coalesce(b.bytes, 0) AS bytes, b.oldest,
       (SELECT count(*) FROM weblog_ingest.unpublished u
        WHERE (u.server, u.topic) = (stream.server, stream.topic)) AS unpublished,
       CASE WHEN m.error_time > coalesce(s.last_error_time, '-infinity') THEN m.error
            ELSE s.last_error END AS last_error,
       greatest(m.error_time, s.last_error_time) AS last_error_time
FROM (weblog_ingest.outbox_marks m
      FULL JOIN (SELECT server, mapped_role, topic, sum(messages) AS messages,
                        sum(octet_length(payload)) AS bytes, min(created_at) AS oldest
                 FROM weblog_ingest.outbox GROUP BY 1, 2, 3) b
      USING (server, mapped_role, topic) AS stream)
CROSS JOIN LATERAL weblog_ingest.publisher_state(server, mapped_role::oid) s
CROSS JOIN LATERAL weblog_ingest.topic_state(server, mapped_role::oid, topic, has_messages => b.messages IS NOT NULL,
    is_stopped => m.retry_at = 'infinity', is_retrying => m.retry_at < 'infinity', error => m.error) h
-- A role sees the topics that it may insert into with that user mapping.
WHERE pg_has_role('pg_monitor', 'USAGE')
   OR (CASE WHEN mapped_role::oid = 0 THEN true ELSE pg_has_role(mapped_role::oid, 'USAGE') END AND EXISTS (
        SELECT FROM pg_foreign_table t JOIN pg_foreign_server f ON f.oid = t.ftserver
        WHERE f.srvname = stream.server AND 'topic=' || stream.topic = ANY (t.ftoptions)
          AND has_table_privilege(t.ftrelid, 'INSERT')));
COMMENT ON VIEW weblog_ingest.outbox_status IS 'Backlog and last error of publishing, by topic';

