"""The cost of a message depends neither on statistics nor on what other sessions do."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import create_window, install_extension, make_events

from tools.machine import wait_until
from tools.postgres import Database

PERIOD_COUNT = 30_000


def test_period_backlog_loads_with_stale_statistics(empty_db, kafka, topic):
    db = install_extension(empty_db, topic, batch_size=1000)
    db.fetch_rows("ALTER TABLE weblog_ingest.window_periods SET (autovacuum_enabled = off)")
    create_window(db, "w", "SELECT $1", lateness="100 days")

    def load_events_at_minutes(event_minutes):
        kafka.send_messages(
            topic,
            (
                json.dumps({"url": "/", "event_time": 1_700_000_000 + 60 * event_minute})
                for event_minute in event_minutes
            ),
        )
        db.wait_for_pipeline(seconds=40)

    load_events_at_minutes([0])
    db.fetch_rows("ANALYZE weblog_ingest.window_periods")
    load_events_at_minutes(range(1, PERIOD_COUNT))
    # More than 20 rows for one period are merged into one.
    db.fetch_rows("""
        INSERT INTO weblog_ingest.window_periods SELECT p.* FROM generate_series(1, 30),
        (SELECT * FROM weblog_ingest.window_periods ORDER BY first_end LIMIT 1) p""")
    wait_until(
        lambda: db.fetch_value("SELECT count(*) FROM weblog_ingest.window_periods") == PERIOD_COUNT,
        timeout=30,
    )
    load_events_at_minutes([PERIOD_COUNT])
    assert db.fetch_status()["rows"] == PERIOD_COUNT + 1


@pytest.mark.parametrize(
    ("statement_prefix", "holds_snapshot"),
    [("", False), ("BEGIN;", False), ("BEGIN ISOLATION LEVEL REPEATABLE READ;", True)],
)
def test_wait_for_holds_no_snapshot_of_its_own(weblog_db, kafka, topic, statement_prefix, holds_snapshot):
    weblog_db.wait_for_pipeline()
    waiting_session, lock_session = (
        Database(weblog_db.server, weblog_db.name),
        Database(weblog_db.server, weblog_db.name),
    )
    lock_session.fetch_rows("BEGIN; LOCK processed_events")
    kafka.send_messages(topic, make_events(3))
    has_snapshot_query = (
        "SELECT backend_xmin IS NOT NULL FROM pg_stat_activity WHERE pid = %s AND wait_event = 'Extension'"
    )
    backend_pid = waiting_session.fetch_value("SELECT pg_backend_pid()")
    with ThreadPoolExecutor() as thread_pool:
        row_count_future = thread_pool.submit(
            waiting_session.fetch_value,
            f"{statement_prefix} SELECT weblog_ingest.wait_for(); SELECT count(*) FROM processed_events",
        )
        try:
            wait_until(
                lambda: weblog_db.fetch_value(has_snapshot_query, backend_pid) is holds_snapshot, timeout=10
            )
        finally:
            lock_session.close()
        assert row_count_future.result() == (0 if holds_snapshot else 3)
    waiting_session.close()


def test_commits_are_grouped_while_snapshot_blocks_pruning(weblog_db, kafka, topic):
    weblog_db.wait_for_pipeline()
    snapshot_session = Database(weblog_db.server, weblog_db.name)
    snapshot_session.fetch_rows("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    # The trigger simulates the CPU cost of the dead row versions from an hour of commits.
    weblog_db.fetch_rows("""
        CREATE FUNCTION consume_cpu() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM count(*) FROM generate_series(1, 200000); RETURN NULL; END';
        CREATE TRIGGER consume_cpu AFTER UPDATE ON weblog_ingest.offsets EXECUTE FUNCTION consume_cpu()""")

    def has_grouped_commit():
        """Sends a message at each poll, less often than batch_timeout."""
        kafka.send_messages(topic, make_events(1))
        return weblog_db.fetch_value(
            "SELECT max(count) >= 8 FROM (SELECT count(*) FROM processed_events GROUP BY xmin::text) c"
        )

    wait_until(has_grouped_commit, timeout=30)
    snapshot_session.close()
