\echo Use "CREATE EXTENSION weblog_ingest" or "ALTER EXTENSION weblog_ingest UPDATE" to load this file. \quit

SET LOCAL search_path = pg_catalog, pg_temp;

-- A running server keeps the library that it loaded at startup, even if another version has been installed since.
DO $$ BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'weblog_ingest.enabled') AND NOT EXISTS (
        SELECT FROM pg_catalog.pg_settings WHERE name = 'weblog_ingest.library_version' AND setting = '@VERSION@')
    THEN
        RAISE 'loaded weblog_ingest library is not version @VERSION@'
        USING ERRCODE = 'object_not_in_prerequisite_state', HINT = 'Restart the server, and repeat the command.';
    END IF;
END $$;

