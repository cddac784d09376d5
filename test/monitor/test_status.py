"""A healthy pipeline is loading new messages, and a lag of 0 means that all messages are loaded."""

import psycopg
import pytest
from helpers import (
    create_pipeline,
    create_role,
    create_topic_table,
    fetch_dead_letters,
    fetch_failed_steps,
    get_loaded_numbers,
    install_extension,
    make_events,
    wait_for_state,
)

from tools.machine import wait_until
from tools.postgres import Database

BLOCKING_CONSTRAINT_DDL = "ALTER TABLE processed_events ADD CONSTRAINT hang CHECK (pg_sleep(600) IS NOT NULL)"


def test_lag_includes_messages_after_open_kafka_transaction(empty_db, kafka, topic):
    db = install_extension(empty_db, topic, stall_timeout="1s")
    db.wait_for_pipeline()
    transactional_producer = kafka.create_producer({"transactional.id": topic})
    transactional_producer.init_transactions(60)
    transactional_producer.begin_transaction()
    transactional_producer.produce(topic, make_events(1)[0])
    transactional_producer.flush()
    kafka.send_messages(topic, make_events([1, 2]))
    wait_until(lambda: db.fetch_status()["lag"] == 3)
    assert not wait_for_state(db, "stalled", "open transaction")["healthy"]
    assert db.fetch_value("SELECT lag_time > '1s' FROM weblog_ingest.status")
    with pytest.raises(psycopg.errors.QueryCanceled, match="3 messages are not committed"):
        db.wait_for_pipeline(seconds=2)
    transactional_producer.commit_transaction(60)
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1, 2]
    wait_until(lambda: wait_for_state(db, "running")["lag"] == 0)


def test_lag_is_accurate_inside_pipeline_during_slow_batches(db, kafka, topic):
    kafka.send_messages(topic, make_events(60))
    create_topic_table(db, "source", "url int", topic)
    db.fetch_rows("CREATE TABLE seen (first int, lag bigint, lag_time interval)")
    query = """
        INSERT INTO seen SELECT url, lag, lag_time FROM source, weblog_ingest.status WHERE pipeline = 'p' AND url % 10 = 0;
        SELECT pg_sleep(0.1) FROM source"""
    create_pipeline(db, "p", query, batch_size=10)
    db.wait_for_pipeline("p")
    assert db.fetch_rows("SELECT first, lag, lag_time > '0' FROM seen WHERE first > 0") == [
        (first_number, 60 - first_number, True) for first_number in range(10, 60, 10)
    ]
    assert db.fetch_value("SELECT count(*) FROM seen WHERE lag = 0 OR lag_time = '0'") == 0


def test_pipeline_is_rejecting_when_all_messages_fail(weblog_db, kafka, topic):
    kafka.send_messages(topic, ["this stays a dead letter", *make_events(100)])
    weblog_db.wait_for_pipeline()
    weblog_db.fetch_rows(
        "ALTER TABLE processed_events ADD extra int NOT NULL DEFAULT 0; ALTER TABLE processed_events ALTER extra DROP DEFAULT"
    )
    kafka.send_messages(topic, make_events(range(100, 115)))
    weblog_db.wait_for_pipeline()
    pipeline_status = wait_for_state(weblog_db, "rejecting", "15 of the last 20 messages")
    assert (
        not pipeline_status["healthy"]
        and "23502" in pipeline_status["reason"]
        and fetch_failed_steps(weblog_db) == ["progress"]
    )
    weblog_db.fetch_rows("ALTER TABLE processed_events DROP extra; SELECT weblog_ingest.replay()")
    assert wait_for_state(weblog_db, "running")["healthy"] and get_loaded_numbers(weblog_db) == list(
        range(115)
    )


def test_blocked_batch_is_stalled_and_pause_cancels_it(empty_db, kafka, topic):
    db = install_extension(empty_db, topic, stall_timeout="1s")
    db.fetch_rows(BLOCKING_CONSTRAINT_DDL)
    kafka.send_messages(topic, make_events(2))
    assert not wait_for_state(db, "stalled", "has made no progress")["healthy"]
    assert fetch_failed_steps(db) == ["progress"]
    db.fetch_rows("SET statement_timeout = '60s'; SELECT weblog_ingest.pause()")
    db.fetch_rows("ALTER TABLE processed_events DROP CONSTRAINT hang; SELECT weblog_ingest.start()")
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1]


def test_owner_statement_timeout_applies_to_worker(empty_db, kafka, topic):
    empty_db.fetch_rows(f"ALTER ROLE postgres IN DATABASE {empty_db.name} SET statement_timeout = '2s'")
    db = install_extension(empty_db, topic)
    db.fetch_rows(f"SET statement_timeout = 0; {BLOCKING_CONSTRAINT_DDL}")
    kafka.send_messages(topic, make_events(1))
    assert (
        f'topic "{topic}", partition 0, offset 0'
        in wait_for_state(db, "retrying", "statement timeout")["reason"]
    )
    assert fetch_dead_letters(db) == []


def test_create_pipeline_warns_when_no_worker_slot_is_free(make_server, kafka, topic):
    db = install_extension(make_server({"max_worker_processes": 4}).admin)
    wait_for_state(db, "unconfigured")
    create_topic_table(db, "source", "url text", topic)
    for name in ("first", "second", "third"):
        assert db.notices == []
        create_pipeline(db, name, "SELECT FROM source")
    assert db.notices == ['no background worker slot is free for pipeline "third"']
    wait_until(
        lambda: any("worker slot" in fetch_failed_steps(db, name) for name in ("first", "second", "third"))
    )


@pytest.mark.parametrize(
    ("column_definitions", "select_expression"),
    [("language regconfig", "language"), ("language text", "language::regconfig")],
    ids=["column", "cast"],
)
def test_invalid_object_name_in_message_creates_dead_letter(
    db, kafka, topic, column_definitions, select_expression
):
    language_names = ["english", "Visitor_Secret", "nowhere.english", "a.b.c.d.e", '\\"', "german"]
    kafka.send_messages(topic, [f'{{"language": "{name}"}}' for name in language_names])
    create_topic_table(db, "source", column_definitions, topic)
    db.fetch_rows("CREATE TABLE t (language text)")
    create_pipeline(db, "p", f"INSERT INTO t SELECT {select_expression} FROM source")
    db.wait_for_pipeline("p")
    assert db.fetch_column("TABLE t") == ["english", "german"]
    assert fetch_dead_letters(db, '"offset"') == [(1,), (2,), (3,), (4,)]
    assert "visitor_secret" not in f"{db.server.log}{db.fetch_status('p')}".lower()


def test_owner_sees_outbox_status_of_own_topics_only(db, kafka):
    owner_role = create_role(db)
    for name in ("mine", "theirs"):
        create_topic_table(db, name, "v text", f"{name}-missing")
        db.fetch_rows(f"INSERT INTO {name} VALUES ('a')")
    db.fetch_rows(
        f"SELECT weblog_ingest.grant_pipelines('{owner_role}'); GRANT INSERT ON mine TO {owner_role}"
    )
    owner_session = Database(db.server, db.name, owner_role)
    wait_until(
        lambda: (
            owner_session.fetch_rows("SELECT topic, state FROM weblog_ingest.outbox_status")
            == [("mine-missing", "retrying")]
        )
    )
