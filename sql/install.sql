CREATE EXTENSION weblog_ingest;
\set SHOW_CONTEXT never

SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
WHERE attrelid = 'processed_events'::regclass AND attnum > 0 ORDER BY attnum;
SELECT name, query FROM weblog_ingest.pipelines;
SELECT pipeline, healthy, messages, dead_letters, lag FROM weblog_ingest.status;

-- Every object has a comment.
SELECT pg_describe_object(classid, objid, 0) AS without_comment
FROM pg_depend d JOIN pg_extension e ON e.oid = refobjid AND extname = 'weblog_ingest'
WHERE deptype = 'e'
  AND NOT EXISTS (SELECT FROM pg_description WHERE (classoid, objoid) = (classid, objid))
  AND NOT EXISTS (SELECT FROM pg_type t WHERE classid = 'pg_type'::regclass AND t.oid = objid
                  AND (typelem <> 0 OR typname <> 'location'));

-- pg_dump would lose these changes.
ALTER FOREIGN TABLE weblog_ingest.events ADD extra text;
ALTER FOREIGN TABLE weblog_ingest.events DROP url;
ALTER FOREIGN TABLE weblog_ingest.events OPTIONS (SET topic 'other');
ALTER FOREIGN TABLE weblog_ingest.events ALTER url OPTIONS (field 'path');
ALTER TABLE weblog_ingest.events RENAME TO other;
ALTER SERVER weblog_ingest OPTIONS (brokers 'other:9092');
CREATE USER MAPPING FOR PUBLIC SERVER weblog_ingest;

-- The table is not an extension member, so it survives DROP EXTENSION and is reused.
INSERT INTO processed_events (url) VALUES ('/kept');
DROP EXTENSION weblog_ingest;
SET client_min_messages = warning;
CREATE ROLE regress_weblog_owner;
ALTER TABLE processed_events OWNER TO regress_weblog_owner;
CREATE EXTENSION weblog_ingest;
SELECT url, owner FROM processed_events, weblog_ingest.pipelines;
SELECT weblog_ingest.drop_pipeline('weblog');
DROP OWNED BY regress_weblog_owner;
DROP ROLE regress_weblog_owner;
