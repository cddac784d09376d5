"""A pipeline that makes no progress, or whose result is incomplete, is not healthy."""

import json
import os
import signal
from contextlib import contextmanager, suppress

import psycopg
import pytest
from helpers import (
    create_pipeline,
    create_topic_table,
    create_window,
    fetch_failed_steps,
    get_loaded_numbers,
    install_extension,
    make_events,
    make_unique_name,
    read_topic_values,
    wait_for_outbox_state,
    wait_for_state,
)

from tools.clock import WallClock
from tools.machine import wait_until
from tools.postgres import Database


@contextmanager
def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def build_timed_event(time_of_day):
    return json.dumps({"url": "0", "event_time": f"2026-03-04T{time_of_day}:00"})


def create_copy_pipeline(db, source_topic, sink_topic):
    create_topic_table(db, "source", "url int", source_topic)
    create_topic_table(db, "sink", "v text", sink_topic, format="raw")
    create_pipeline(db, "p", "INSERT INTO sink TABLE source")


def test_suspended_worker_is_stalled_and_replaced_on_restart(make_server, kafka, topic):
    db = install_extension(make_server(stall_timeout="500ms").admin, topic)
    db.wait_for_pipeline()
    [worker_pid] = db.get_pids()
    with suspend_process(worker_pid):
        kafka.send_messages(topic, make_events(3))
        assert not wait_for_state(db, "stalled", f"process {worker_pid} has made no progress", timeout=20)[
            "healthy"
        ]
        db.fetch_rows("SELECT weblog_ingest.pause(), weblog_ingest.start()")
        db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1, 2]


def test_pause_interrupts_suspended_worker_outside_batch(weblog_db):
    weblog_db.wait_for_pipeline()
    [worker_pid] = weblog_db.get_pids()
    lock_session = Database(weblog_db.server, weblog_db.name)
    lock_session.fetch_rows("BEGIN; LOCK weblog_ingest.run_marks")
    wait_until(
        lambda: weblog_db.fetch_value(
            "SELECT wait_event_type = 'Lock' FROM pg_stat_activity WHERE pid = %s", worker_pid
        )
    )
    with suspend_process(worker_pid):
        lock_session.close()
        weblog_db.fetch_rows("SET statement_timeout = '15s'; SELECT weblog_ingest.pause()")
    assert weblog_db.fetch_status()["state"] == "paused"


def test_suspended_publisher_is_stalled_and_degrades_pipeline(make_server, kafka, topic):
    db, sink_topic = install_extension(make_server(stall_timeout="500ms").admin), kafka.create_topic()
    create_copy_pipeline(db, topic, sink_topic)
    kafka.send_messages(topic, make_events(1))
    db.wait_for_pipeline("p")
    [publisher_pid] = db.get_pids("publisher")
    wait_until(
        lambda: db.fetch_value("SELECT state = 'idle' FROM pg_stat_activity WHERE pid = %s", publisher_pid)
    )
    with suspend_process(publisher_pid):
        kafka.send_messages(topic, make_events([1]))
        assert not wait_for_state(db, "degraded", f'topic "{sink_topic}"', "p", timeout=20)["healthy"]
        assert f"process {publisher_pid}" in wait_for_outbox_state(db, sink_topic, "stalled")["reason"]
    db.wait_for_pipeline("p")
    assert wait_for_state(db, "running", pipeline_name="p")["healthy"] and read_topic_values(
        kafka, sink_topic
    ) == [
        "0",
        "1",
    ]


def test_missing_output_topic_degrades_pipeline(db, kafka, topic):
    sink_topic = make_unique_name("missing")
    create_copy_pipeline(db, topic, sink_topic)
    assert fetch_failed_steps(db, "p") == ["output topics"]
    kafka.send_messages(topic, make_events(1))
    assert "does not exist" in wait_for_state(db, "degraded", sink_topic, "p", timeout=30)["reason"]
    kafka.create_topic(name=sink_topic)
    assert wait_for_state(db, "running", pipeline_name="p")["healthy"]


def test_commit_waiting_for_missing_standby_is_stalled(make_server, kafka):
    topic = kafka.create_topic(2)
    db = install_extension(make_server(stall_timeout="500ms").admin, topic)
    create_window(db, "w", "SELECT $1")
    kafka.send_messages(topic, [build_timed_event("01:00")], 0)
    db.wait_for_pipeline()
    db.server.alter_settings(synchronous_standby_names="missing")
    kafka.send_messages(topic, [build_timed_event("02:00")], 0)
    assert not wait_for_state(db, "stalled", "has made no progress", timeout=20)["healthy"]
    db.fetch_rows(
        "SET synchronous_commit = local; SET statement_timeout = '15s'; SELECT weblog_ingest.pause()"
    )


def test_loading_and_publishing_continue_across_wall_clock_steps(make_server, shared_directory, kafka, topic):
    wall_clock, sink_topic = WallClock(shared_directory), kafka.create_topic()
    db = install_extension(make_server(environment=wall_clock.environment).admin)
    create_copy_pipeline(db, topic, sink_topic)
    for event_number, offset_seconds in enumerate([0, -600, 600, 0]):
        wall_clock.set_offset(offset_seconds)
        kafka.send_messages(topic, make_events([event_number]))
        wait_until(lambda: len(read_topic_values(kafka, sink_topic)) > event_number, timeout=30)  # noqa: B023
        db.wait_for_pipeline("p")
        assert db.fetch_status("p")["healthy"]
    assert read_topic_values(kafka, sink_topic) == ["0", "1", "2", "3"]
    assert "restarting worker because the system clock stepped backward" in db.server.log


def test_failing_window_degrades_pipeline(weblog_db, kafka, topic):
    weblog_db.fetch_rows("CREATE TABLE results (start timestamp CONSTRAINT never CHECK (false))")
    create_window(weblog_db, "w", "INSERT INTO results VALUES ($1)")
    kafka.send_messages(topic, [build_timed_event("01:00"), build_timed_event("02:00")])
    assert not wait_for_state(weblog_db, "degraded", 'window "w"', timeout=30)["healthy"]
    assert fetch_failed_steps(weblog_db) == ["windows", "progress"]
    weblog_db.fetch_rows("ALTER TABLE results DROP CONSTRAINT never")
    assert wait_for_state(weblog_db, "running")["healthy"]


def test_rejecting_state_persists_across_restart_until_dead_letters_are_deleted(make_server, kafka, topic):
    db = install_extension(make_server().admin, topic)
    kafka.send_messages(topic, [*make_events(2), *["bad"] * 5])
    rejecting_since = wait_for_state(db, "rejecting", "5 of the last 7")["since"]
    db.server.stop()
    db.server.start()
    assert wait_for_state(db, "rejecting", "5 of the last 7", timeout=20)["since"] == rejecting_since
    db.fetch_rows("DELETE FROM weblog_ingest.dead_letters")
    assert db.fetch_status()["healthy"]


def test_wait_for_does_not_repeat_a_notice(db):
    create_topic_table(db, "source", "url int", make_unique_name("missing"))
    create_pipeline(db, "p", "SELECT FROM source")
    wait_for_state(db, "retrying", pipeline_name="p")
    with pytest.raises(psycopg.errors.QueryCanceled):
        db.wait_for_pipeline("p", 5)
    assert len(db.notices) == 1


def test_publisher_gets_worker_slot_when_pipelines_use_all_slots(make_server, kafka, topic):
    db, sink_topic = install_extension(make_server({"max_worker_processes": 4}).admin), kafka.create_topic()
    create_copy_pipeline(db, topic, sink_topic)
    create_pipeline(db, "q", "INSERT INTO sink TABLE source")
    db.wait_for_pipeline("p")
    db.wait_for_pipeline("q")
    kafka.send_messages(topic, make_events(1))
    wait_until(lambda: read_topic_values(kafka, sink_topic) == ["0", "0"], timeout=40)
    query = "SELECT state, reason LIKE 'no background worker slot%' FROM weblog_ingest.status WHERE pipeline <> 'weblog' ORDER BY 1"
    wait_until(lambda: db.fetch_rows(query) == [("retrying", True), ("running", None)])
