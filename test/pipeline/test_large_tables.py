"""Runs the SQL examples of docs/large-tables.md unmodified."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from helpers import fetch_dead_letters, get_loaded_numbers, install_extension, read_sql_blocks

from tools.machine import wait_until

DOC_PATH = "docs/large-tables.md"


def require_extension(server, name):
    if not server.admin.fetch_rows("SELECT FROM pg_available_extensions WHERE name = %s", name):
        pytest.skip(f"{name} is not installed for this PostgreSQL")


def generate_dated_events(event_numbers):
    """In each 100 events, one event_time is null, one a year in the past and one a year in the future."""
    now = datetime.now(UTC)
    for n in event_numbers:
        day_offset = {1: -365, 2: 365}.get(n % 100, -(n % 7))
        yield json.dumps(
            {"url": str(n), "event_time": (now + timedelta(day_offset)).isoformat() if n % 100 else None}
        )


def test_pg_partman_conversion_under_load_loses_no_event(server, empty_db, kafka, topic):
    require_extension(server, "pg_partman")
    convert_sql, move_sql, maintenance_sql = read_sql_blocks(DOC_PATH, "Daily partitions with pg_partman")
    db, message_count = install_extension(empty_db, topic, batch_size=3), 12_000
    kafka.send_messages(topic, generate_dated_events(range(message_count)))
    wait_until(lambda: db.fetch_status()["messages"] > 200)
    db.fetch_rows(convert_sql)
    assert 200 < db.fetch_value("SELECT count(*) FROM processed_events_old") < message_count, (
        "the conversion must run during the load"
    )
    db.fetch_rows(move_sql)
    db.wait_for_pipeline()
    future_numbers = db.fetch_column("SELECT url::int FROM processed_events_old") + [
        offset for offset, _ in fetch_dead_letters(db)
    ]
    assert sorted(future_numbers) == list(range(2, message_count, 100))
    assert get_loaded_numbers(db) == [n for n in range(message_count) if n % 100 != 2]
    assert db.fetch_value("SELECT count(DISTINCT tableoid) FROM processed_events") == 7 + 1

    db.fetch_rows("UPDATE partman.part_config SET retention = '3 days', premake = 9")
    db.fetch_rows(maintenance_sql)
    retention_select = (
        "SELECT min(event_timestamp)::date - current_date, count(*) FILTER (WHERE event_timestamp IS NULL)"
    )
    assert db.fetch_rows(f"{retention_select} FROM processed_events") == [(-3, message_count // 100)]
    future_time = datetime.now(UTC) + timedelta(8)
    kafka.send_messages(
        topic, [json.dumps({"url": str(message_count), "event_time": future_time.isoformat()})]
    )
    db.wait_for_pipeline()
    assert get_loaded_numbers(db)[-1] == message_count


def create_citus_cluster(make_server):
    """Returns a coordinator and two worker nodes, connected by Unix sockets."""
    worker_nodes = [make_server({"shared_preload_libraries": "citus"}) for _ in range(2)]
    coordinator = make_server(
        {"shared_preload_libraries": "citus,weblog_ingest", "citus.shard_count": 4}, batch_size=200
    )
    for server in (*worker_nodes, coordinator):
        server.admin.fetch_rows("CREATE EXTENSION citus")
    coordinator.admin.fetch_rows(
        "SELECT citus_set_coordinator_host(%s, %s)", str(coordinator.directory), coordinator.port
    )
    for worker_node in worker_nodes:
        coordinator.admin.fetch_rows(
            "SELECT citus_add_node(%s, %s)", str(worker_node.directory), worker_node.port
        )
    return coordinator, worker_nodes


def test_citus_table_is_loaded_exactly_once_across_kills(server, make_server, kafka, topic):
    require_extension(server, "citus")
    (coordinator, worker_nodes), message_count, rng = (
        create_citus_cluster(make_server),
        200_000,
        random.Random(5),
    )
    db = install_extension(coordinator.admin, topic)
    db.fetch_rows(*read_sql_blocks(DOC_PATH, "Citus"))
    kafka.send_messages(
        topic, (json.dumps({"url": str(n), "ip": f"81.2.69.{n % 256}"}) for n in range(message_count))
    )
    kafka.send_messages(topic, ['{"url": "no address"}'])
    for killed_server in [coordinator, *worker_nodes] * 4:
        target_count = db.fetch_status()["messages"] + rng.randint(1, 3000)
        wait_until(
            lambda target_count=target_count: db.fetch_status()["messages"] >= target_count, db.fetch_status
        )
        assert db.fetch_status()["messages"] < message_count, "each kill must occur during the load"
        killed_server.kill()
        killed_server.start()
    db.wait_for_pipeline(seconds=300)
    db.fetch_rows("SELECT recover_prepared_transactions()")
    assert [
        worker_node.admin.fetch_rows("TABLE weblog_ingest.pipelines") for worker_node in worker_nodes
    ] == [[], []]
    assert get_loaded_numbers(db) == list(range(message_count))
    assert [offset for offset, _ in fetch_dead_letters(db)] == [message_count]
