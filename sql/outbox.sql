CREATE FOREIGN TABLE sink (v text, p int OPTIONS (metadata 'partition'), h jsonb OPTIONS (metadata 'headers'))
SERVER weblog_ingest OPTIONS (topic 'out', format 'raw');

-- A statement's rows share one outbox row, in the stored format of src/format/packed.h.
BEGIN;
INSERT INTO sink VALUES ('a', 1, '{"k": "v"}'), (NULL, NULL, NULL);
SAVEPOINT s;
INSERT INTO sink VALUES ('undone');
ROLLBACK TO s;
SELECT topic, messages, payload FROM weblog_ingest.outbox;
SELECT topic, messages FROM weblog_ingest.outbox_status;
SET LOCAL client_min_messages = warning;
DROP EXTENSION weblog_ingest CASCADE;
ROLLBACK;

INSERT INTO sink VALUES ('a', -1);
INSERT INTO sink VALUES ('a', 0, '[]');
INSERT INTO sink VALUES (repeat('x', 1000000));
UPDATE sink SET v = 'b';
CREATE FOREIGN TABLE several (v text) SERVER weblog_ingest OPTIONS (topic 'a, b');
INSERT INTO several VALUES ('a');
CREATE FOREIGN TABLE overlapping (a text, b text OPTIONS (field 'a.b')) SERVER weblog_ingest OPTIONS (topic 'a');
INSERT INTO overlapping VALUES ('a');
SELECT weblog_ingest.resume_publishing('out');
SELECT count(*) FROM weblog_ingest.outbox;
