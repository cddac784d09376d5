"""The built-in pipeline, which loads Kafka into processed_events after CREATE EXTENSION."""

import json
import time
from datetime import datetime, timedelta

import geodata
import psycopg
import pytest
from confluent_kafka.admin import NewPartitions
from helpers import (
    create_pipeline,
    create_role,
    create_topic_table,
    fetch_dead_letters,
    fetch_group_offsets,
    get_loaded_numbers,
    install_extension,
    make_events,
    make_unique_name,
    set_database_settings,
    wait_for_state,
)

from tools import traffic
from tools.machine import wait_until
from tools.postgres import Database

LONDON_LOCATION = geodata.format_location("GB", "England", "London")


def test_event_is_loaded_with_geolocation(weblog_db, kafka, topic):
    event = {
        "url": "/a",
        "referrer": "r",
        "user_agent": "u",
        "host": "h",
        "ip": "81.2.69.160",
        "headers": "{}",
        "event_time": "2026-03-04T05:06:07.123999",
    }
    kafka.send_messages(topic, [json.dumps(event)])
    weblog_db.wait_for_pipeline()
    assert weblog_db.fetch_rows("SELECT * FROM processed_events") == [
        ("81.2.69.160", datetime(2026, 3, 4, 5, 6, 7, 123000), "r", "h", "/a", LONDON_LOCATION)
    ]


def test_status_views_count_every_message(weblog_db, kafka, topic):
    kafka.send_messages(topic, [*make_events(5), "not json", None])
    weblog_db.wait_for_pipeline()
    expected_status = {
        "state": "running",
        "healthy": True,
        "reason": None,
        "workers": 1,
        "messages": 7,
        "rows": 5,
        "skipped": 1,
        "rejected": 1,
        "dead_letters": 1,
        "lag": 0,
        "lag_time": "00:00:00",
    }
    assert weblog_db.fetch_status().items() >= expected_status.items()
    assert weblog_db.fetch_rows(
        "SELECT topic, partition, next_offset, end_offset, lag, pid FROM weblog_ingest.partitions"
    ) == [(topic, 0, 7, 7, 0, *weblog_db.get_pids())]


def get_lag_time_with_last_message_blocked(db, kafka, messages):
    topic = kafka.create_topic(2)
    kafka.send_messages(topic, messages)
    create_topic_table(db, "source", "url int", topic)
    db.fetch_rows("CREATE SEQUENCE arrivals; SELECT pg_advisory_lock(%s)", len(messages))
    query = "SELECT pg_advisory_xact_lock(nextval('arrivals')) FROM source"
    lag_time_query = "SELECT lag_time FROM weblog_ingest.status WHERE pipeline = 'p' AND lag = 1"

    def try_read_lag_time():
        """Returns no row if the worker blocks before it has the end offsets, because lag is then unknown."""
        db.fetch_rows(
            "SELECT weblog_ingest.drop_pipeline('p', if_exists => true); ALTER SEQUENCE arrivals RESTART"
        )
        create_pipeline(db, "p", query, batch_size=len(messages) - 1)
        wait_until(lambda: db.fetch_rows("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
        return db.fetch_rows(lag_time_query)

    return wait_until(try_read_lag_time)[0][0]


def test_future_timestamp_does_not_reduce_lag_time(db, kafka):
    now_ms = int(time.time() * 1000)
    messages = [
        {"value": '{"url": 1}', "partition": 0, "timestamp": now_ms + offset_minutes * 60_000}
        for offset_minutes in (-60, 30, -60)
    ]
    assert get_lag_time_with_last_message_blocked(db, kafka, messages) >= timedelta(hours=1)


def test_lag_time_includes_partition_without_loaded_messages(db, kafka):
    hour_ago_ms = int(time.time() * 1000) - 3_600_000
    messages = [
        {"value": event, "partition": partition, "timestamp": hour_ago_ms}
        for partition, event in enumerate(make_events(2))
    ]
    assert get_lag_time_with_last_message_blocked(db, kafka, messages) >= timedelta(hours=1)


def test_dead_letter_stores_payload_and_metadata(weblog_db, kafka, topic):
    invalid_message = {
        "value": b'{"url": \xff',
        "key": b"\0k",
        "timestamp": 1772600767123,
        "headers": {"h": "v"},
    }
    kafka.send_messages(topic, [*make_events(1), invalid_message, *make_events([1])])
    weblog_db.wait_for_pipeline()
    assert get_loaded_numbers(weblog_db) == [0, 1]
    select_list = (
        'topic, partition, "offset", key, payload, headers, extract(epoch FROM timestamp)::text, sqlstate'
    )
    assert fetch_dead_letters(weblog_db, select_list) == [
        (topic, 0, 1, b"\0k", invalid_message["value"], {"h": "v"}, "1772600767.123000", "22P02")
    ]


@pytest.mark.parametrize("compression_codec", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_messages_are_loaded(weblog_db, kafka, topic, compression_codec):
    kafka.send_messages(topic, make_events(500), compression=compression_codec)
    weblog_db.wait_for_pipeline()
    assert get_loaded_numbers(weblog_db) == list(range(500))


def test_existing_table_is_reused_and_loaded_as_its_owner(empty_db, kafka, topic):
    owner_role = create_role(empty_db)
    empty_db.fetch_rows(f"""
        CREATE TABLE processed_events (id serial, url text, host text, referrer text, geodata jsonb, ip inet,
            event_timestamp timestamptz, loaded_by name DEFAULT session_user);
        INSERT INTO processed_events (url) VALUES ('-1');
        ALTER TABLE processed_events OWNER TO {owner_role}""")
    kafka.send_messages(topic, make_events(1))
    install_extension(empty_db, topic, startup_mode="earliest-offset").wait_for_pipeline()
    assert any(owner_role in notice for notice in empty_db.notices)
    assert empty_db.fetch_rows(
        "SELECT url, loaded_by, geodata->>'city', host(ip) FROM processed_events ORDER BY id"
    ) == [("-1", "postgres", None, None), ("0", owner_role, "London", "81.2.69.160")]


def test_extension_installs_into_requested_schema(empty_db, kafka, topic):
    set_database_settings(empty_db, topic=topic)
    empty_db.fetch_rows('CREATE SCHEMA "Web Log"; CREATE EXTENSION weblog_ingest SCHEMA "Web Log"')
    kafka.send_messages(topic, make_events(1))
    empty_db.wait_for_pipeline()
    assert empty_db.fetch_rows(
        'SELECT geodata, "Web Log".get_location(ip) FROM "Web Log".processed_events'
    ) == [(LONDON_LOCATION, LONDON_LOCATION)]


def test_each_database_has_its_own_pipeline(make_db, kafka):
    topics = [kafka.create_topic(), kafka.create_topic()]
    databases = [install_extension(make_db(), topic) for topic in topics]
    for event_number, (database, topic) in enumerate(zip(databases, topics, strict=True)):
        kafka.send_messages(topic, make_events([event_number]))
        database.wait_for_pipeline()
    assert [get_loaded_numbers(database) for database in databases] == [[0], [1]]


def test_pipeline_without_topic_is_unconfigured_and_has_no_worker(db, kafka, topic):
    wait_for_state(db, "unconfigured", "weblog_ingest.topic")
    wait_until(lambda: not db.get_pids())
    with pytest.raises(psycopg.Error, match="unconfigured"):
        db.wait_for_pipeline()
    kafka.send_messages(topic, make_events(2))
    set_database_settings(db, topic=topic)
    db.fetch_rows("SELECT weblog_ingest.start()")
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1]


def test_config_reload_configures_and_disables_pipeline(make_server, kafka, topic):
    server = make_server(brokers=None, topic=topic)
    db = install_extension(server.admin)
    wait_for_state(db, "unconfigured", "weblog_ingest.brokers")
    kafka.send_messages(topic, make_events(2))
    server.alter_settings(brokers=kafka.get_address())
    db.wait_for_pipeline()
    server.alter_settings(enabled="off")
    wait_for_state(db, "paused", "enabled")
    wait_until(lambda: not db.get_pids())
    kafka.send_messages(topic, make_events([2]))
    assert get_loaded_numbers(db) == [0, 1]
    server.alter_settings(enabled="on")
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1, 2]


def test_without_preload_geoip_works_and_errors_name_the_setting(make_server):
    db = install_extension(make_server({"shared_preload_libraries": ""}).admin)
    assert db.fetch_value("SELECT get_location('81.2.69.160')") == LONDON_LOCATION
    assert "shared_preload_libraries" in db.fetch_status()["reason"]
    assert "shared_preload_libraries" in db.fetch_value(
        "SELECT remedy FROM weblog_ingest.diagnose() WHERE step = 'preload'"
    )
    for sql_statement in (
        "SELECT weblog_ingest.start()",
        "SELECT weblog_ingest.wait_for()",
        "TABLE weblog_ingest.events",
    ):
        with pytest.raises(psycopg.Error, match="shared_preload_libraries"):
            db.fetch_rows(sql_statement)


def test_workers_split_partitions_and_detect_new_partitions(empty_db, kafka):
    topic = kafka.create_topic(4)
    db = install_extension(empty_db, topic, workers=2, startup_mode="latest-offset")
    db.wait_for_pipeline()
    kafka.admin.create_partitions([NewPartitions(topic, 6)])[topic].result()
    wait_until(lambda: len(kafka.get_end_offsets(topic)) == 6)
    producer = kafka.create_producer()
    for event_number, event in enumerate(make_events(600)):
        producer.produce(topic, event, partition=event_number % 6)
    producer.flush()
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == list(range(600))
    assert db.fetch_column("SELECT count(*) FROM weblog_ingest.partitions GROUP BY pid") == [3, 3]


def test_offsets_are_committed_to_consumer_group(empty_db, kafka, topic):
    group_id = make_unique_name("group")
    db = install_extension(empty_db, topic, group_id=group_id)
    kafka.send_messages(topic, make_events(7))
    wait_until(lambda: fetch_group_offsets(kafka, group_id, topic) == [7])
    assert len(get_loaded_numbers(db)) == 7


def test_loading_continues_when_group_rejects_offset_commit(empty_db, kafka, topic):
    group_id = make_unique_name("group")
    group_member = kafka.create_consumer(group_id)
    group_member.subscribe([topic])
    wait_until(lambda: (group_member.poll(0.05), group_member.assignment())[1])
    db = install_extension(empty_db, topic, group_id=group_id)
    kafka.send_messages(topic, make_events(3))
    db.wait_for_pipeline()
    group_member.close()
    assert (get_loaded_numbers(db), db.fetch_status()["last_error"]) == ([0, 1, 2], None)


def test_no_batch_commits_after_pause(weblog_db, kafka, topic):
    kafka.send_messages(topic, traffic.generate_events(60_000))
    wait_until(lambda: weblog_db.fetch_status()["messages"])
    weblog_db.fetch_rows("SELECT weblog_ingest.pause()")
    row_count_at_pause = weblog_db.fetch_value("SELECT count(*) FROM processed_events")
    kafka.send_messages(topic, make_events(1))
    wait_until(lambda: not weblog_db.get_pids())
    assert weblog_db.fetch_value("SELECT count(*) FROM processed_events") == row_count_at_pause
    assert (weblog_db.fetch_status()["state"], weblog_db.fetch_status()["lag"]) == ("paused", None)
    weblog_db.fetch_rows("SELECT weblog_ingest.start()")
    weblog_db.wait_for_pipeline()
    assert weblog_db.fetch_rows("SELECT count(*), count(DISTINCT url) FROM processed_events") == [
        (60_001, 60_001)
    ]


@pytest.mark.parametrize("blocking_statement", ["SELECT weblog_ingest.start()", "LOCK processed_events"])
def test_wait_for_fails_when_caller_blocks_pipeline(weblog_db, kafka, topic, blocking_statement):
    weblog_db.wait_for_pipeline()
    with pytest.raises(psycopg.Error, match="this transaction blocks it"), weblog_db.connection.transaction():
        weblog_db.fetch_rows(blocking_statement)
        kafka.send_messages(topic, make_events(1))
        weblog_db.wait_for_pipeline()
    weblog_db.wait_for_pipeline()
    assert get_loaded_numbers(weblog_db) == [0]


def test_wait_for_reports_progress_and_times_out_with_reason(empty_db):
    db = install_extension(empty_db, "no-such-topic")
    with pytest.raises(psycopg.errors.QueryCanceled, match='topic "no-such-topic" does not exist'):
        db.wait_for_pipeline(seconds=3)
    assert any("waiting for" in notice for notice in db.notices)


def test_wait_for_sees_commits_under_repeatable_read(weblog_db, kafka, topic):
    other_session = Database(weblog_db.server, weblog_db.name)
    other_session.fetch_rows("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    kafka.send_messages(topic, make_events(1))
    other_session.wait_for_pipeline()
    other_session.close()
    assert get_loaded_numbers(weblog_db) == [0]


def get_failed_step_details(db):
    return db.fetch_rows("SELECT step, detail || ' ' || remedy FROM weblog_ingest.diagnose() WHERE NOT ok")


def test_diagnose_reports_failed_steps(empty_db, kafka):
    topic = make_unique_name("late")
    db = install_extension(empty_db, topic, geoip_database="/no/such.mmdb")
    step_names = db.fetch_column("SELECT step FROM weblog_ingest.diagnose()")
    assert step_names == [
        "preload",
        "settings",
        "broker",
        "login",
        "topic",
        "group",
        "start position",
        "GeoIP",
        "target",
        "rights",
        "schema registry",
        "fields",
        "output topics",
        "windows",
        "worker slot",
        "progress",
    ]
    assert [step_name for step_name, _ in get_failed_step_details(db)] == ["topic", "GeoIP"]
    kafka.create_topic(name=topic)
    set_database_settings(db, geoip_database="off")
    db.fetch_rows("SELECT weblog_ingest.start()")
    wait_until(lambda: db.fetch_column("SELECT DISTINCT ok FROM weblog_ingest.diagnose()") == [True])
    db.fetch_rows("ALTER TABLE processed_events DROP url")
    [(step_name, step_detail)] = get_failed_step_details(db)
    assert step_name == "target" and '"url"' in step_detail
