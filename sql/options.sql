-- An invalid option is rejected by the command that sets it.
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest;
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest OPTIONS (topics 'a');
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest OPTIONS (topic 'a b');
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest OPTIONS (topic ' , ');
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest OPTIONS (topic 'a', topic_pattern 'b');
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest OPTIONS (topic_pattern '[');
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest OPTIONS (topic 'a', format 'parquet');
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest OPTIONS (topic 'a', delimiter ';');
CREATE FOREIGN TABLE t (a text) SERVER weblog_ingest OPTIONS (topic 'a', format 'csv', delimiter '"');
CREATE FOREIGN TABLE t (a text OPTIONS (path 'a')) SERVER weblog_ingest OPTIONS (topic 'a');
CREATE FOREIGN TABLE t (a text OPTIONS (metadata 'epoch')) SERVER weblog_ingest OPTIONS (topic 'a');
CREATE FOREIGN TABLE t (a text OPTIONS (metadata 'key', field 'a')) SERVER weblog_ingest OPTIONS (topic 'a');
CREATE SERVER s FOREIGN DATA WRAPPER weblog_ingest;
CREATE SERVER s FOREIGN DATA WRAPPER weblog_ingest OPTIONS (brokers 'b', sasl_password 'p');
CREATE SERVER s FOREIGN DATA WRAPPER weblog_ingest OPTIONS (brokers 'b', sasl_mechanism 'GSSAPI');
CREATE SERVER s FOREIGN DATA WRAPPER weblog_ingest OPTIONS (brokers 'b', kafka_properties 'plugin.library.paths=x');
CREATE SERVER s FOREIGN DATA WRAPPER weblog_ingest OPTIONS (brokers 'b', kafka_properties 'linger.ms');
SET weblog_ingest.startup_mode = 'soon';
SET weblog_ingest.on_error = 'ignore';

-- An error that involves several columns or options is raised when the table is first used.
CREATE FOREIGN TABLE two (a text, b text) SERVER weblog_ingest OPTIONS (topic 'a', format 'raw');
EXPLAIN (COSTS OFF) TABLE two;
CREATE FOREIGN TABLE headed (h int OPTIONS (metadata 'headers')) SERVER weblog_ingest OPTIONS (topic 'a');
EXPLAIN (COSTS OFF) TABLE headed;

CREATE SERVER s FOREIGN DATA WRAPPER weblog_ingest
OPTIONS (brokers 'b', security_protocol 'ssl', kafka_properties 'linger.ms = 1; client.id=x client.rack=y');
CREATE FOREIGN TABLE t (a text, o bigint OPTIONS (metadata 'offset'), p int OPTIONS (metadata 'partition'))
SERVER s OPTIONS (topic 'b;a');
EXPLAIN (COSTS OFF) SELECT a FROM t WHERE p IN (1, 2) AND 5 < o LIMIT 3;
EXPLAIN (COSTS OFF) SELECT a FROM t WHERE a = 'x' LIMIT 3;
