-- A pipeline's SQL is stored as text, so PostgreSQL does not track its dependencies. This function finds the
-- pipelines that reference a missing table or column before and after a command, and warns of the new ones.
CREATE FUNCTION weblog_ingest.warn_of_lost_names() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    missing jsonb := (
        SELECT coalesce(jsonb_object_agg(pipeline, missing_name), '{}') FROM (
            SELECT p.name, min(referenced_name) FROM weblog_ingest.pipelines p, unnest(uses) referenced_name, parse_ident(referenced_name) parts
            WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass(format('%I.%I', parts[1], parts[2]))
                              AND (parts[3] IS NULL OR attname = parts[3]))
            GROUP BY 1) AS found (pipeline, missing_name));
    pipeline text;
BEGIN
    IF tg_event = 'ddl_command_start' THEN
        -- Any role can read the setting, so it holds hashes and not the names of other roles' pipelines.
        PERFORM set_config('weblog_ingest_ddl.missing',
                           ARRAY(SELECT hashtextextended(name, 0) FROM jsonb_object_keys(missing) name)::text, true);
        RETURN;
    END IF;
    FOR pipeline IN SELECT jsonb_object_keys(missing) LOOP
        IF strpos(coalesce(current_setting('weblog_ingest_ddl.missing', true), ''), hashtextextended(pipeline, 0)::text) = 0 THEN
            RAISE WARNING 'pipeline "%" references %, which no longer exists', pipeline, missing->>pipeline
            USING ERRCODE = 'dependent_objects_still_exist',
                  HINT = 'The pipeline cannot run until the object exists again, or until its query is changed with alter_pipeline.';
        END IF;
    END LOOP;
END
$$;
COMMENT ON FUNCTION weblog_ingest.warn_of_lost_names IS 'Internal: warns of DDL that breaks a pipeline';
