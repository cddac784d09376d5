-- The built-in pipeline. The objects created here are not extension members, so pg_dump dumps them.

CREATE FUNCTION weblog_ingest.outside_extension(statement text) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'weblog_outside_extension';

CREATE FUNCTION weblog_ingest.mark_installed() RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'weblog_mark_installed';

CREATE FUNCTION weblog_ingest.install_weblog() RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET client_min_messages = notice AS $$
DECLARE
    extension_schema text := (SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'weblog_ingest');
    target text := extension_schema || '.processed_events';
    table_owner regrole := (SELECT relowner FROM pg_class WHERE oid = to_regclass(target));
    select_list text;
BEGIN
    IF table_owner IS NULL THEN
        PERFORM weblog_ingest.outside_extension(format(
            'CREATE TABLE %s (ip varchar, event_timestamp timestamp(3), referrer varchar,
                              host varchar, url varchar, geodata varchar)', target));
        table_owner := (SELECT relowner FROM pg_class WHERE oid = to_regclass(target));
    ELSE
        RAISE NOTICE 'adopting table %: the pipeline "weblog" runs as its owner, %', target, table_owner;
    END IF;

    IF NOT (SELECT rolsuper FROM pg_roles WHERE oid = table_owner::oid) THEN
        PERFORM weblog_ingest.outside_extension(format(
            'GRANT SELECT ON weblog_ingest.events TO %s; SELECT weblog_ingest.grant_pipelines(%L)',
            table_owner, table_owner));
    END IF;

    -- An existing table may store the address as inet, or the location as JSON.
    SELECT string_agg(CASE WHEN a.atttypid = 'inet'::regtype THEN format('weblog_ingest.client_address(%s)', c.value)
                           WHEN a.atttypid IN ('json'::regtype, 'jsonb'::regtype)
                           THEN format('%s::%s', c.value, a.atttypid::regtype)
                           ELSE c.value END, ', ' ORDER BY c.column_index)
    INTO select_list
    FROM (VALUES (1, 'ip', 'ip'), (2, 'event_timestamp', 'event_timestamp'), (3, 'referrer', 'referrer'),
                 (4, 'host', 'host'), (5, 'url', 'url'), (6, 'geodata', extension_schema || '.get_location(ip)'))
        AS c (column_index, name, value)
    LEFT JOIN pg_attribute a ON a.attrelid = to_regclass(target) AND a.attname = c.name;

    INSERT INTO weblog_ingest.pipelines (name, query, search_path, owner, group_id, per_batch, runs)
    VALUES ('weblog',
            format(E'INSERT INTO %s (ip, event_timestamp, referrer, host, url, geodata)\nSELECT %s\nFROM weblog_ingest.events',
                   target, select_list),
            extension_schema, table_owner, '$setting', false, 'per batch');
    PERFORM weblog_ingest.mark_installed();
END
$$;

-- Skip this in a restore, whose dump contains the table and the pipelines.
-- The output of pg_dump and pg_restore begins with a SET of both row_security and xmloption. Only their source is
-- checked, because any user may turn row_security off, and a dump may turn it on.
-- Citus repeats CREATE EXTENSION on its nodes, where a second pipeline would load each event again.
SELECT weblog_ingest.install_weblog()
WHERE EXISTS (SELECT FROM pg_settings WHERE name IN ('row_security', 'xmloption') AND source <> 'session')
  AND current_setting('application_name') NOT LIKE 'citus\_internal%';

DROP FUNCTION weblog_ingest.install_weblog, weblog_ingest.mark_installed, weblog_ingest.outside_extension;
