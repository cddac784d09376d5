"""stop_at, relative positions and test_pipeline."""

import json
import time
from datetime import UTC, datetime

import psycopg
import pytest
from helpers import (
    create_pipeline,
    create_role,
    create_topic_table,
    create_window,
    fetch_window_status,
    get_loaded_numbers,
    install_extension,
    make_events,
    read_sql_blocks,
)

from tools.machine import wait_until

COPY_QUERY = "INSERT INTO numbers SELECT url::int FROM weblog_ingest.events"
DAY_MS = 86400_000


def build_timestamped_events(event_numbers, timestamp_ms):
    return [
        {"value": message_value, "timestamp": int(timestamp_ms)}
        for message_value in make_events(event_numbers)
    ]


def get_now_ms():
    return time.time() * 1000


def get_copied_numbers(db):
    return db.fetch_column("SELECT n FROM numbers ORDER BY 1")


@pytest.fixture
def db_and_topic(empty_db, kafka):
    """A database with the table numbers, and its topic of three partitions."""
    topic = kafka.create_topic(3)
    db = install_extension(empty_db, topic, startup_mode="earliest-offset")
    db.fetch_rows("CREATE TABLE numbers (n int)")
    return db, topic


def test_backfill_recipe_finishes_releases_worker_and_resumes(db_and_topic, kafka):
    db, topic = db_and_topic
    kafka.send_messages(
        topic,
        build_timestamped_events([0], get_now_ms() - 8 * DAY_MS)
        + build_timestamped_events([1, 2], get_now_ms() - 6 * DAY_MS),
        0,
    )
    db.fetch_rows("SELECT weblog_ingest.pause()")
    db.fetch_rows(*read_sql_blocks("docs/recipes.md", "A back-fill"))
    db.wait_for_pipeline("last_week")
    kafka.send_messages(topic, make_events([3]))
    wait_until(lambda: db.get_pids("worker") == [])
    db.fetch_rows("SELECT weblog_ingest.start('last_week')")
    db.wait_for_pipeline("last_week")
    pipeline_status = db.fetch_status("last_week")
    assert (
        pipeline_status["state"],
        pipeline_status["healthy"],
        pipeline_status["lag"],
        pipeline_status["rows"],
    ) == ("finished", True, 0, 2)
    db.fetch_rows("SELECT weblog_ingest.alter_pipeline('last_week', reset => '{stop_at}')")
    db.wait_for_pipeline("last_week")
    assert db.fetch_column("SELECT url FROM last_week ORDER BY 1") == ["1", "2", "3"]


@pytest.mark.parametrize("worker_count", [1, 3])
def test_stop_at_and_start_at_same_time_leave_no_gap(db_and_topic, kafka, worker_count):
    db, topic = db_and_topic
    for index, age_days in enumerate([5, 4, 2, 4, 1]):
        kafka.send_messages(
            topic,
            build_timestamped_events(range(index * 500, index * 500 + 500), get_now_ms() - age_days * DAY_MS),
            0,
        )
    kafka.send_messages(topic, build_timestamped_events([2500], get_now_ms() - 9 * DAY_MS), 1)
    create_pipeline(db, "before", COPY_QUERY, stop_at="3 Days ago", workers=worker_count, batch_size=70)
    db.wait_for_pipeline("before")
    assert get_copied_numbers(db) == [*range(1000), 2500]
    create_pipeline(db, "after", COPY_QUERY, startup_mode="72 hours ago")
    db.wait_for_pipeline("after")
    assert get_copied_numbers(db) == list(range(2501))


def test_future_stop_at_ends_before_first_later_message(db_and_topic, kafka):
    db, topic = db_and_topic
    stop_ms = get_now_ms() + 2000
    kafka.send_messages(
        topic,
        build_timestamped_events([1], stop_ms - 1)
        + build_timestamped_events([2], stop_ms)
        + build_timestamped_events([3], stop_ms - 1),
        0,
    )
    create_pipeline(db, "p", COPY_QUERY, stop_at=datetime.fromtimestamp(int(stop_ms) / 1000, UTC).isoformat())
    wait_until(lambda: db.fetch_status("p")["state"] == "finished")
    assert get_copied_numbers(db) == [1]


def test_stop_at_closes_complete_window_periods(db_and_topic, kafka):
    db, topic = db_and_topic
    event_times = ["2026-03-04T00:00:00Z", "2026-03-06T00:00:00Z"]
    kafka.send_messages(
        topic, [json.dumps({"url": "1", "event_time": event_time}) for event_time in event_times], 0
    )
    db.fetch_rows("CREATE TABLE ran (start timestamp); BEGIN")
    create_pipeline(db, "p", COPY_QUERY, stop_at="latest")
    create_window(db, "w", "INSERT INTO ran VALUES ($1)", "1 day", pipeline="p", lateness="1 day")
    db.fetch_rows("COMMIT")
    db.wait_for_pipeline("p")
    assert db.fetch_column("TABLE ran") == [datetime(2026, 3, 4)]
    assert "may not be complete" in fetch_window_status(db)["reason"]
    create_window(
        db, "w", "INSERT INTO ran VALUES ($1)", "1 day", pipeline="p", idle_timeout="1 hour", or_replace=True
    )
    db.wait_for_pipeline("p")
    assert db.fetch_column("TABLE ran") == [datetime(2026, 3, 4), datetime(2026, 3, 6)]
    kafka.send_messages(topic, make_events([2]))
    db.fetch_rows("SELECT weblog_ingest.alter_pipeline('p', stop_at => 'latest')")
    db.wait_for_pipeline("p")
    assert get_copied_numbers(db) == [1, 1, 2]


@pytest.mark.parametrize(
    "stop_position", ["7 ago", "ago", "-1 day ago", "9999999 years ago", "group-offsets", "7 days"]
)
def test_invalid_stop_at_is_rejected(weblog_db, stop_position):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="stop_at"):
        weblog_db.fetch_rows("SELECT weblog_ingest.alter_pipeline('weblog', stop_at => %s)", stop_position)


def test_dry_run_counts_latest_messages_by_outcome_and_rolls_back(db, kafka):
    topic = kafka.create_topic(2)
    kafka.send_messages(
        topic,
        ["old"] * 50 + ['{"n": 1}', '[{"n": 2}, {"n": 3}]', '{"n": 1}', '{"n": "x"}', '{"n": "y"}', ""],
        0,
    )
    kafka.send_messages(topic, ['{"n": 4}'], 1)
    create_topic_table(db, "source", "n int", topic)
    db.fetch_rows("CREATE TABLE numbers (n int CONSTRAINT once UNIQUE)")
    dry_run_query = "SELECT * FROM weblog_ingest.test_pipeline('INSERT INTO numbers TABLE source', last => 7)"
    dry_run_rows = db.fetch_rows(dry_run_query)
    assert [row[:3] for row in dry_run_rows] == [
        ("loaded", 3, 4),
        ("skipped", 1, 0),
        ("dead letter", 1, 0),
        ("dead letter", 2, 0),
    ]
    assert '"once"' in dry_run_rows[2][3] and "offset 53" in dry_run_rows[3][4]
    assert (
        get_copied_numbers(db),
        db.fetch_rows("TABLE weblog_ingest.dead_letters"),
        get_loaded_numbers(db),
    ) == ([], [], [])
    role_name = create_role(db)
    db.fetch_rows(
        f"SELECT weblog_ingest.grant_pipelines('{role_name}'); GRANT ALL ON numbers TO {role_name}; SET ROLE {role_name}"
    )
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        db.fetch_rows(dry_run_query)


def test_stop_at_includes_earlier_messages_in_and_behind_an_open_transaction(db_and_topic, kafka):
    db, topic = db_and_topic
    two_days_ago_ms = int(get_now_ms() - 2 * DAY_MS)
    producer = kafka.create_producer({"transactional.id": topic})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(topic, make_events(1)[0], partition=0, timestamp=two_days_ago_ms)
    producer.flush()
    kafka.send_messages(topic, build_timestamped_events([1], two_days_ago_ms), 0)
    create_pipeline(db, "p", COPY_QUERY, stop_at="1 day ago")
    wait_until(
        lambda: db.fetch_value(
            "SELECT count(stop_offset) = 3 FROM weblog_ingest.offsets WHERE pipeline = 'p'"
        )
    )
    producer.commit_transaction(60)
    db.wait_for_pipeline("p")
    assert (db.fetch_status("p")["state"], get_copied_numbers(db)) == ("finished", [0, 1])
