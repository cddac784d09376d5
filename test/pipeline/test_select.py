"""SELECT from a topic, outside any pipeline."""

import os
import signal
from pathlib import Path

import psycopg
import pytest
from helpers import (
    create_topic_table,
    install_extension,
    make_events,
    make_unique_name,
)

from tools.kafka import PASSWORD, USER
from tools.machine import reserve_port, wait_until

NOON_MS = 1772625600_000
COLUMNS = (
    "n int OPTIONS (field 'url'), p int OPTIONS (metadata 'partition'), o bigint OPTIONS (metadata 'offset'),"
    " at timestamp(3) OPTIONS (metadata 'timestamp')"
)


@pytest.fixture
def numbers_topic(db, kafka):
    """3000 messages in three partitions, with timestamps at 1 s intervals from NOON_MS."""
    topic = kafka.create_topic(3)
    kafka.send_messages(
        topic,
        (
            {"value": event, "partition": n % 3, "timestamp": NOON_MS + n * 1000}
            for n, event in enumerate(make_events(3000))
        ),
    )
    create_topic_table(db, "numbers", COLUMNS, topic)
    return topic


def get_foreign_scan_plan(db, query):
    plan_node = db.fetch_value(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")[0]["Plan"]
    while plan_node["Node Type"] != "Foreign Scan":
        plan_node = plan_node["Plans"][-1]
    return plan_node


@pytest.mark.parametrize(
    ("where_condition", "expected_row_count", "expected_read_count"),
    [
        ("true", 3000, 3000),
        ("p = 1", 1000, 1000),
        ("p IN (0, 2, 7) AND o < 10", 20, 20),
        ("1 > p AND 990 <= o", 10, 10),
        ("o BETWEEN 5 AND 6", 6, 6),
        ("o = ANY ('{3, 5}')", 6, 9),
        ("o > (SELECT 997)", 6, 6),
        ("o < 0", 0, 0),
        ("o = (SELECT NULL::int)", 0, 0),
        ("at >= '2026-03-04 12:49:00'", 60, 60),
        ("at > timestamptz '2026-03-04 12:49:00Z'", 59, 60),
        ("at >= date '2026-03-05'", 0, 0),
        ("at < '2026-03-04 12:00:10'", 10, 3000),
        ("p = 1 OR o = 0", 1002, 3000),
    ],
)
def test_conditions_are_pushed_down_to_fetch(
    db, numbers_topic, where_condition, expected_row_count, expected_read_count
):
    db.fetch_rows("SET TimeZone = 'UTC'")
    scan_plan = get_foreign_scan_plan(db, f"SELECT * FROM numbers WHERE {where_condition}")
    assert (scan_plan["Actual Rows"], scan_plan["Kafka Messages Read"]) == (
        expected_row_count,
        expected_read_count,
    )


@pytest.mark.parametrize("time_zone", ["Europe/Berlin", "America/New_York", "Etc/GMT-3", "Etc/GMT+3"])
def test_timestamp_pushdown_is_correct_in_any_time_zone(db, numbers_topic, time_zone):
    db.fetch_rows("SET TimeZone = %s", time_zone)
    assert (
        db.fetch_value(
            "SELECT count(*) FROM numbers WHERE at >= timestamp '2026-03-04 12:49:00'::timestamptz"
        )
        == 60
    )


def test_explain_shows_bounds_and_limit(db, numbers_topic):
    scan_plan = get_foreign_scan_plan(db, "SELECT * FROM numbers WHERE p = 1 AND o >= 10 LIMIT 5")
    assert (scan_plan["Kafka Topic"], set(scan_plan["Kafka Fetch"].split(", "))) == (
        [numbers_topic],
        {"partition = 1", "offset >= 10"},
    )
    assert scan_plan["Kafka Limit"] == scan_plan["Kafka Messages Read"] == 5


def test_scan_stops_at_initial_end_offsets_and_stores_no_offsets(db, kafka, numbers_topic):
    with db.connection.transaction():
        db.fetch_rows("DECLARE scan CURSOR FOR SELECT n FROM numbers; FETCH 1 FROM scan")
        kafka.send_messages(numbers_topic, make_events(100))
        assert len(db.fetch_rows("FETCH ALL FROM scan")) == 2999
    assert db.fetch_rows("TABLE weblog_ingest.offsets") == []


def test_scan_supports_rescan_and_parallel_join(db, numbers_topic):
    assert db.fetch_column(
        "SELECT (SELECT n FROM numbers WHERE p = 2 AND o = g) FROM generate_series(0, 3) g"
    ) == [
        2,
        5,
        8,
        11,
    ]
    db.fetch_rows(
        "CREATE TABLE big AS SELECT generate_series(1, 100000) AS n; ANALYZE big;"
        "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0"
    )
    assert db.fetch_value("SELECT count(*) FROM numbers JOIN big USING (n)") == 2999


def test_scan_skips_invalid_messages_and_decodes_only_projected_columns(db, kafka, topic):
    kafka.send_messages(topic, ['{"a": 1, "b": "visitor-data"}', "{", '{"a": 3, "b": 4}'])
    create_topic_table(db, "t", "a int, b int", topic)
    assert db.fetch_column("SELECT a FROM t") == [1, 3]
    assert db.fetch_column("SELECT b FROM t") == [4]
    assert [notice.split(" of ")[0] for notice in db.notices] == [f"skipped offset {n}" for n in (1, 0, 1)]
    assert "visitor-data" not in db.server.log


def test_scan_reads_topic_lists_patterns_and_metadata(db, kafka):
    topic_prefix = make_unique_name("p")
    topics = [kafka.create_topic(name=f"{topic_prefix}.{topic_suffix}") for topic_suffix in ("1", "2", "1x")]
    for topic in topics:
        kafka.send_messages(
            topic,
            [
                {
                    "value": "v",
                    "key": "k",
                    "timestamp": NOON_MS,
                    "headers": [("a", b"1"), ("b", None), ("a", b"\xff")],
                }
            ],
        )
    column_definitions = (
        "t text OPTIONS (metadata 'topic'), k text OPTIONS (metadata 'key'), ms bigint OPTIONS (metadata 'timestamp'),"
        " h jsonb OPTIONS (metadata 'headers'), v text"
    )
    create_topic_table(
        db, "listed", column_definitions, f"{topics[1]}; {topics[0]},{topics[0]}", format="RAW"
    )
    create_topic_table(
        db, "matched", column_definitions, None, topic_pattern=rf"{topic_prefix}\.\d", format="raw"
    )
    for table_name in ("listed", "matched"):
        assert db.fetch_rows(f"TABLE {table_name} ORDER BY 1") == [
            (topic_name, "k", NOON_MS, {"a": ["1", {"base64": "/w=="}], "b": None}, "v")
            for topic_name in topics[:2]
        ]


def test_scan_authenticates_with_user_mapping(db, kafka, topic):
    kafka.send_messages(topic, make_events(1))
    db.fetch_rows(
        "CREATE SERVER other FOREIGN DATA WRAPPER weblog_ingest OPTIONS (brokers %s, ssl_ca_file %s);"
        "CREATE USER MAPPING FOR PUBLIC SERVER other OPTIONS (sasl_username %s, sasl_password 'no')",
        kafka.get_address("LOGIN"),
        str(kafka.ca_file),
        USER,
    )
    create_topic_table(db, "t", "url int", topic, "other")
    with pytest.raises(psycopg.errors.InvalidPassword, match="user mapping"):
        db.fetch_rows("TABLE t")
    db.fetch_rows(
        "CREATE USER MAPPING FOR CURRENT_USER SERVER other OPTIONS (sasl_username %s, sasl_password %s)",
        USER,
        PASSWORD,
    )
    assert db.fetch_column("TABLE t") == [0]


def count_threads_and_sockets(backend_pid):
    descriptor_targets = [
        os.readlink(descriptor_path) for descriptor_path in Path(f"/proc/{backend_pid}/fd").iterdir()
    ]
    return len(os.listdir(f"/proc/{backend_pid}/task")), sum(
        descriptor_target.startswith(("socket:", "pipe:")) for descriptor_target in descriptor_targets
    )


def test_scan_leaks_no_thread_or_socket(db, numbers_topic):
    db.fetch_rows(
        f"CREATE SERVER down FOREIGN DATA WRAPPER weblog_ingest OPTIONS (brokers '127.0.0.1:{reserve_port()}')"
    )
    create_topic_table(db, "unreachable", "n int", "t", "down")
    create_topic_table(db, "missing", "n int", "missing")
    backend_pid = db.fetch_value("SELECT pg_backend_pid()")
    initial_counts = count_threads_and_sockets(backend_pid)
    for query in (
        "TABLE numbers",
        "TABLE numbers LIMIT 1",
        "SELECT * FROM weblog_ingest.diagnose()",
        "DO $$BEGIN PERFORM 1 / (n - 9) FROM numbers; EXCEPTION WHEN division_by_zero THEN END$$",
    ):
        db.fetch_rows(query)
        assert count_threads_and_sockets(backend_pid) == initial_counts, query
    for query, expected_error in {
        "SELECT 1 / (n - 2000) FROM numbers": psycopg.errors.DivisionByZero,
        "TABLE missing": psycopg.errors.FdwTableNotFound,
        "SET statement_timeout = 200; TABLE unreachable": psycopg.errors.QueryCanceled,
    }.items():
        with pytest.raises(expected_error):
            db.fetch_rows(query)
        assert count_threads_and_sockets(backend_pid) == initial_counts, query


def test_scan_is_cancellable_while_broker_is_suspended(make_server, make_kafka):
    kafka = make_kafka()
    topic = kafka.create_topic()
    db = install_extension(make_server(brokers=kafka.get_address()).admin)
    kafka.send_messages(topic, ["x" * 100_000] * 600)
    create_topic_table(db, "t", "v text", topic, format="raw")
    backend_pid = db.fetch_value("SELECT pg_backend_pid()")
    initial_counts = count_threads_and_sockets(backend_pid)
    db.fetch_rows("SET statement_timeout = '1s'")
    db.fetch_rows("BEGIN; DECLARE scan CURSOR FOR TABLE t; MOVE 1 FROM scan")
    kafka.send_signal(signal.SIGSTOP)
    for query in ("MOVE ALL FROM scan", "ROLLBACK; TABLE t"):
        with pytest.raises(psycopg.errors.QueryCanceled):
            db.fetch_rows(query)
    wait_until(lambda: count_threads_and_sockets(backend_pid) == initial_counts, timeout=5)


def test_cached_parallel_plan_with_topic_scan_is_reusable(db, kafka, topic):
    kafka.send_messages(topic, [*make_events(3), '{"url": "x"}'])
    create_topic_table(db, "source", "url int", topic)
    db.fetch_rows("""
        CREATE TABLE big AS SELECT generate_series(1, 1000) n; ANALYZE big;
        SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;
        PREPARE both_ AS SELECT (SELECT count(*) FROM big), (SELECT count(url) FROM source)""")
    for _ in range(2):
        assert db.fetch_rows("EXECUTE both_") == [(1000, 3)]
    assert "Workers Launched: 0" in "".join(db.fetch_column("EXPLAIN ANALYZE EXECUTE both_"))
