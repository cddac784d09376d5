-- A subscription FOR ALL TABLES also replicates the extension's tables. The subscriber must run no pipeline.
CREATE FUNCTION weblog_ingest.keep_subscriber_paused() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM weblog_ingest.run_marks;
    RETURN NULL;
END
$$;
COMMENT ON FUNCTION weblog_ingest.keep_subscriber_paused IS 'Internal: deletes replicated rows of run_marks';
