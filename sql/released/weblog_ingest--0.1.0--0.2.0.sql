\echo Use "CREATE EXTENSION weblog_ingest" or "ALTER EXTENSION weblog_ingest UPDATE" to load this file. \quit

SET LOCAL search_path = pg_catalog, pg_temp;

-- A server keeps the library that it started with, whatever has been installed since.
DO $$ BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'weblog_ingest.enabled') AND NOT EXISTS (
        SELECT FROM pg_catalog.pg_settings WHERE name = 'weblog_ingest.library_version' AND setting >= '0.2.0')
    THEN
        RAISE 'the server has loaded another version of weblog_ingest than 0.2.0'
        USING ERRCODE = 'object_not_in_prerequisite_state', HINT = 'Restart the server, and run this again.';
    END IF;
END $$;

-- The update from 0.1.0 is this file, then the install script's functions and views with OR REPLACE,
-- and then 0.1.0-after.sql. The Makefile puts them together.

-- These objects keep the rights that they have.
SELECT FROM pg_catalog.set_config('weblog_update.older', ARRAY(
    SELECT objid FROM pg_catalog.pg_depend d JOIN pg_catalog.pg_extension e ON e.oid = d.refobjid
    WHERE extname = 'weblog_ingest' AND deptype = 'e')::text, true);

ALTER TABLE weblog_ingest.pipelines ADD offset_rows integer NOT NULL DEFAULT 0;
UPDATE weblog_ingest.pipelines SET offset_rows = (SELECT count(*) FROM weblog_ingest.offsets WHERE pipeline = name);

ALTER TABLE weblog_ingest.outbox ADD format_version smallint NOT NULL DEFAULT 1;

ALTER TABLE weblog_ingest.pipelines ADD epoch bigint NOT NULL DEFAULT 0;
ALTER TABLE weblog_ingest.offsets ADD epoch bigint NOT NULL DEFAULT 0;
ALTER TABLE weblog_ingest.outbox_marks
    ADD kafka_name text,
    ADD progress text,
    ADD accepted boolean NOT NULL DEFAULT false,
    ADD replays_in_doubt boolean NOT NULL DEFAULT false;
ALTER TABLE weblog_ingest.run_marks ADD unlogged_target text;
ALTER TABLE weblog_ingest.outbox ADD batch_end bigint, ADD sources text;
ALTER TABLE weblog_ingest.identity ADD previous_id uuid, ADD adopted_at timestamptz;

-- 0.1.0 let a logical subscriber run the pipelines that it had copied.
DELETE FROM weblog_ingest.run_marks WHERE EXISTS (
    SELECT FROM pg_catalog.pg_subscription_rel WHERE srrelid = 'weblog_ingest.offsets'::regclass);

-- The result of this function gains a column, which OR REPLACE cannot do. It is dropped at the end,
-- when no view needs it any more, so that users' views on ours can stay.
ALTER FUNCTION weblog_ingest.pipeline_state RENAME TO former_pipeline_state;


ALTER FOREIGN TABLE weblog_ingest.events ADD method text, ADD status integer, ADD bytes bigint,
    OPTIONS (SET format 'weblog', ADD log_format '$setting');

ALTER TABLE weblog_ingest.pipelines ADD per_batch boolean, ADD runs text, ADD uses text[], ADD new_fields text, ADD mirror text[];

-- These lose their defaults, which OR REPLACE cannot do either.
ALTER FUNCTION weblog_ingest.create_pipeline RENAME TO former_create_pipeline;
ALTER FUNCTION weblog_ingest.alter_pipeline RENAME TO former_alter_pipeline;

ALTER TABLE weblog_ingest.pipelines ADD stop_at text, ADD stop_time timestamptz;
ALTER TABLE weblog_ingest.offsets
    ADD watermark timestamptz NOT NULL DEFAULT '-infinity',
    ADD ahead_time timestamptz,
    ADD stop_offset bigint,
    ADD is_read boolean NOT NULL DEFAULT true;
ALTER TABLE weblog_ingest.run_marks ADD finished boolean NOT NULL DEFAULT false;
ALTER FOREIGN TABLE weblog_ingest.events ALTER event_timestamp OPTIONS (ADD watermark 'true');
-- "SET jit" also gives these functions a scope in which to apply the database's current settings.

-- A dump of 0.1.0 grants the next three under the arguments that they had then, so those forms stay.
-- They hold the right to call the longer forms, whose name is varchar so that no call is ambiguous.
CREATE OR REPLACE FUNCTION weblog_ingest.create_pipeline(
    name text, query text, startup_mode text, group_id text, on_error text, workers integer, batch_size integer,
    batch_timeout interval, owner regrole, paused boolean, partitions integer[])
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_create_pipeline';
COMMENT ON FUNCTION weblog_ingest.create_pipeline(text, text, text, text, text, integer, integer, interval, regrole, boolean, integer[])
IS 'Internal: holds the right to create pipelines';

CREATE OR REPLACE FUNCTION weblog_ingest.alter_pipeline(
    name text, query text, startup_mode text, group_id text, on_error text, workers integer, batch_size integer,
    batch_timeout interval, owner regrole, paused boolean, partitions integer[], reset text[])
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_alter_pipeline';
COMMENT ON FUNCTION weblog_ingest.alter_pipeline(text, text, text, text, text, integer, integer, interval, regrole, boolean, integer[], text[])
IS 'Internal: holds the right to change pipelines';

CREATE OR REPLACE FUNCTION weblog_ingest.drop_pipeline(name text)
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_drop_pipeline';
COMMENT ON FUNCTION weblog_ingest.drop_pipeline(text) IS 'Removes a pipeline with its offsets and dead letters';

CREATE OR REPLACE FUNCTION weblog_ingest.create_pipeline(
    name varchar, query text, startup_mode text DEFAULT NULL, group_id text DEFAULT NULL,
    on_error text DEFAULT NULL, workers integer DEFAULT NULL, batch_size integer DEFAULT NULL,
    batch_timeout interval DEFAULT NULL, owner regrole DEFAULT NULL, paused boolean DEFAULT NULL,
    partitions integer[] DEFAULT NULL, per_batch boolean DEFAULT NULL, or_replace boolean DEFAULT false,
    new_fields text DEFAULT NULL, mirror text[] DEFAULT NULL, stop_at text DEFAULT NULL)
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_create_pipeline';
COMMENT ON FUNCTION weblog_ingest.create_pipeline(varchar, text, text, text, text, integer, integer, interval, regrole, boolean, integer[],
    boolean, boolean, text, text[], text)
IS 'Checks SQL that reads topics, stores it and starts it';

CREATE OR REPLACE FUNCTION weblog_ingest.alter_pipeline(
    name varchar, query text DEFAULT NULL, startup_mode text DEFAULT NULL, group_id text DEFAULT NULL,
    on_error text DEFAULT NULL, workers integer DEFAULT NULL, batch_size integer DEFAULT NULL,
    batch_timeout interval DEFAULT NULL, owner regrole DEFAULT NULL, paused boolean DEFAULT NULL,
    partitions integer[] DEFAULT NULL, reset text[] DEFAULT NULL, per_batch boolean DEFAULT NULL,
    new_fields text DEFAULT NULL, stop_at text DEFAULT NULL)
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_alter_pipeline';
COMMENT ON FUNCTION weblog_ingest.alter_pipeline(varchar, text, text, text, text, integer, integer, interval, regrole, boolean, integer[],
    text[], boolean, text, text)
IS 'Changes a pipeline, and keeps its offsets';

CREATE OR REPLACE FUNCTION weblog_ingest.drop_pipeline(name varchar, if_exists boolean)
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_drop_pipeline';
COMMENT ON FUNCTION weblog_ingest.drop_pipeline(varchar, boolean) IS 'Removes a pipeline, if there is one';

CREATE OR REPLACE FUNCTION weblog_ingest.test_pipeline(
    query text, last integer DEFAULT 1000, per_batch boolean DEFAULT false,
    OUT outcome text, OUT messages bigint, OUT rows bigint, OUT cause text, OUT example text)
RETURNS SETOF record LANGUAGE c SET jit = off ROWS 3 AS 'MODULE_PATHNAME', 'weblog_test_pipeline';
COMMENT ON FUNCTION weblog_ingest.test_pipeline IS 'Runs SQL over the latest messages, and rolls it back';

CREATE OR REPLACE FUNCTION weblog_ingest.pause(name text DEFAULT 'weblog')
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_pause';
COMMENT ON FUNCTION weblog_ingest.pause IS 'Stops a pipeline: after this commits, no batch does';

CREATE OR REPLACE FUNCTION weblog_ingest.start(name text DEFAULT 'weblog')
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_start';
COMMENT ON FUNCTION weblog_ingest.start IS 'Starts a pipeline that is paused, restored or has failed';

CREATE OR REPLACE FUNCTION weblog_ingest.seek(
    name text, target text, topic text DEFAULT NULL, partition integer DEFAULT NULL)
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_seek';
COMMENT ON FUNCTION weblog_ingest.seek IS 'Moves a pipeline that is paused or has failed';

CREATE OR REPLACE FUNCTION weblog_ingest.wait_for(name text DEFAULT 'weblog', timeout interval DEFAULT '10 minutes')
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_wait_for';
COMMENT ON FUNCTION weblog_ingest.wait_for IS 'Returns when what is in the topic now is committed and published';

CREATE OR REPLACE FUNCTION weblog_ingest.replay(name text DEFAULT 'weblog', ids bigint[] DEFAULT NULL)
RETURNS bigint LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_replay';
COMMENT ON FUNCTION weblog_ingest.replay IS 'Runs dead letters through their pipeline, and counts those that load';

CREATE OR REPLACE FUNCTION weblog_ingest.diagnose(
    name text DEFAULT 'weblog', OUT step text, OUT ok boolean, OUT detail text, OUT remedy text)
RETURNS SETOF record LANGUAGE c SET jit = off ROWS 12 AS 'MODULE_PATHNAME', 'weblog_diagnose';
COMMENT ON FUNCTION weblog_ingest.diagnose IS 'Checks each thing that a pipeline needs';

CREATE OR REPLACE FUNCTION weblog_ingest.resume_publishing(topic text, skip_in_doubt boolean DEFAULT false)
RETURNS void LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'weblog_resume_publishing';
COMMENT ON FUNCTION weblog_ingest.resume_publishing(text, boolean)
IS 'Goes on publishing where the checkpoint in Kafka cannot be trusted';

CREATE OR REPLACE FUNCTION weblog_ingest.resume_publishing(topic text, pipeline text, "position" text)
RETURNS void LANGUAGE c STRICT SET jit = off AS 'MODULE_PATHNAME', 'weblog_resume_publishing_at';
COMMENT ON FUNCTION weblog_ingest.resume_publishing(text, text, text)
IS 'Goes on publishing the results of the messages from a position on';

-- A crash empties this table, and so tells a pipeline that its own unlogged targets are empty too.
CREATE UNLOGGED TABLE weblog_ingest.crash_witnesses (pipeline text PRIMARY KEY);
COMMENT ON TABLE weblog_ingest.crash_witnesses IS 'Internal: the pipelines whose unlogged targets are whole';

-- A subscription FOR ALL TABLES copies our tables too. The subscriber is a copy, so it runs nothing.
CREATE OR REPLACE FUNCTION weblog_ingest.keep_subscriber_paused() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM weblog_ingest.run_marks;
    RETURN NULL;
END
$$;
COMMENT ON FUNCTION weblog_ingest.keep_subscriber_paused IS 'Internal: drops the run marks that are replicated';

CREATE TRIGGER keep_subscriber_paused BEFORE INSERT ON weblog_ingest.run_marks
FOR EACH ROW EXECUTE FUNCTION weblog_ingest.keep_subscriber_paused();
ALTER TABLE weblog_ingest.run_marks ENABLE REPLICA TRIGGER keep_subscriber_paused;

-- What a topic holds, judged by its last messages. These run with the caller's rights.

CREATE OR REPLACE FUNCTION weblog_ingest.topics(
    server text DEFAULT 'weblog_ingest', OUT topic text, OUT partitions integer, OUT messages bigint)
RETURNS SETOF record LANGUAGE c STRICT ROWS 50 AS 'MODULE_PATHNAME', 'weblog_topics';
COMMENT ON FUNCTION weblog_ingest.topics IS 'The topics of a Kafka server';

CREATE OR REPLACE FUNCTION weblog_ingest.sample_topic(
    topic text, server text, OUT message integer, OUT sent_at timestamptz, OUT is_compacted boolean, OUT in_key boolean,
    OUT bytes bytea, OUT format text, OUT event json, OUT schema json)
RETURNS SETOF record LANGUAGE c STRICT ROWS 800 AS 'MODULE_PATHNAME', 'weblog_sample_topic';
COMMENT ON FUNCTION weblog_ingest.sample_topic
IS 'Internal: the keys and values of the last messages, and as message 0 the latest schemas in the registry';

CREATE OR REPLACE FUNCTION weblog_ingest.declared_type(declaration json) RETURNS text
LANGUAGE plpgsql STRICT IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    logical text := substring(declaration->>'name' FROM '^(?:io\.debezium|org\.apache\.kafka\.connect)\..*\.(\w+)$');
    digits integer := declaration->'parameters'->>'connect.decimal.precision';
BEGIN
    RETURN CASE
        WHEN declaration->>'sql_type' IS NOT NULL THEN declaration->>'sql_type'
        WHEN logical = 'Decimal' AND digits IS NOT NULL
        THEN format('numeric(%s,%s)', digits, (declaration->'parameters'->>'scale')::integer)
        WHEN logical LIKE '%Decimal' THEN 'numeric'
        WHEN logical = 'ZonedTimestamp' THEN 'timestamptz'
        WHEN logical LIKE '%Timestamp' THEN 'timestamp'
        WHEN logical = 'ZonedTime' THEN 'timetz'
        WHEN logical LIKE '%Time' THEN 'time'
        WHEN logical LIKE '%Duration' THEN 'interval'
        WHEN logical IN ('Date', 'Interval', 'Uuid', 'Point') THEN lower(logical)
        WHEN logical = 'Json' THEN 'jsonb'
        WHEN logical = 'Bits' THEN 'varbit'
        WHEN declaration->>'type' = 'array' THEN weblog_ingest.declared_type(declaration->'items') || '[]'
        ELSE coalesce('{"int8": "smallint", "int16": "smallint", "int32": "integer", "int64": "bigint", "float": "real",
                        "double": "double precision", "boolean": "boolean", "string": "text", "bytes": "bytea"}'::jsonb
                      ->> (declaration->>'type'), 'jsonb') END;
END
$$;
COMMENT ON FUNCTION weblog_ingest.declared_type IS 'Internal: the type for a field in a schema of Kafka Connect';

CREATE OR REPLACE FUNCTION weblog_ingest.topic_fields(
    topic text, server text, OUT field text, OUT type text, OUT present numeric, OUT example text,
    OUT is_key boolean, OUT envelope text, OUT format text, OUT key_format text)
RETURNS SETOF record LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH sample AS MATERIALIZED (
    SELECT CASE WHEN message = 0 THEN 0 ELSE dense_rank() OVER (ORDER BY sent_at DESC NULLS LAST, message DESC) END AS age, s.*
    FROM weblog_ingest.sample_topic(topic, server) s),
kind AS MATERIALIZED (
    SELECT CASE WHEN bool_or(event->'op' IS NOT NULL AND event->'source' IS NOT NULL AND coalesce(event->'after', event->'before') IS NOT NULL)
                THEN 'debezium'
                WHEN coalesce(bool_and(bytes IS NOT NULL) FILTER (WHERE in_key AND age > 0), bool_or(in_key))
                     AND bool_or(is_compacted OR age > 0 AND CASE WHEN in_key THEN substr(bytes, 1, 1) = '{' ELSE bytes IS NULL END)
                THEN 'upsert' END AS envelope,
           (array_agg(s.format ORDER BY age) FILTER (WHERE NOT in_key AND s.format IS NOT NULL))[1] AS format,
           -- Keys are JSON only if each is an object or a string in quotes. Otherwise 7 and "7" would be one key.
           coalesce((array_agg(s.format ORDER BY age) FILTER (WHERE in_key AND s.format <> 'json'))[1],
                    CASE WHEN bool_and(length(bytes) IN (4, 8)) FILTER (WHERE in_key)
                              AND bool_or(substr(bytes, 1, 1) IN ('\x00', '\xff')) FILTER (WHERE in_key) THEN 'integer'
                         WHEN bool_and(substr(bytes, 1, 1) IN ('"', '{', '\x00')) FILTER (WHERE in_key) THEN 'json'
                         ELSE 'raw' END) AS key_format,
           max(length(bytes)) FILTER (WHERE in_key) AS key_bytes
    FROM sample s),
row_of AS MATERIALIZED (
        SELECT age, in_key, bytes,
               CASE WHEN is_change THEN event->(CASE event->>'op' WHEN 'd' THEN 'before' ELSE 'after' END)
                    WHEN NOT is_plain THEN event END AS event,
               CASE WHEN is_change
                    THEN (SELECT f FROM json_array_elements(schema->'fields') f WHERE f->>'field' = 'after')
                    WHEN is_plain AND kind.key_format = 'integer' THEN json_build_object('type', 'int' || key_bytes * 8)
                    ELSE schema END AS schema
        FROM sample, kind, LATERAL (
            SELECT envelope = 'debezium' AND NOT in_key, in_key AND kind.key_format IN ('raw', 'integer')) AS c (is_change, is_plain)
        WHERE (envelope IS NOT NULL OR NOT in_key) AND (bytes IS NOT NULL OR age = 0)),
    member AS MATERIALIZED (
        SELECT age, in_key, m.name, m.value, m.place, schema, json_typeof(m.value) AS sort, m.value #>> '{}' AS shown
        FROM row_of, json_each(CASE WHEN json_typeof(event) = 'object' THEN event END) WITH ORDINALITY AS m (name, value, place)
        UNION ALL
        SELECT age, true, 'key', event, 1, json_build_object('fields', json_build_array(schema::jsonb || '{"field": "key"}')),
               'string', coalesce(event #>> '{}', encode(bytes, 'escape'))
        FROM row_of WHERE in_key AND json_typeof(event) IS DISTINCT FROM 'object'),
    summary AS (
        SELECT name, bool_or(in_key) AS is_key, min(place) AS place, min(age) AS newest,
               count(DISTINCT age) FILTER (WHERE sort <> 'null' AND NOT in_key) AS filled,
               (array_agg(shown ORDER BY age) FILTER (WHERE sort <> 'null'))[1] AS example,
               CASE WHEN bool_and(sort = 'number' AND shown ~ '^-?\d{1,18}$') FILTER (WHERE sort <> 'null') THEN 'bigint'
                    WHEN bool_and(sort = 'number') FILTER (WHERE sort <> 'null') THEN 'numeric'
                    WHEN bool_and(sort = 'boolean') FILTER (WHERE sort <> 'null') THEN 'boolean'
                    WHEN bool_or(sort IN ('object', 'array')) THEN 'jsonb'
                    WHEN bool_and(shown ~ '^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)$') THEN 'timestamptz'
                    ELSE 'text' END AS seen_type
        FROM member GROUP BY name)
    SELECT s.name,
           coalesce((SELECT weblog_ingest.declared_type(f) FROM member m, json_array_elements(m.schema->'fields') f
                     WHERE m.name = s.name AND m.age = s.newest AND f->>'field' = s.name LIMIT 1), seen_type),
           CASE WHEN s.is_key THEN 1 ELSE round(filled / nullif((
               SELECT count(*) FROM row_of WHERE NOT in_key AND json_typeof(event) = 'object' AND age > 0), 0)::numeric, 2) END,
           left(s.example, 100), s.is_key, kind.envelope, kind.format, kind.key_format
    FROM summary s, kind ORDER BY NOT s.is_key, place, s.name
$$;
COMMENT ON FUNCTION weblog_ingest.topic_fields IS 'Internal: the fields of a topic, with its key and its envelope';

CREATE OR REPLACE FUNCTION weblog_ingest.describe_topic(
    topic text, server text DEFAULT 'weblog_ingest', OUT field text, OUT type text, OUT present numeric, OUT example text)
RETURNS SETOF record LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp
AS $$ SELECT field, type, present, example FROM weblog_ingest.topic_fields(topic, server) $$;
COMMENT ON FUNCTION weblog_ingest.describe_topic IS 'The fields in the last messages of a topic';

CREATE OR REPLACE FUNCTION weblog_ingest.column_for(field text, type text, is_key boolean) RETURNS text
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%I %s', name, type) || coalesce(' OPTIONS (' || nullif(concat_ws(', ',
        CASE WHEN is_key THEN $q$key 'true'$q$ END,
        CASE WHEN name::text <> field THEN format('field %L', field) END), '') || ')', '')
    FROM CAST(field || CASE WHEN field IN ('xmin', 'xmax', 'cmin', 'cmax', 'ctid', 'tableoid', '_deleted', '_unavailable')
                            THEN '_' ELSE '' END AS name) AS name
$$;
COMMENT ON FUNCTION weblog_ingest.column_for IS 'Internal: the definition of the column that reads a field';

CREATE OR REPLACE FUNCTION weblog_ingest.import_commands(prefix text, server text, listed text[], are_wanted boolean)
RETURNS SETOF text LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source record;
    shape record;
BEGIN
    FOR source IN
        SELECT topic, CASE WHEN topic = prefix THEN topic ELSE substr(topic, length(rtrim(prefix, '.')) + 2) END AS name
        FROM weblog_ingest.topics(server) WHERE topic = prefix OR starts_with(topic, rtrim(prefix, '.') || '.')
    LOOP
        CONTINUE WHEN (source.name = ANY (listed)) <> are_wanted;
        SELECT string_agg(weblog_ingest.column_for(field, type, is_key), ', ') FILTER (WHERE field <> '') AS columns,
               min(format) AS format, nullif(min(key_format) FILTER (WHERE is_key), min(format)) AS key_format,
               min(envelope) AS envelope, bool_or(NOT is_key) OR min(envelope) = 'debezium' AS has_fields
        INTO shape FROM weblog_ingest.topic_fields(source.topic, server);
        IF shape.has_fields THEN
            RETURN QUERY SELECT format('CREATE FOREIGN TABLE %I (%s) SERVER %I OPTIONS (topic %L%s)', source.name::name,
                concat_ws(', ', shape.columns,
                    CASE WHEN shape.envelope IS NOT NULL THEN '_deleted boolean OPTIONS (metadata ''deleted'')' END,
                    CASE WHEN shape.envelope = 'debezium' THEN '_unavailable text[] OPTIONS (metadata ''unavailable'')' END),
                server, source.topic, concat(', format ' || quote_literal(nullif(shape.format, 'json')),
                                              ', key_format ' || quote_literal(shape.key_format), ', envelope ' || quote_literal(shape.envelope)));
        ELSE
            RAISE WARNING 'topic "%" gets no table, because its last messages hold no JSON object and no record', source.topic
            USING HINT = 'Write its CREATE FOREIGN TABLE by hand, or import again when it has messages. Avro and Protobuf need a schema_registry_url.';
        END IF;
    END LOOP;
    IF NOT FOUND THEN
        RAISE 'no topic is named "%" or begins with "%."', prefix, prefix
        USING ERRCODE = 'fdw_schema_not_found', HINT = 'weblog_ingest.topics() lists them.';
    END IF;
END
$$;
COMMENT ON FUNCTION weblog_ingest.import_commands IS 'Internal: the statements of IMPORT FOREIGN SCHEMA';

-- A column that has the option "field" counts as reading each word in it.
CREATE OR REPLACE FUNCTION weblog_ingest.compare_fields(source regclass, is_mirrored boolean, OUT finding text, OUT strays text)
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    topic text := weblog_ingest.table_option(source, 'topic');
    server text := (SELECT srvname FROM pg_foreign_table JOIN pg_foreign_server s ON s.oid = ftserver WHERE ftrelid = source);
    prefix text := (SELECT left(topic, -length(relname)) FROM pg_class WHERE oid = source AND right(topic, length(relname) + 1) = '.' || relname);
BEGIN
    IF topic !~ '^[\w.-]+$' IS NOT FALSE OR lower(weblog_ingest.table_option(source, 'format')) NOT IN ('json', 'avro', 'protobuf')
       OR NOT has_server_privilege(server, 'USAGE') THEN
        RETURN;
    END IF;
    WITH fields AS MATERIALIZED (
        SELECT field, present, lower(translate(field, '_- ', '')) AS plain FROM weblog_ingest.topic_fields(topic, server)),
    columns AS (
        SELECT attname, o.option_value AS path, lower(translate(attname, '_- ', '')) AS plain
        FROM pg_attribute LEFT JOIN pg_options_to_table(attfdwoptions) o ON option_name = 'field'
        WHERE attrelid = source AND attname IN (SELECT name FROM weblog_ingest.mirror_columns(source) WHERE metadata IS NULL))
    SELECT nullif(concat_ws('; ',
        (SELECT format('no column of %s reads ', source) || string_agg(quote_ident(field), ', ' ORDER BY field) FROM fields f
         WHERE NOT EXISTS (SELECT FROM columns c WHERE CASE WHEN path IS NULL THEN c.plain = f.plain
                           ELSE path IN ('$', field) OR field = ANY (regexp_split_to_array(path, '[\]\[.,$" ]+')) END)),
        (SELECT 'no message fills ' || string_agg(format('%s.%I', source, attname), ', ' ORDER BY attname) FROM columns c
         WHERE path IS NULL AND EXISTS (TABLE fields) AND plain NOT IN (SELECT plain FROM fields WHERE present > 0))), '')
    INTO finding;
    IF is_mirrored AND prefix IS NOT NULL THEN
        SELECT string_agg(t.topic, ', ') INTO strays FROM weblog_ingest.topics(server) t
        WHERE starts_with(t.topic, prefix) AND NOT EXISTS (SELECT FROM pg_foreign_table WHERE 'topic=' || t.topic = ANY (ftoptions));
    END IF;
END
$$;
COMMENT ON FUNCTION weblog_ingest.compare_fields IS 'Internal: how a topic table differs from its last messages, for diagnose';
CREATE TABLE weblog_ingest.withheld (
    pipeline text NOT NULL,
    target text NOT NULL,
    key text NOT NULL,
    PRIMARY KEY (pipeline, target, key)
);
COMMENT ON TABLE weblog_ingest.withheld IS 'The rows that a mirror lacks, because Debezium did not send all of their values';
SELECT pg_catalog.pg_extension_config_dump('weblog_ingest.withheld', '');
ALTER TABLE weblog_ingest.withheld ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON weblog_ingest.withheld USING (pipeline IN (SELECT name FROM weblog_ingest.pipelines));

CREATE OR REPLACE FUNCTION weblog_ingest.mirror_columns(
    source regclass, OUT name name, OUT type text, OUT is_key boolean, OUT metadata text, OUT may_be_large boolean)
RETURNS SETOF record LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT attname, format_type(atttypid, atttypmod), coalesce((options->>'key')::boolean, false),
           lower(options->>'metadata'), attlen = -1
    FROM pg_attribute, LATERAL (
        SELECT jsonb_object_agg(option_name, option_value) FROM pg_options_to_table(attfdwoptions)) AS o (options)
    WHERE attrelid = source AND attnum > 0 AND NOT attisdropped ORDER BY attnum
$$;
COMMENT ON FUNCTION weblog_ingest.mirror_columns IS 'Internal: the columns of a topic table, with their options';

CREATE OR REPLACE FUNCTION weblog_ingest.table_option(source regclass, name text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT option_value FROM pg_foreign_table, pg_options_to_table(ftoptions) WHERE ftrelid = source AND option_name = name
$$;
COMMENT ON FUNCTION weblog_ingest.table_option IS 'Internal: an option of a foreign table';

CREATE OR REPLACE FUNCTION weblog_ingest.prepare_mirror_source(source regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    envelope text := lower(weblog_ingest.table_option(source, 'envelope'));
    lacking record;
BEGIN
    IF envelope IS NULL OR NOT EXISTS (SELECT FROM weblog_ingest.mirror_columns(source) WHERE is_key) THEN
        RAISE 'cannot mirror %, because it has no envelope or no key columns', source
        USING ERRCODE = 'invalid_table_definition',
              HINT = 'Give it the option envelope, and its key columns key ''true''. With Debezium, the source table needs a primary key.';
    END IF;
    FOR lacking IN
        SELECT * FROM (VALUES ('deleted', 'boolean'), ('unavailable', 'text[]')) AS needed (kind, type)
        WHERE (kind = 'deleted' OR envelope = 'debezium')
          AND NOT EXISTS (SELECT FROM weblog_ingest.mirror_columns(source) WHERE metadata = kind)
    LOOP
        RAISE NOTICE 'adding the column _% to %', lacking.kind, source;
        EXECUTE format('ALTER FOREIGN TABLE %s ADD %I %s OPTIONS (metadata %L)', source, '_' || lacking.kind, lacking.type, lacking.kind);
    END LOOP;
END
$$;
COMMENT ON FUNCTION weblog_ingest.prepare_mirror_source IS 'Internal: gives a topic table the columns that a mirror reads';

CREATE OR REPLACE FUNCTION weblog_ingest.prepare_mirror_target(source regclass, target text) RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    keys name[] := ARRAY(SELECT name FROM weblog_ingest.mirror_columns(source) WHERE is_key);
    is_new boolean := to_regclass(target) IS NULL;
    obstacles text;
    lacking record;
BEGIN
    IF is_new THEN
        EXECUTE format('CREATE TABLE %s ()', target);
    END IF;
    FOR lacking IN
        SELECT * FROM weblog_ingest.mirror_columns(source) WHERE metadata IS NULL
          AND name NOT IN (SELECT attname FROM pg_attribute WHERE attrelid = target::regclass)
    LOOP
        EXECUTE format('ALTER TABLE %s ADD %I %s', target, lacking.name, lacking.type);
    END LOOP;
    IF NOT EXISTS (SELECT FROM pg_index WHERE indrelid = target::regclass AND indisunique) THEN
        EXECUTE format('ALTER TABLE %s ADD PRIMARY KEY (%s)', target, (SELECT string_agg(quote_ident(k), ', ') FROM unnest(keys) k));
    END IF;
    SELECT string_agg(name, ', ' ORDER BY name) INTO obstacles FROM (
        SELECT quote_ident(conname) FROM pg_constraint
        WHERE (contype = 'f' AND target::regclass IN (conrelid, confrelid)) OR (contype = 'x' AND conrelid = target::regclass)
        UNION ALL
        SELECT indexrelid::regclass::text FROM pg_index, LATERAL (
            SELECT ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey[:indnkeyatts - 1]))
        ) AS c (columns)
        WHERE indrelid = target::regclass AND indisunique AND NOT columns @> keys) AS found (name);
    IF obstacles IS NOT NULL THEN
        RAISE 'cannot mirror into %, because of %', target, obstacles
        USING ERRCODE = 'invalid_table_definition', HINT = 'Drop them. An index that is not unique is fine.',
              DETAIL = 'Kafka keeps only the changes of one key in order, so foreign keys and further unique indexes could refuse a change that is right.';
    END IF;
    RETURN target::regclass;
END
$$;
COMMENT ON FUNCTION weblog_ingest.prepare_mirror_target IS 'Internal: creates or completes the table that a mirror fills';

-- The statement that applies a batch of changes as a set. "latest" has the last change of each key. Beside it
-- are the place of the key's last delete, and for each large column that of the last change that has its value. Where
-- there is no such change since the delete, and no old row to take the value from, the row is lost.
-- It joins only to tables, by their keys, so that its cost follows the batch and not their size.
CREATE OR REPLACE FUNCTION weblog_ingest.mirror_statement(pipeline text, source regclass, target regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    WITH c AS (
        SELECT *, quote_ident(name) AS quoted, 'c' || n AS alias, metadata IS NULL AS is_stored,
               may_be_large AND NOT is_key AND metadata IS NULL AND bool_or(metadata = 'unavailable') OVER () AS may_lack
        FROM weblog_ingest.mirror_columns(source) WITH ORDINALITY AS m (name, type, is_key, metadata, may_be_large, n))
    SELECT format($$WITH changes AS MATERIALIZED (
    SELECT row_number() OVER () AS n, %4$s FROM %2$s),
latest AS (
    SELECT *, max(n) OVER of_key AS last, coalesce(max(n) FILTER (WHERE deleted) OVER of_key, 0) AS deleted_at%5$s
    FROM changes WINDOW of_key AS (PARTITION BY %6$s)),
resolved AS MATERIALIZED (
    SELECT c.deleted, NOT c.deleted AND (%7$s) AS is_lost, %9$s
    FROM latest c%10$s
    WHERE c.n = c.last),
removed AS (
    DELETE FROM %3$s t USING resolved c WHERE (c.deleted OR c.is_lost) AND %11$s),
settled AS (
    DELETE FROM weblog_ingest.withheld w WHERE (w.pipeline, w.target) = (%1$L, %3$L)
    AND (w.key IN (SELECT ROW(%8$s)::text FROM resolved c WHERE NOT is_lost)) IS TRUE),
withheld AS (
    INSERT INTO weblog_ingest.withheld SELECT %1$L, %3$L, ROW(%8$s)::text FROM resolved c WHERE is_lost ON CONFLICT DO NOTHING)
INSERT INTO %3$s (%12$s) OVERRIDING SYSTEM VALUE
SELECT %13$s FROM resolved WHERE NOT deleted AND NOT is_lost
ON CONFLICT (%14$s) DO %15$s$$,
        pipeline, source, target,
        string_agg(quoted || ' AS ' || coalesce(metadata, alias), ', ' ORDER BY n)
            FILTER (WHERE is_stored OR metadata IN ('deleted', 'unavailable')),
        string_agg(format(E',\n        coalesce(max(n) FILTER (WHERE NOT deleted AND %L <> ALL (unavailable)) OVER of_key, 0) AS %s_at', name, alias), '' ORDER BY n)
            FILTER (WHERE may_lack),
        string_agg(alias, ', ' ORDER BY n) FILTER (WHERE is_key),
        coalesce('(c.deleted_at > 0 OR t.ctid IS NULL) AND least('
                 || string_agg('c.' || alias || '_at', ', ' ORDER BY n) FILTER (WHERE may_lack) || ') <= c.deleted_at', 'false'),
        string_agg('c.' || alias, ', ' ORDER BY n) FILTER (WHERE is_key),
        string_agg(CASE WHEN may_lack
                        THEN format(E'\n        CASE WHEN c.%1$s_at = c.n THEN c.%1$s WHEN c.%1$s_at = 0 THEN t.%2$s::%3$s'
                                    ' ELSE (SELECT e.%1$s FROM changes e WHERE e.n = c.%1$s_at LIMIT 1) END AS %1$s', alias, quoted, type)
                        ELSE 'c.' || alias END, ', ' ORDER BY n) FILTER (WHERE is_stored),
        CASE WHEN bool_or(may_lack) THEN format(E'\n    LEFT JOIN LATERAL (SELECT ctid, * FROM %s t WHERE least(%s) = 0 AND %s OFFSET 0) t ON true', target,
            string_agg('c.' || alias || '_at', ', ' ORDER BY n) FILTER (WHERE may_lack),
            string_agg(format('t.%s = c.%s', quoted, alias), ' AND ' ORDER BY n) FILTER (WHERE is_key)) END,
        string_agg(format('t.%s = c.%s', quoted, alias), ' AND ' ORDER BY n) FILTER (WHERE is_key),
        string_agg(quoted, ', ' ORDER BY n) FILTER (WHERE is_stored),
        string_agg(alias, ', ' ORDER BY n) FILTER (WHERE is_stored),
        string_agg(quoted, ', ' ORDER BY n) FILTER (WHERE is_key),
        coalesce('UPDATE SET ' || string_agg(format('%1$s = excluded.%1$s', quoted), ', ' ORDER BY n)
                                  FILTER (WHERE is_stored AND NOT is_key), 'NOTHING'))
    FROM c
$function$;
COMMENT ON FUNCTION weblog_ingest.mirror_statement IS 'Internal: the SQL that mirrors one topic table';

-- The names are qualified, or else they are those of two schemas.
CREATE OR REPLACE FUNCTION weblog_ingest.mirror_query(pipeline text, source text, target text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = notice AS $$
DECLARE
    statements text[];
    pair record;
BEGIN
    IF to_regclass(source) IS NULL AND to_regnamespace(target) IS NULL THEN
        EXECUTE format('CREATE SCHEMA %s', target);
    END IF;
    FOR pair IN
        SELECT c.oid::regclass AS source, CASE WHEN c.oid = to_regclass(source) THEN target ELSE format('%s.%I', target, relname) END AS target
        FROM pg_class c WHERE c.oid = to_regclass(source) OR (relkind = 'f' AND relnamespace::regnamespace::text = source)
        ORDER BY relname
    LOOP
        PERFORM weblog_ingest.prepare_mirror_source(pair.source);
        statements := statements || weblog_ingest.mirror_statement(
            pipeline, pair.source, weblog_ingest.prepare_mirror_target(pair.source, pair.target));
    END LOOP;
    IF statements IS NULL THEN
        RAISE '% is neither a topic table nor a schema that has some', source
        USING ERRCODE = 'undefined_table', HINT = 'IMPORT FOREIGN SCHEMA creates topic tables.';
    END IF;
    RETURN array_to_string(statements, E';\n\n');
END
$$;
COMMENT ON FUNCTION weblog_ingest.mirror_query IS 'Internal: prepares the tables of a mirror, and returns its SQL';

CREATE OR REPLACE FUNCTION weblog_ingest.create_mirror(
    name text, source text, target text, new_fields text DEFAULT 'stop', or_replace boolean DEFAULT false,
    startup_mode text DEFAULT 'earliest-offset', group_id text DEFAULT NULL, workers integer DEFAULT NULL,
    batch_size integer DEFAULT NULL, batch_timeout interval DEFAULT NULL, owner regrole DEFAULT NULL,
    paused boolean DEFAULT NULL, partitions integer[] DEFAULT NULL,
    search_path text DEFAULT pg_catalog.current_setting('search_path'))
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts text[] := parse_ident(target);
BEGIN
    PERFORM set_config('search_path', search_path, true);
    IF to_regclass(source) IS NOT NULL THEN
        source := (pg_identify_object('pg_class'::regclass, to_regclass(source), 0)).identity;
        target := coalesce((pg_identify_object('pg_class'::regclass, to_regclass(target), 0)).identity,
                           format('%I.%I', coalesce(parts[cardinality(parts) - 1], current_schema), parts[cardinality(parts)]));
    ELSE
        source := coalesce(to_regnamespace(source)::text, source);
        target := quote_ident(parts[1]);
    END IF;
    PERFORM weblog_ingest.create_pipeline(
        name, weblog_ingest.mirror_query(name, source, target), startup_mode, group_id, 'stop', workers, batch_size,
        batch_timeout, owner, paused, partitions, true, or_replace, new_fields, ARRAY[source, target]);
END
$$;
COMMENT ON FUNCTION weblog_ingest.create_mirror IS 'Keeps tables equal to the latest state of keyed topics';

CREATE OR REPLACE FUNCTION weblog_ingest.refresh_mirror(name text) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p weblog_ingest.pipelines := (SELECT m FROM weblog_ingest.pipelines m WHERE m.name = refresh_mirror.name AND mirror IS NOT NULL);
    addition text;
BEGIN
    IF p.name IS NULL THEN
        RAISE 'there is no mirror "%"', name USING ERRCODE = 'undefined_object';
    END IF;
    FOREACH addition IN ARRAY ARRAY(
        SELECT format('ALTER FOREIGN TABLE %s ADD %s', c.oid::regclass, weblog_ingest.column_for(field, type, is_key))
        FROM pg_class c JOIN pg_foreign_table ON ftrelid = c.oid JOIN pg_foreign_server s ON s.oid = ftserver,
             weblog_ingest.topic_fields(weblog_ingest.table_option(c.oid, 'topic'), srvname)
        WHERE (c.oid = to_regclass(p.mirror[1]) OR relnamespace::regnamespace::text = p.mirror[1]) AND NOT is_key
          AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped AND (
              lower(translate(attname, '_-', '')) = lower(translate(field::name, '_-', '')) OR 'field=' || field = ANY (attfdwoptions))))
    LOOP
        EXECUTE addition;
    END LOOP;
    PERFORM weblog_ingest.create_mirror(
        name, p.mirror[1], p.mirror[2], p.new_fields, true, p.startup_mode, p.group_id, p.workers, p.batch_size,
        p.batch_timeout, p.owner, p.paused, p.partitions, p.search_path);
END
$$;
COMMENT ON FUNCTION weblog_ingest.refresh_mirror IS 'Brings the new fields of its topics into a mirror';
CREATE TABLE weblog_ingest.referrers (
    host text NOT NULL CONSTRAINT host_is_a_name_in_lower_case CHECK (host ~ '^[a-z0-9_.-]{1,250}(\.\*)?$'),
    source text NOT NULL,
    channel text NOT NULL,
    built_in boolean NOT NULL DEFAULT false
);

-- Built-in rows may repeat: a logical subscriber has its own, and gets the publisher's too.
CREATE UNIQUE INDEX ON weblog_ingest.referrers (host) WHERE NOT built_in;
ALTER TABLE weblog_ingest.referrers REPLICA IDENTITY FULL;
COMMENT ON TABLE weblog_ingest.referrers IS 'The sites that referrer_source knows; a row of yours overrides a built-in one';
SELECT pg_catalog.pg_extension_config_dump('weblog_ingest.referrers', 'WHERE NOT built_in');

INSERT INTO weblog_ingest.referrers
SELECT pg_catalog.string_to_table(hosts, ' '), source, channel, true FROM (VALUES
    ('search', 'Google', 'google.* images.google.* encrypted.google.com com.google.android.googlequicksearchbox lens.google.com'),
    ('search', 'Google Scholar', 'scholar.google.*'),
    ('search', 'Bing', 'bing.com'),
    ('search', 'DuckDuckGo', 'duckduckgo.com duck.com'),
    ('search', 'Yahoo', 'search.yahoo.com search.yahoo.co.jp yahoo.*'),
    ('search', 'Yandex', 'yandex.* yandex.com.tr ya.ru'),
    ('search', 'Baidu', 'baidu.com'),
    ('search', 'Ecosia', 'ecosia.org'),
    ('search', 'Brave', 'search.brave.com'),
    ('search', 'Startpage', 'startpage.com'),
    ('search', 'Qwant', 'qwant.com'),
    ('search', 'Kagi', 'kagi.com'),
    ('search', 'Mojeek', 'mojeek.com'),
    ('search', 'Naver', 'search.naver.com'),
    ('search', 'Daum', 'search.daum.net'),
    ('search', 'Seznam', 'search.seznam.cz'),
    ('search', 'Sogou', 'sogou.com'),
    ('search', '360 Search', 'so.com'),
    ('search', 'Coc Coc', 'coccoc.com'),
    ('search', 'AOL', 'search.aol.com'),
    ('search', 'Ask', 'ask.com'),
    ('social', 'Facebook', 'facebook.com fb.com fb.me messenger.com com.facebook.katana'),
    ('social', 'Instagram', 'instagram.com com.instagram.android'),
    ('social', 'Threads', 'threads.net threads.com'),
    ('social', 'X', 'x.com twitter.com t.co com.twitter.android'),
    ('social', 'LinkedIn', 'linkedin.com lnkd.in com.linkedin.android'),
    ('social', 'Reddit', 'reddit.com redd.it com.reddit.frontpage'),
    ('social', 'YouTube', 'youtube.com youtu.be'),
    ('social', 'TikTok', 'tiktok.com'),
    ('social', 'Pinterest', 'pinterest.* pinterest.com pin.it com.pinterest'),
    ('social', 'Snapchat', 'snapchat.com'),
    ('social', 'Bluesky', 'bsky.app'),
    ('social', 'Mastodon', 'mastodon.social mastodon.online'),
    ('social', 'Hacker News', 'news.ycombinator.com'),
    ('social', 'Lobsters', 'lobste.rs'),
    ('social', 'Quora', 'quora.com'),
    ('social', 'Tumblr', 'tumblr.com'),
    ('social', 'Twitch', 'twitch.tv'),
    ('social', 'Discord', 'discord.com discordapp.com'),
    ('social', 'Slack', 'slack.com com.slack'),
    ('social', 'Telegram', 't.me web.telegram.org org.telegram.messenger'),
    ('social', 'WhatsApp', 'whatsapp.com wa.me'),
    ('social', 'VK', 'vk.com vk.ru'),
    ('social', 'Weibo', 'weibo.com weibo.cn'),
    ('social', 'Zhihu', 'zhihu.com'),
    ('social', 'Xing', 'xing.com'),
    ('email', 'Gmail', 'mail.google.com com.google.android.gm'),
    ('email', 'Outlook', 'outlook.live.com mail.live.com outlook.com outlook.office.com outlook.office365.com'),
    ('email', 'Yahoo Mail', 'mail.yahoo.com mail.yahoo.co.jp'),
    ('email', 'Proton Mail', 'mail.proton.me'),
    ('email', 'Fastmail', 'app.fastmail.com'),
    ('email', 'AOL Mail', 'mail.aol.com'),
    ('email', 'Zoho Mail', 'mail.zoho.com mail.zoho.eu'),
    ('email', 'GMX', 'deref-gmx.net deref-gmx.com'),
    ('email', 'WEB.DE', 'deref-web.de'),
    ('email', 'Yandex Mail', 'mail.yandex.*'),
    ('email', 'Mail.ru', 'e.mail.ru'),
    ('email', 'QQ Mail', 'mail.qq.com'),
    ('ai', 'ChatGPT', 'chatgpt.com chat.openai.com'),
    ('ai', 'Claude', 'claude.ai'),
    ('ai', 'Gemini', 'gemini.google.com'),
    ('ai', 'NotebookLM', 'notebooklm.google.com'),
    ('ai', 'Copilot', 'copilot.microsoft.com copilot.com'),
    ('ai', 'Perplexity', 'perplexity.ai'),
    ('ai', 'DeepSeek', 'chat.deepseek.com'),
    ('ai', 'Grok', 'grok.com'),
    ('ai', 'Meta AI', 'meta.ai'),
    ('ai', 'Mistral', 'chat.mistral.ai'),
    ('ai', 'Poe', 'poe.com'),
    ('ai', 'You.com', 'you.com')
) AS known (channel, source, hosts);

CREATE OR REPLACE FUNCTION weblog_ingest.referrers_changed() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'weblog_referrers_changed';
COMMENT ON FUNCTION weblog_ingest.referrers_changed IS 'Internal: has every process read the referrers again';

CREATE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON weblog_ingest.referrers
EXECUTE FUNCTION weblog_ingest.referrers_changed();
ALTER TABLE weblog_ingest.referrers ENABLE ALWAYS TRIGGER changed;
-- A pipeline's SQL is stored as text, so PostgreSQL does not know what it depends on. This looks which of
-- the names that pipelines use are missing before a command and after it, and warns of the difference.
CREATE OR REPLACE FUNCTION weblog_ingest.warn_of_lost_names() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    missing jsonb := (
        SELECT coalesce(jsonb_object_agg(pipeline, lost), '{}') FROM (
            SELECT p.name, min(used) FROM weblog_ingest.pipelines p, unnest(uses) used, parse_ident(used) parts
            WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass(format('%I.%I', parts[1], parts[2]))
                              AND (parts[3] IS NULL OR attname = parts[3]))
            GROUP BY 1) AS found (pipeline, lost));
    pipeline text;
BEGIN
    IF tg_event = 'ddl_command_start' THEN
        PERFORM set_config('weblog_ingest_ddl.missing', missing::text, true);
        RETURN;
    END IF;
    FOR pipeline IN SELECT jsonb_object_keys(missing) LOOP
        IF strpos(coalesce(current_setting('weblog_ingest_ddl.missing', true), ''), to_json(pipeline) || ':') = 0 THEN
            RAISE WARNING 'pipeline "%" uses %, which is gone', pipeline, missing->>pipeline
            USING ERRCODE = 'dependent_objects_still_exist',
                  HINT = 'It waits until the name is back, or until alter_pipeline gives it other SQL.';
        END IF;
    END LOOP;
END
$$;
COMMENT ON FUNCTION weblog_ingest.warn_of_lost_names IS 'Internal: warns of DDL that breaks a pipeline';

CREATE EVENT TRIGGER weblog_ingest_before_ddl ON ddl_command_start
WHEN tag IN ('ALTER TABLE', 'DROP TABLE', 'ALTER FOREIGN TABLE', 'DROP FOREIGN TABLE', 'ALTER VIEW', 'DROP VIEW')
EXECUTE FUNCTION weblog_ingest.warn_of_lost_names();

CREATE EVENT TRIGGER weblog_ingest_after_ddl ON ddl_command_end
WHEN tag IN ('ALTER TABLE', 'DROP TABLE', 'ALTER FOREIGN TABLE', 'DROP FOREIGN TABLE', 'ALTER VIEW', 'DROP VIEW')
EXECUTE FUNCTION weblog_ingest.warn_of_lost_names();

COMMENT ON EVENT TRIGGER weblog_ingest_before_ddl IS 'Internal: notes which names of pipelines are missing already';
COMMENT ON EVENT TRIGGER weblog_ingest_after_ddl IS 'Internal: warns of the names that a command has taken away';
CREATE TYPE weblog_ingest.agent AS (
    browser text,
    browser_version text,
    os text,
    os_version text,
    device text,
    is_bot boolean
);
COMMENT ON TYPE weblog_ingest.agent IS 'What a user agent says of its browser, system and device';

CREATE OR REPLACE FUNCTION weblog_ingest.user_agent(agent text) RETURNS weblog_ingest.agent
LANGUAGE c STRICT STABLE PARALLEL SAFE COST 20 AS 'MODULE_PATHNAME', 'weblog_user_agent';
COMMENT ON FUNCTION weblog_ingest.user_agent IS 'The browser, system and device of a user agent, and whether it is a bot';

CREATE TYPE weblog_ingest.url AS (
    scheme text,
    host text,
    path text,
    query text,
    fragment text,
    is_asset boolean
);
COMMENT ON TYPE weblog_ingest.url IS 'The parts of a URL';

CREATE OR REPLACE FUNCTION weblog_ingest.url_parts(url text) RETURNS weblog_ingest.url
LANGUAGE c STRICT IMMUTABLE PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'weblog_url_parts';
COMMENT ON FUNCTION weblog_ingest.url_parts IS 'The parts of a URL, or of the path and query of a request';

CREATE OR REPLACE FUNCTION weblog_ingest.url_params(url text) RETURNS jsonb
LANGUAGE c STRICT IMMUTABLE PARALLEL SAFE COST 20 AS 'MODULE_PATHNAME', 'weblog_url_params';
COMMENT ON FUNCTION weblog_ingest.url_params IS 'The decoded parameters in the query of a URL';

CREATE TYPE weblog_ingest.traffic_source AS (source text, channel text);
COMMENT ON TYPE weblog_ingest.traffic_source IS 'The site that a visitor came from, and its kind';

CREATE OR REPLACE FUNCTION weblog_ingest.referrer_source(referrer text) RETURNS weblog_ingest.traffic_source
LANGUAGE c STRICT STABLE PARALLEL SAFE COST 20 AS 'MODULE_PATHNAME', 'weblog_referrer_source';
COMMENT ON FUNCTION weblog_ingest.referrer_source IS 'The source and channel of a referrer, by the table referrers';
-- Lengths are stored in hours, so that adding one to a time does not depend on the time zone.
CREATE TABLE weblog_ingest.window_definitions (
    name text PRIMARY KEY,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    pipeline text NOT NULL,
    query text NOT NULL,
    search_path text NOT NULL,
    size interval NOT NULL,
    slide interval NOT NULL,
    lateness interval NOT NULL,
    on_late text NOT NULL,
    idle_timeout interval,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    epoch bigint NOT NULL DEFAULT 0,
    start_at timestamptz NOT NULL DEFAULT '-infinity',
    last_end timestamptz NOT NULL DEFAULT '-infinity',
    -- The periods that end by this time will not run any more.
    closed_until timestamptz GENERATED ALWAYS AS (
        greatest(start_at, CASE WHEN on_late = 'count' THEN last_end END)) STORED,
    late bigint NOT NULL DEFAULT 0,
    error text
) WITH (fillfactor = 30);
COMMENT ON TABLE weblog_ingest.window_definitions IS 'Internal: the windows, and how far each has got';

-- src/window/periods.h explains the rows.
CREATE TABLE weblog_ingest.window_periods (
    name text NOT NULL,
    first_end timestamptz NOT NULL,
    last_end timestamptz NOT NULL,
    events bigint NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE INDEX window_periods_in_order ON weblog_ingest.window_periods (name, first_end);
-- A publication FOR ALL TABLES would otherwise forbid deleting from it.
ALTER TABLE weblog_ingest.window_periods REPLICA IDENTITY FULL;
COMMENT ON TABLE weblog_ingest.window_periods IS 'Internal: the periods that are still to run';

SELECT pg_catalog.pg_extension_config_dump('weblog_ingest.window_definitions', '');
SELECT pg_catalog.pg_extension_config_dump('weblog_ingest.window_periods', '');

CREATE OR REPLACE VIEW weblog_ingest.watermarks AS
SELECT pipeline, min(watermark) AS least, max(watermark) AS greatest, count(*) AS partitions,
       bool_and(next_offset >= stop_offset IS TRUE) AS is_at_stop
FROM weblog_ingest.offsets WHERE is_read GROUP BY pipeline;
COMMENT ON VIEW weblog_ingest.watermarks IS 'Internal: the watermarks of the partitions that each pipeline reads';

CREATE OR REPLACE FUNCTION weblog_ingest.create_window(
    name text, query text, size interval, slide interval DEFAULT NULL, lateness interval DEFAULT NULL,
    pipeline text DEFAULT 'weblog', on_late text DEFAULT 'count', idle_timeout interval DEFAULT NULL,
    start_at text DEFAULT NULL, or_replace boolean DEFAULT false)
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_create_window';
COMMENT ON FUNCTION weblog_ingest.create_window IS 'Has SQL run once for each period of event time';

CREATE OR REPLACE FUNCTION weblog_ingest.drop_window(name text, if_exists boolean DEFAULT false)
RETURNS void LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_drop_window';
COMMENT ON FUNCTION weblog_ingest.drop_window IS 'Removes a window, and leaves its results';

CREATE OR REPLACE FUNCTION weblog_ingest.session_start("time" timestamptz, gap interval)
RETURNS timestamptz LANGUAGE c WINDOW IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'weblog_session_start';
COMMENT ON FUNCTION weblog_ingest.session_start(timestamptz, interval) IS 'The time at which the session of a row began';

CREATE OR REPLACE FUNCTION weblog_ingest.session_start("time" timestamp, gap interval)
RETURNS timestamp LANGUAGE c WINDOW IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'weblog_session_start';
COMMENT ON FUNCTION weblog_ingest.session_start(timestamp, interval) IS 'The time at which the session of a row began';
-- These three read shared memory, and show a role only what is its own unless it has pg_monitor.

CREATE OR REPLACE FUNCTION weblog_ingest.pipeline_state(
    name text, generation bigint,
    OUT state text, OUT reason text, OUT since timestamptz, OUT workers integer,
    OUT messages_per_second double precision, OUT checked_at timestamptz,
    OUT last_error text, OUT last_error_time timestamptz, OUT group_id text)
LANGUAGE c SET jit = off AS 'MODULE_PATHNAME', 'weblog_pipeline_state';
COMMENT ON FUNCTION weblog_ingest.pipeline_state IS 'Internal: what the workers of a pipeline report';

CREATE OR REPLACE FUNCTION weblog_ingest.publisher_state(
    server text, mapped_role oid,
    OUT state text, OUT reason text, OUT since timestamptz, OUT workers integer,
    OUT messages_per_second double precision, OUT checked_at timestamptz,
    OUT last_error text, OUT last_error_time timestamptz)
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'weblog_publisher_state';
COMMENT ON FUNCTION weblog_ingest.publisher_state IS 'Internal: what a publisher reports';

CREATE OR REPLACE FUNCTION weblog_ingest.partition_states(
    OUT pipeline text, OUT topic text, OUT partition integer, OUT end_offset bigint,
    OUT behind_since timestamptz, OUT pid integer)
RETURNS SETOF record LANGUAGE c ROWS 50 AS 'MODULE_PATHNAME', 'weblog_partition_states';
COMMENT ON FUNCTION weblog_ingest.partition_states IS 'Internal: the ends of partitions, as lately seen';

CREATE OR REPLACE VIEW weblog_ingest.partitions WITH (security_barrier) AS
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

CREATE OR REPLACE VIEW weblog_ingest.status WITH (security_barrier) AS
WITH lags AS MATERIALIZED (
    -- A partition that no worker shows is not read by this pipeline now.
    -- One that has had no leader since it was first seen has no offset yet, and so an unknown lag.
    SELECT pipeline, sum(lag)::bigint AS lag,
           bool_and(lag IS NOT NULL) AND pipeline NOT IN (
               SELECT pipeline FROM weblog_ingest.partition_states() WHERE end_offset IS NULL) AS is_known,
           CASE WHEN bool_and(lag_time IS NOT NULL) THEN max(lag_time) END AS lag_time
    FROM weblog_ingest.partitions WHERE pid IS NOT NULL GROUP BY pipeline)
SELECT p.name AS pipeline,
       CASE WHEN p.paused THEN 'paused' WHEN m.finished THEN 'finished'
            WHEN s.state = 'running' AND w.count > 0 THEN 'rejecting' ELSE s.state END AS state,
       NOT p.paused AND (s.state = 'running' OR m.finished IS TRUE) AND w.count IS NULL AS healthy,
       CASE WHEN p.paused THEN format('it was paused. Run: SELECT weblog_ingest.start(%L);', p.name)
            WHEN m.finished THEN format('it has loaded all before stop_at, which was %s.', p.stop_time)
            WHEN s.state = 'running' AND w.count > 0
            THEN format('%s rows are withheld, because Debezium left out a large value and there is no old one to keep. '
                        'Set REPLICA IDENTITY FULL on the source table, and update the rows in weblog_ingest.withheld there.', w.count)
            ELSE s.reason END AS reason,
       CASE WHEN p.paused OR m.finished THEN m.changed_at ELSE coalesce(s.since, m.changed_at) END AS since,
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
LEFT JOIN (SELECT pipeline, count(*) FROM weblog_ingest.withheld GROUP BY pipeline) w ON w.pipeline = p.name
CROSS JOIN LATERAL weblog_ingest.pipeline_state(p.name, m.generation) s
CROSS JOIN LATERAL (
    SELECT coalesce(sum(messages), 0)::bigint AS messages, coalesce(sum(rows), 0)::bigint AS rows,
           coalesce(sum(skipped), 0)::bigint AS skipped, coalesce(sum(rejected), 0)::bigint AS rejected,
           coalesce(sum(nulled), 0)::bigint AS nulled, max(last_commit) AS last_commit
    FROM weblog_ingest.counters WHERE pipeline = p.name) c
WHERE pg_has_role(p.owner::oid, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW weblog_ingest.status IS 'State, totals and lag of each pipeline';

CREATE OR REPLACE VIEW weblog_ingest.outbox_status WITH (security_barrier) AS
SELECT server, topic, nullif(mapped_role::oid, 0)::regrole AS mapped_role,
       CASE WHEN NOT here.may_publish THEN 'paused'
            WHEN m.retry_at = 'infinity' THEN 'failed'
            WHEN b.messages IS NULL THEN 'idle'
            WHEN m.retry_at IS NOT NULL AND s.state IN ('starting', 'running') THEN 'retrying'
            ELSE s.state END AS state,
       CASE WHEN NOT here.may_publish
            THEN 'the database was restored or copied. Once the original has stopped, run: ' ||
                 CASE WHEN EXISTS (SELECT FROM weblog_ingest.pipelines WHERE name = 'weblog')
                      THEN 'SELECT weblog_ingest.start();'
                      ELSE format('SELECT weblog_ingest.resume_publishing(%L);', topic) END
            WHEN m.retry_at = 'infinity' THEN m.error
            WHEN b.messages IS NOT NULL
            THEN coalesce(s.reason, CASE WHEN m.retry_at IS NOT NULL THEN m.error END) END AS reason,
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
CROSS JOIN (SELECT EXISTS (SELECT FROM weblog_ingest.run_marks r JOIN pg_database d ON d.oid = r.database
                           WHERE r.pipeline = '' AND d.datname = current_database()) AS may_publish) here
-- A role sees the topics that it may insert into with that login.
WHERE pg_has_role('pg_monitor', 'USAGE')
   OR (CASE WHEN mapped_role::oid = 0 THEN true ELSE pg_has_role(mapped_role::oid, 'USAGE') END AND EXISTS (
        SELECT FROM pg_foreign_table t JOIN pg_foreign_server f ON f.oid = t.ftserver
        WHERE f.srvname = stream.server AND 'topic=' || stream.topic = ANY (t.ftoptions)
          AND has_table_privilege(t.ftrelid, 'INSERT')));
COMMENT ON VIEW weblog_ingest.outbox_status IS 'Backlog and last error of publishing, by topic';

CREATE OR REPLACE VIEW weblog_ingest.windows WITH (security_barrier) AS
WITH pipeline_status AS MATERIALIZED (SELECT pipeline, state, reason, lag FROM weblog_ingest.status)
SELECT w.name, w.pipeline,
       CASE WHEN s.state NOT IN ('running', 'rejecting') THEN s.state
            WHEN w.error IS NOT NULL THEN 'retrying' ELSE 'running' END AS state,
       CASE WHEN s.state NOT IN ('running', 'rejecting', 'finished') THEN coalesce(s.reason, w.error)
            WHEN w.error IS NOT NULL THEN format('the period that ends at %s fails: %s', waiting.next_end, w.error)
            WHEN slowest.ahead_time IS NOT NULL
            THEN format('the watermark stands still, because the last event of topic "%s", partition %s, is dated %s. '
                        'That is over a minute after its Kafka timestamp or the clock. Check the sender''s clock and time zone.',
                        slowest.topic, slowest.partition, slowest.ahead_time)
            WHEN m.greatest = '-infinity' AND EXISTS (SELECT FROM weblog_ingest.counters c WHERE c.pipeline = w.pipeline AND c.messages > 0)
            THEN 'there is no watermark yet, because no event has had a time that could be read.'
            WHEN waiting.next_end + w.lateness <= m.least OR waiting.next_end IS NULL THEN NULL
            WHEN s.state = 'finished' THEN format('the period that ends at %s may not be complete at stop_at. With idle_timeout, the stop would close it.', waiting.next_end)
            WHEN waiting.next_end + w.lateness <= m.greatest
            THEN format('topic "%s", partition %s, holds the watermark back until it is loaded to its end.', slowest.topic, slowest.partition)
            WHEN s.lag = 0
            THEN format('the period that ends at %s awaits later events.%s', waiting.next_end,
                        CASE WHEN w.idle_timeout IS NULL THEN ' With idle_timeout, the clock would close it.' END)
       END AS reason,
       -- A partition that has just been added has no watermark yet.
       nullif(greatest(m.least, least(w.last_end + w.lateness, m.greatest)), '-infinity') AS watermark,
       nullif(w.last_end, '-infinity') AS last_end,
       (SELECT coalesce(sum(upper(run) - lower(run)), 0)::bigint FROM unnest(waiting.periods) run) AS pending,
       w.late + waiting.late AS late,
       w.size, w.slide, w.lateness, w.on_late, w.idle_timeout,
       CASE WHEN pg_has_role(p.owner::oid, 'USAGE') THEN w.query END AS query
FROM weblog_ingest.window_definitions w
JOIN weblog_ingest.pipelines p ON p.name = w.pipeline
JOIN pipeline_status s ON s.pipeline = w.pipeline
LEFT JOIN weblog_ingest.watermarks m ON m.pipeline = w.pipeline
LEFT JOIN LATERAL (
    SELECT topic, partition, ahead_time FROM weblog_ingest.offsets o WHERE o.pipeline = w.pipeline AND is_read
    ORDER BY watermark, ahead_time LIMIT 1) slowest ON true
CROSS JOIN LATERAL (
    SELECT min(first_end) FILTER (WHERE first_end > w.closed_until) AS next_end,
           coalesce(sum(events) FILTER (WHERE first_end <= w.closed_until), 0)::bigint AS late,
           range_agg(int8range((extract(epoch FROM first_end) / extract(epoch FROM w.slide))::bigint,
                               (extract(epoch FROM t.last_end) / extract(epoch FROM w.slide))::bigint, '[]'))
               FILTER (WHERE first_end > w.closed_until) AS periods
    FROM weblog_ingest.window_periods t WHERE t.name = w.name) waiting;
COMMENT ON VIEW weblog_ingest.windows IS 'State, watermark and late events of each window';
CREATE OR REPLACE FUNCTION weblog_ingest.change_rights(role regrole, verb text, preposition text) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rights text;
BEGIN
    FOREACH rights IN ARRAY ARRAY[
        'EXECUTE ON FUNCTION
             weblog_ingest.create_pipeline(text, text, text, text, text, integer, integer, interval, regrole, boolean, integer[]),
             weblog_ingest.alter_pipeline(text, text, text, text, text, integer, integer, interval, regrole, boolean, integer[], text[]),
             weblog_ingest.drop_pipeline(text), weblog_ingest.pause, weblog_ingest.start, weblog_ingest.seek,
             weblog_ingest.wait_for, weblog_ingest.replay, weblog_ingest.diagnose,
             weblog_ingest.test_pipeline, weblog_ingest.create_window, weblog_ingest.drop_window,
             weblog_ingest.client_address, weblog_ingest.pipeline_state, weblog_ingest.partition_states,
             weblog_ingest.publisher_state',
        'SELECT ON weblog_ingest.pipelines, weblog_ingest.offsets, weblog_ingest.status,
             weblog_ingest.partitions, weblog_ingest.outbox_status, weblog_ingest.windows',
        'SELECT, DELETE ON weblog_ingest.dead_letters, weblog_ingest.unpublished',
        'SELECT, INSERT, DELETE ON weblog_ingest.withheld',
        'UPDATE (payload, key, headers) ON weblog_ingest.dead_letters']
    LOOP
        EXECUTE format('%s %s %s %s', verb, rights, preposition, role);
    END LOOP;
END
$$;
COMMENT ON FUNCTION weblog_ingest.change_rights IS 'Internal: the list of rights that pipelines take';

CREATE OR REPLACE FUNCTION weblog_ingest.grant_pipelines(role regrole) RETURNS void
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp
AS $$ SELECT weblog_ingest.change_rights(role, 'GRANT', 'TO') $$;
COMMENT ON FUNCTION weblog_ingest.grant_pipelines IS 'Lets a role create pipelines, and see and steer its own';

CREATE OR REPLACE FUNCTION weblog_ingest.revoke_pipelines(role regrole) RETURNS void
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp
AS $$ SELECT weblog_ingest.change_rights(role, 'REVOKE', 'FROM') $$;
COMMENT ON FUNCTION weblog_ingest.revoke_pipelines IS 'Takes back what grant_pipelines gave';

-- Only objects that this script has created get their rights here. PostgreSQL takes all the rights
-- on an object that a script has touched for the extension's own, and pg_dump then leaves them out.
DO $$
DECLARE
    object record;
    receiver text;
BEGIN
    FOR object IN
        SELECT * FROM (
            SELECT 'FUNCTION' AS kind, oid, proname AS name, oid::regprocedure::text AS identity, 'EXECUTE' AS to_use
            FROM pg_catalog.pg_proc WHERE pronamespace = 'weblog_ingest'::regnamespace
            UNION ALL
            SELECT 'TABLE', oid, relname, oid::regclass::text, 'SELECT'
            FROM pg_catalog.pg_class WHERE relnamespace = 'weblog_ingest'::regnamespace AND relkind NOT IN ('i', 'c')
            UNION ALL
            SELECT 'SCHEMA', 'weblog_ingest'::regnamespace::oid, 'weblog_ingest', 'weblog_ingest', 'USAGE') objects
        WHERE oid <> ALL (coalesce(nullif(pg_catalog.current_setting('weblog_update.older', true), ''), '{}')::oid[])
    LOOP
        -- ALTER DEFAULT PRIVILEGES may have opened the object as it was created.
        FOR receiver IN
            SELECT 'PUBLIC' UNION
            SELECT grantee::regrole::text FROM pg_catalog.pg_default_acl, pg_catalog.aclexplode(defaclacl)
            WHERE grantee <> ALL (ARRAY[0, defaclrole]) AND pg_catalog.pg_get_userbyid(defaclrole) = current_user
        LOOP
            EXECUTE pg_catalog.format('REVOKE ALL ON %s %s FROM %s', object.kind, object.identity, receiver);
        END LOOP;
        receiver := CASE
            WHEN object.name IN ('weblog_ingest', 'geoip', 'user_agent', 'url_parts', 'url_params',
                                 'referrer_source', 'referrers', 'session_start') THEN 'PUBLIC'
            -- These need rights on the server, the tables or the pipelines that they are called for.
            WHEN object.name IN ('topics', 'sample_topic', 'declared_type', 'topic_fields', 'describe_topic',
                                 'column_for', 'import_commands', 'mirror_columns', 'table_option', 'mirror_statement',
                                 'prepare_mirror_source', 'prepare_mirror_target', 'mirror_query', 'create_mirror',
                                 'refresh_mirror', 'compare_fields') THEN 'PUBLIC'
            WHEN object.identity LIKE '%\_pipeline(character varying,%' THEN 'PUBLIC'
            WHEN object.name IN ('status', 'partitions', 'windows', 'outbox_status', 'geoip_status', 'pipeline_state',
                                 'partition_states', 'publisher_state', 'geoip_files') THEN 'pg_monitor' END;
        IF receiver IS NOT NULL THEN
            EXECUTE pg_catalog.format('GRANT %s ON %s %s TO %s', object.to_use, object.kind, object.identity, receiver);
        END IF;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION weblog_ingest.outside_extension(statement text) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'weblog_outside_extension';

CREATE OR REPLACE FUNCTION weblog_ingest.mark_updated() RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'weblog_mark_updated';

-- Roles that had been granted pipelines get what that now includes. These rights are the user's.
SELECT weblog_ingest.outside_extension(pg_catalog.format('SELECT weblog_ingest.grant_pipelines(%L)', grantee::regrole))
FROM pg_catalog.pg_proc, pg_catalog.aclexplode(proacl)
WHERE oid = 'weblog_ingest.start'::regproc AND grantee NOT IN (0, proowner)
  AND pg_catalog.has_function_privilege(grantee, 'weblog_ingest.drop_pipeline(text)', 'EXECUTE');

-- A function that was replaced hands its rights on.
SELECT weblog_ingest.outside_extension(pg_catalog.format(
    'GRANT EXECUTE ON FUNCTION %s TO %s %s', successor.oid::regprocedure,
    CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
    CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END))
FROM pg_catalog.pg_proc former, pg_catalog.aclexplode(former.proacl), pg_catalog.pg_proc successor
WHERE former.pronamespace = 'weblog_ingest'::regnamespace AND successor.pronamespace = former.pronamespace
  AND former.proname = 'former_' || successor.proname AND successor.proargtypes = former.proargtypes
  AND grantee <> former.proowner;

SELECT weblog_ingest.mark_updated();

DROP FUNCTION weblog_ingest.former_create_pipeline, weblog_ingest.former_alter_pipeline,
    weblog_ingest.former_pipeline_state, weblog_ingest.outside_extension, weblog_ingest.mark_updated;
