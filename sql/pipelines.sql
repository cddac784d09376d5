\set SHOW_CONTEXT never
CREATE FOREIGN TABLE source (n int) SERVER weblog_ingest OPTIONS (topic 'a');
CREATE FOREIGN TABLE second_source (n int) SERVER weblog_ingest OPTIONS (topic 'b');
CREATE TABLE target (n int);

-- create_pipeline validates the query.
SELECT weblog_ingest.create_pipeline('p', 'INSERT INTO target VALUES (1)');
SELECT weblog_ingest.create_pipeline('p', 'INSERT INTO target TABLE source UNION TABLE second_source');
SELECT weblog_ingest.create_pipeline('p', 'INSERT INTO target TABLE source; COMMIT');
SELECT weblog_ingest.create_pipeline('p', 'SELECT * INTO other FROM source');
SELECT weblog_ingest.create_pipeline('p', 'INSERT INTO missing TABLE source');
SELECT weblog_ingest.create_pipeline('p', 'DELETE FROM source');
SELECT weblog_ingest.create_pipeline('', 'INSERT INTO target TABLE source');

SELECT weblog_ingest.create_pipeline('p', 'INSERT INTO target TABLE source', workers => 2, on_error => 'STOP');
SELECT weblog_ingest.create_pipeline('p', 'INSERT INTO target TABLE source');
SELECT count(*) FROM target;

-- The other arguments are validated too.
SELECT weblog_ingest.alter_pipeline('p', startup_mode => 'soon');
SELECT weblog_ingest.alter_pipeline('p', on_error => 'ignore');
SELECT weblog_ingest.alter_pipeline('p', workers => 0);
SELECT weblog_ingest.alter_pipeline('p', batch_size => -1);
SELECT weblog_ingest.alter_pipeline('p', batch_timeout => '1 day');
SELECT weblog_ingest.alter_pipeline('p', partitions => '{1, NULL}');
SELECT weblog_ingest.alter_pipeline('p', reset => '{query}');
SELECT weblog_ingest.alter_pipeline('q', workers => 1);

SELECT weblog_ingest.alter_pipeline('p', partitions => '{0, 2}', paused => true, reset => '{workers}');
SELECT name, paused, on_error, workers, partitions FROM weblog_ingest.pipelines;
SELECT pipeline, state, reason FROM weblog_ingest.status;

BEGIN;
SELECT weblog_ingest.drop_pipeline('p');
ROLLBACK;
SELECT weblog_ingest.replay('p');
SELECT weblog_ingest.drop_pipeline('p');
SELECT count(*) FROM weblog_ingest.pipelines;
