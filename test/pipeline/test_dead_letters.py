"""Rows that the target table rejects, on_error, and replay."""

import json
import random
import threading

import psycopg
import pytest
from helpers import (
    create_pipeline,
    create_topic_table,
    extract_suggested_sql,
    fetch_dead_letters,
    get_loaded_numbers,
    install_extension,
    make_events,
    set_database_settings,
    wait_for_state,
)

from tools.machine import wait_until
from tools.postgres import Database

REJECT_FUNCTION_DDL = (
    "CREATE FUNCTION reject_row() RETURNS trigger LANGUAGE plpgsql AS"
    " $$BEGIN IF NEW.n % 37 = 5 THEN RAISE 'no' USING ERRCODE = '{}'; END IF; RETURN NEW; END$$;"
)
PARENT_DDL = "CREATE TABLE parent AS SELECT n FROM generate_series(0, 299) n WHERE n % 37 <> 5; ALTER TABLE parent ADD PRIMARY KEY (n);"

# Each case is (DDL, select list, expected SQLSTATE), and rejects the rows with n % 37 = 5.
REJECTION_CASES = {
    "check": ("CREATE TABLE t (n int CHECK (n % 37 <> 5))", "n", "23514"),
    "unique": ("CREATE TABLE t (n int UNIQUE)", "n - (n % 37 = 5)::int", "23505"),
    "foreign key": (f"{PARENT_DDL} CREATE TABLE t (n int REFERENCES parent)", "n", "23503"),
    "deferred foreign key": (
        f"{PARENT_DDL} CREATE TABLE t (n int REFERENCES parent DEFERRABLE INITIALLY DEFERRED)",
        "n",
        "23503",
    ),
    "trigger": (
        f"CREATE TABLE t (n int); {REJECT_FUNCTION_DDL.format('P0001')} CREATE TRIGGER r BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION reject_row()",
        "n",
        "P0001",
    ),
    "deferred trigger": (
        f"CREATE TABLE t (n int); {REJECT_FUNCTION_DDL.format('42501')} CREATE CONSTRAINT TRIGGER r AFTER INSERT ON t"
        " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION reject_row()",
        "n",
        "42501",
    ),
    "index entry": (
        "CREATE TABLE t (n int, s text); CREATE INDEX ON t (s)",
        "n, (SELECT string_agg(md5(g::text), '') FROM generate_series(1, (n % 37 = 5)::int * 400) g)",
        "54000",
    ),
    "no partition": (
        "CREATE TABLE t (n int) PARTITION BY LIST ((n % 37 = 5)); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (false)",
        "n",
        "23514",
    ),
    "cast": ("CREATE TABLE t (n int)", "(n || repeat('x', (n % 37 = 5)::int))::int", "22P02"),
    "cast to tsquery": (
        "CREATE TABLE t (n int, q tsquery)",
        "n, (n || repeat(' &', (n % 37 = 5)::int))::tsquery",
        "42601",
    ),
}


@pytest.mark.parametrize("case_name", REJECTION_CASES)
def test_rejected_row_dead_letters_only_its_message(db, kafka, topic, case_name):
    setup_ddl, select_list, expected_sqlstate = REJECTION_CASES[case_name]
    kafka.send_messages(topic, make_events(300))
    create_topic_table(db, "source", "n int OPTIONS (field 'url')", topic)
    db.fetch_rows(setup_ddl)
    create_pipeline(db, "p", f"INSERT INTO t SELECT {select_list} FROM source")
    db.wait_for_pipeline("p")
    assert db.fetch_column("SELECT n FROM t") == [n for n in range(300) if n % 37 != 5]
    assert fetch_dead_letters(db, '"offset", sqlstate') == [(n, expected_sqlstate) for n in range(5, 300, 37)]


def test_later_statement_can_satisfy_deferred_foreign_key(db, kafka, topic):
    kafka.send_messages(topic, make_events(50))
    create_topic_table(db, "source", "url int", topic)
    db.fetch_rows(
        "CREATE TABLE parent (n int PRIMARY KEY CHECK (n <> 20)); CREATE TABLE child (n int REFERENCES parent INITIALLY DEFERRED)"
    )
    create_pipeline(db, "p", "INSERT INTO child TABLE source; INSERT INTO parent TABLE source")
    db.wait_for_pipeline("p")
    assert fetch_dead_letters(db, '"offset"') == [(20,)]


@pytest.mark.parametrize(
    ("trigger_level", "trigger_body"),
    [
        ("STATEMENT", "RAISE 'table is unavailable'"),
        ("ROW", "INSERT INTO dropped_table VALUES (1)"),
        ("ROW", "RAISE 'full' USING ERRCODE = 'disk_full'"),
    ],
)
def test_environment_error_creates_no_dead_letter(weblog_db, kafka, topic, trigger_level, trigger_body):
    weblog_db.wait_for_pipeline()
    weblog_db.fetch_rows(
        f"CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {trigger_body}; END$$;"
        f"CREATE TRIGGER fail BEFORE INSERT ON processed_events FOR EACH {trigger_level} EXECUTE FUNCTION fail()"
    )
    kafka.send_messages(topic, make_events(5))
    wait_for_state(weblog_db, "retrying")
    weblog_db.fetch_rows("DROP TRIGGER fail ON processed_events")
    weblog_db.wait_for_pipeline()
    assert (get_loaded_numbers(weblog_db), fetch_dead_letters(weblog_db)) == (list(range(5)), [])


def generate_mixed_messages(rng, message_count):
    """Yields (message, loaded numbers). The numbers are [] for a skipped message and None for an invalid one."""
    for n in range(0, message_count * 2, 2):
        valid_row = {"n": n}
        yield rng.choices(
            [
                (json.dumps(valid_row), [n]),
                (json.dumps([valid_row, {"N": n + 1}]), [n, n + 1]),
                (None, []),
                ("[]", []),
                (json.dumps([valid_row, {"n": -1}]), None),
                (json.dumps([valid_row, {"n": "x"}]), None),
                ('{"n": -2}', None),
                (json.dumps(valid_row)[: rng.randrange(1, 5)] + "\\ud83d", None),
                (b"\xff" + rng.randbytes(9), None),
            ],
            [rng.choice([1, 60]), 3, 1, 1, 1, 1, 1, 1, 1],
        )[0]


@pytest.mark.parametrize("random_seed", range(4))
def test_every_message_is_counted_for_any_batch_size(db, kafka, topic, random_seed):
    rng = random.Random(random_seed)
    message_cases = list(generate_mixed_messages(rng, 1500))
    kafka.send_messages(topic, [message for message, _ in message_cases])
    create_topic_table(db, "source", "n int", topic)
    db.fetch_rows(
        "CREATE TABLE parent AS SELECT generate_series(-1, 3000) AS n; ALTER TABLE parent ADD PRIMARY KEY (n)"
    )
    for batch_size in {1, rng.randint(2, 20), rng.randint(21, 500), 10_000}:
        name = f"p{batch_size}"
        db.fetch_rows(
            f"CREATE TABLE {name} (n int CHECK (n <> -1) REFERENCES parent INITIALLY DEFERRED, arrival serial)"
        )
        create_pipeline(db, name, f"INSERT INTO {name} TABLE source", batch_size=batch_size)
        db.wait_for_pipeline(name)
        pipeline_status = db.fetch_status(name)
        assert db.fetch_column(f"SELECT n FROM {name} ORDER BY arrival") == [
            n for _, expected_numbers in message_cases for n in expected_numbers or []
        ]
        assert db.fetch_column(
            'SELECT "offset" FROM weblog_ingest.dead_letters WHERE pipeline = %s ORDER BY id', name
        ) == [
            offset for offset, (_, expected_numbers) in enumerate(message_cases) if expected_numbers is None
        ]
        assert (
            sum(bool(expected_numbers) for _, expected_numbers in message_cases)
            + pipeline_status["dead_letters"]
            + pipeline_status["skipped"]
            == pipeline_status["messages"]
            == 1500
        )


INVALID_TIME_EVENT = '{"url": "1", "event_time": "visitor-data"}'


def test_on_error_null_loads_row_and_counts_nulled_value(empty_db, kafka, topic):
    kafka.send_messages(topic, [INVALID_TIME_EVENT, "not json"])
    db = install_extension(empty_db, topic, on_error="null")
    db.wait_for_pipeline()
    assert db.fetch_rows("SELECT url, event_timestamp FROM processed_events") == [("1", None)]
    assert db.fetch_status().items() >= {"nulled": 1, "rejected": 1}.items()


@pytest.mark.parametrize("invalid_message", [INVALID_TIME_EVENT, '{"url": "visitor-data"}'])
def test_on_error_stop_reports_offset_without_payload(db, kafka, topic, invalid_message):
    db.fetch_rows("ALTER TABLE processed_events ADD CHECK (url::int >= 0)")
    kafka.send_messages(topic, [*make_events([0]), invalid_message, *make_events([2])])
    set_database_settings(db, topic=topic, on_error="stop")
    db.fetch_rows("SELECT weblog_ingest.start()")
    status_reason = wait_for_state(db, "failed", "partition 0, offset 1")["reason"]
    assert get_loaded_numbers(db) == [0] and "visitor-data" not in status_reason + db.server.log
    db.fetch_rows(extract_suggested_sql(status_reason))
    db.wait_for_pipeline()
    assert (get_loaded_numbers(db), fetch_dead_letters(db)) == ([0, 2], [])


def test_pipeline_fails_at_max_dead_letter_size_and_deletes_nothing(empty_db, kafka, topic):
    kafka.send_messages(topic, ["x" * 3000] * 5 + make_events(1))
    db = install_extension(empty_db, topic, max_dead_letter_size="10kB", batch_size=1)
    status_reason = wait_for_state(db, "failed", "max_dead_letter_size")["reason"]
    assert len(fetch_dead_letters(db)) == 3
    db.fetch_rows(f"DELETE FROM weblog_ingest.dead_letters; {extract_suggested_sql(status_reason)}")
    db.wait_for_pipeline()
    assert (get_loaded_numbers(db), db.fetch_status()["rejected"], db.fetch_status()["dead_letters"]) == (
        [0],
        5,
        2,
    )


def test_dead_letters_are_deleted_after_retention(empty_db, kafka, topic):
    kafka.send_messages(topic, ["old", "new"])
    db = install_extension(empty_db, topic, dead_letter_retention="1d")
    db.wait_for_pipeline()
    db.fetch_rows(
        "UPDATE weblog_ingest.dead_letters SET failed_at = now() - interval '25 hours' WHERE payload = 'old'"
    )
    wait_until(lambda: fetch_dead_letters(db, "payload") == [(b"new",)])


def test_replay_loads_corrected_messages_with_metadata(db, kafka, topic):
    kafka.send_messages(
        topic,
        [
            {"value": message_value, "key": "k", "headers": {"h": "v"}, "timestamp": 5000}
            for message_value in ("{", '{"n": -1}', "x")
        ],
    )
    create_topic_table(
        db,
        "source",
        "n int, o int OPTIONS (metadata 'offset'), k text OPTIONS (metadata 'key'),"
        " h jsonb OPTIONS (metadata 'headers'), ms bigint OPTIONS (metadata 'timestamp')",
        topic,
    )
    db.fetch_rows("CREATE TABLE t (LIKE source, CONSTRAINT positive CHECK (n > 0))")
    create_pipeline(db, "p", "INSERT INTO t TABLE source")
    db.wait_for_pipeline("p")
    assert (
        db.fetch_value("""UPDATE weblog_ingest.dead_letters SET payload = '{"n": 7}' WHERE id = 1;
                       ALTER TABLE t DROP CONSTRAINT positive; SELECT weblog_ingest.replay('p', '{1, 3}')""")
        == 1
    )
    assert fetch_dead_letters(db, "id") == [(2,), (3,)]
    assert db.fetch_value("SELECT weblog_ingest.replay('p')") == 1
    assert db.fetch_rows("TABLE t") == [(7, 0, "k", {"h": "v"}, 5000), (-1, 1, "k", {"h": "v"}, 5000)]
    assert db.fetch_status("p").items() >= {"rows": 2, "rejected": 3, "dead_letters": 1}.items()


def create_corrected_dead_letters(db, kafka, topic, message_count):
    kafka.send_messages(topic, [event[:-1] for event in make_events(message_count)])
    install_extension(db, topic, batch_size=100).wait_for_pipeline()
    db.fetch_rows("UPDATE weblog_ingest.dead_letters SET payload = payload || '}'")
    return db


def test_concurrent_replays_load_each_message_once(empty_db, kafka, topic):
    db = create_corrected_dead_letters(empty_db, kafka, topic, 5000)
    replayed_counts = []
    replay_threads = [
        threading.Thread(
            target=lambda: replayed_counts.append(
                Database(db.server, db.name).fetch_value("SELECT weblog_ingest.replay()")
            )
        )
        for _ in range(2)
    ]
    for thread_method in (threading.Thread.start, threading.Thread.join):
        for replay_thread in replay_threads:
            thread_method(replay_thread)
    assert (len(replayed_counts), sum(replayed_counts), get_loaded_numbers(db)) == (
        2,
        5000,
        list(range(5000)),
    )


def test_crash_during_replay_loads_each_message_once(make_server, kafka, topic):
    server = make_server()
    db = create_corrected_dead_letters(server.admin, kafka, topic, 500)
    db.fetch_rows("BEGIN; SELECT weblog_ingest.replay(); CHECKPOINT")
    server.kill()
    server.start()
    assert (db.fetch_value("SELECT weblog_ingest.replay()"), get_loaded_numbers(db)) == (
        500,
        list(range(500)),
    )


def create_replayable_pipeline(db, kafka, topic, query, column_definitions="url text"):
    """Creates the paused pipeline p with `query`, and two dead letters with corrected payloads."""
    kafka.send_messages(topic, ["bad", "bad"])
    create_topic_table(db, "source", column_definitions, topic)
    create_pipeline(db, "p", "SELECT FROM source")
    db.wait_for_pipeline("p")
    db.fetch_rows("SELECT weblog_ingest.alter_pipeline('p', %s, paused => true, per_batch => true)", query)
    db.fetch_rows("""UPDATE weblog_ingest.dead_letters SET payload = '{"url": "1", "pair": {"a": 1}}'""")


@pytest.mark.parametrize(
    "cursor_query",
    ["TABLE source", "SELECT s.url, n FROM source s, LATERAL generate_series(1, length(s.url) * 3) n"],
    ids=["scan", "join"],
)
def test_cursor_is_invalid_after_its_batch_ends(db, kafka, topic, cursor_query):
    db.fetch_rows(f"""
        CREATE FUNCTION leave_open() RETURNS void LANGUAGE plpgsql AS $$
        DECLARE c refcursor := 'left_open'; BEGIN OPEN c FOR {cursor_query}; MOVE c; END $$""")
    create_replayable_pipeline(db, kafka, topic, "SELECT url FROM source; SELECT leave_open()")
    db.fetch_rows("BEGIN; SELECT weblog_ingest.replay('p')")
    if "LATERAL" in cursor_query:
        assert db.fetch_rows("FETCH 2 FROM left_open") == [("1", 2), ("1", 3)]
    with pytest.raises(psycopg.errors.FdwInvalidHandle, match="after the end of its batch"):
        db.fetch_rows("FETCH ALL FROM left_open")
    db.fetch_rows("ROLLBACK")


@pytest.mark.parametrize(
    "alter_statement",
    ["ALTER FOREIGN TABLE source ALTER url TYPE text", "ALTER TYPE pair ALTER ATTRIBUTE a TYPE text"],
    ids=["column", "attribute"],
)
def test_function_cannot_alter_source_type_during_batch(db, kafka, topic, alter_statement):
    db.fetch_rows(f"""
        CREATE TYPE pair AS (a int); CREATE TABLE t (v text);
        CREATE FUNCTION retype() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            IF EXISTS (SELECT FROM t) THEN {alter_statement}; END IF; END $$""")
    insert_statement = "INSERT INTO t SELECT url::text || pair::text FROM source"
    create_replayable_pipeline(
        db, kafka, topic, f"{insert_statement}; SELECT retype(); {insert_statement}", "url int, pair pair"
    )
    with pytest.raises(psycopg.errors.ObjectInUse):
        db.fetch_rows("SELECT weblog_ingest.replay('p')")


PIPELINE_CALLS = [
    "replay('p')",
    "diagnose('p')",
    "create_pipeline('q', 'INSERT INTO t TABLE source', paused => true)",
]


def test_replay_diagnose_and_create_preserve_callers_constraint_modes(db, kafka, topic):
    db.fetch_rows("""
        CREATE TABLE t (v text); CREATE TABLE parent (n int PRIMARY KEY);
        CREATE TABLE late (n int REFERENCES parent INITIALLY DEFERRED);
        CREATE TABLE early (n int REFERENCES parent DEFERRABLE)""")
    create_replayable_pipeline(db, kafka, topic, "INSERT INTO t TABLE source")
    for function_call in (
        f"SELECT count(*) FROM weblog_ingest.{function_call}" for function_call in PIPELINE_CALLS
    ):
        db.fetch_rows(
            f"BEGIN; INSERT INTO late VALUES (1); {function_call}; INSERT INTO parent VALUES (1); SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK"
        )
        db.fetch_rows(f"BEGIN; {function_call}; INSERT INTO late VALUES (1); ROLLBACK")
        db.fetch_rows(
            f"BEGIN; SET CONSTRAINTS ALL DEFERRED; {function_call}; INSERT INTO early VALUES (1); ROLLBACK"
        )
        with pytest.raises(psycopg.errors.ForeignKeyViolation):
            db.fetch_rows(f"BEGIN; {function_call}; INSERT INTO early VALUES (1)")
        db.fetch_rows("ROLLBACK")
    db.fetch_rows("BEGIN; INSERT INTO late VALUES (1)")
    assert db.fetch_column("SELECT ok FROM weblog_ingest.diagnose('p') WHERE step = 'target'") == [True]
    assert db.fetch_value("SELECT weblog_ingest.replay('p')") == 2
    with pytest.raises(psycopg.errors.ForeignKeyViolation):
        db.fetch_rows("COMMIT")
