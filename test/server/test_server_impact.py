"""The extension's effect on the server: shutdown, statistics, WAL, transaction ids, bloat and logging."""

import signal

import psycopg
import pytest
from helpers import (
    create_pipeline,
    create_scratch_database,
    create_topic_table,
    get_loaded_numbers,
    install_extension,
    make_events,
    wait_for_empty_outbox,
)

from tools import traffic
from tools.machine import wait_until


def wait_for_worker_checks(db, check_count):
    """Waits until the worker has run `check_count` more of its once-per-second checks."""
    check_times = set()
    query = "SELECT s.checked_at FROM weblog_ingest.run_marks, weblog_ingest.pipeline_state(pipeline, generation) s WHERE pipeline = 'weblog'"
    wait_until(lambda: (check_times.add(db.fetch_value(query)), len(check_times) > check_count)[1])


def test_busy_pipeline_blocks_neither_shutdown_nor_drop_database(make_server, kafka, topic):
    server = make_server({"fsync": "off"}, batch_size=10)
    kafka.send_messages(topic, traffic.generate_events(100_000))
    scratch_databases = [create_scratch_database(server) for _ in range(2)]
    for db in scratch_databases:
        # The CHECK constraint makes the load take over 15 minutes, so the pipeline stays busy.
        db.fetch_rows(
            "CREATE TABLE processed_events (ip text, event_timestamp timestamp, referrer text, host text, url text CHECK (pg_sleep(0.01) IS NOT NULL), geodata text)"
        )
        install_extension(db, topic)
        wait_until(lambda db=db: db.fetch_status()["messages"])
        db.close()
    server.admin.fetch_rows("SET statement_timeout = '20s'")
    for name in (create_scratch_database(server).name, scratch_databases[0].name):
        server.admin.fetch_rows(f"DROP DATABASE {name}")
    assert scratch_databases[1].fetch_status()["messages"] < 100_000
    server.stop(signal.SIGINT, timeout_seconds=2)
    assert "database system is shut down" in server.log


def test_failed_drop_database_leaves_pipeline_running(weblog_db, kafka, topic):
    weblog_db.wait_for_pipeline()
    with pytest.raises(psycopg.errors.ObjectInUse):
        weblog_db.server.admin.fetch_rows(f"DROP DATABASE {weblog_db.name}")
    kafka.send_messages(topic, make_events(1))
    weblog_db.wait_for_pipeline()
    assert get_loaded_numbers(weblog_db) == [0]


def test_statistics_views_report_inserts_and_worker_names(weblog_db, kafka, topic):
    kafka.send_messages(topic, make_events(100))
    wait_until(
        lambda: (
            weblog_db.fetch_value(
                "SELECT n_tup_ins FROM pg_stat_user_tables WHERE relname = 'processed_events'"
            )
            == 100
        )
    )
    query = "SELECT backend_type, application_name FROM pg_stat_activity WHERE datname = current_database() AND backend_type LIKE 'weblog%'"
    assert weblog_db.fetch_rows(query) == [("weblog_ingest worker", "weblog_ingest worker weblog")]


def test_idle_pipeline_holds_no_snapshot_and_writes_no_wal(make_server, kafka, topic):
    db = install_extension(make_server({"autovacuum": "off"}, dead_letter_retention="1d").admin, topic)
    kafka.send_messages(topic, [*make_events(1), "bad"])
    db.wait_for_pipeline()
    wait_for_worker_checks(db, 2)
    lsn_and_xid_query = "SELECT pg_current_wal_insert_lsn(), pg_snapshot_xmax(pg_current_snapshot())::text"
    start_lsn_and_xid = db.fetch_rows(lsn_and_xid_query)[0]
    wait_for_worker_checks(db, 3)
    end_lsn_and_xid = db.fetch_rows(lsn_and_xid_query)[0]
    wal_records = (
        ""
        if start_lsn_and_xid == end_lsn_and_xid
        else db.server.run_tool(
            "pg_waldump", "-p", db.server.data_directory, "-s", start_lsn_and_xid[0], "-e", end_lsn_and_xid[0]
        )
    )
    assert start_lsn_and_xid[1] == end_lsn_and_xid[1] and all(
        "RUNNING_XACTS" in wal_record for wal_record in wal_records.splitlines()
    )
    wait_until(
        lambda: (
            db.fetch_rows(
                "SELECT state, backend_xmin, xact_start FROM pg_stat_activity WHERE pid = %s", *db.get_pids()
            )
            == [("idle", None, None)]
        )
    )


def test_each_batch_uses_one_transaction_id(weblog_db, kafka, topic):
    for event_number in range(5):
        kafka.send_messages(topic, make_events([event_number]))
        weblog_db.wait_for_pipeline()
        # A subtransaction would give the row a different xmin.
        xmin_query = "SELECT xmin::text FROM processed_events WHERE url = %s"
        assert weblog_db.fetch_value(xmin_query, str(event_number)) == weblog_db.fetch_value(
            "SELECT xmin::text FROM weblog_ingest.offsets"
        )


def test_worker_raises_work_mem_unless_configured(db, kafka, topic):
    kafka.send_messages(topic, make_events(1))
    create_topic_table(db, "source", "url text", topic)
    db.fetch_rows("CREATE TABLE seen (n serial, setting text)")
    for name in ("unset", "set"):
        create_pipeline(db, name, "INSERT INTO seen (setting) SELECT current_setting('work_mem') FROM source")
        db.wait_for_pipeline(name)
        db.fetch_rows(f"ALTER DATABASE {db.name} SET work_mem = '1MB'")
    assert db.fetch_column("SELECT setting FROM seen ORDER BY n") == ["32MB", "1MB"]


def test_offsets_and_outbox_do_not_bloat(make_server, kafka, topic):
    db = install_extension(make_server({"autovacuum": "off", "fsync": "off"}).admin)
    kafka.send_messages(topic, make_events(6000))
    create_topic_table(db, "source", "url text", topic)
    create_topic_table(db, "sink", "v text", kafka.create_topic(), format="raw")
    create_pipeline(db, "p", "INSERT INTO sink SELECT repeat(url, 15000) FROM source", batch_size=1)
    wait_until(lambda: db.fetch_status("p")["messages"] == 6000, timeout=120)
    wait_for_empty_outbox(db)
    size_mb_query = "SELECT pg_total_relation_size(%s) / 2^20"
    assert (
        db.fetch_value(size_mb_query, "weblog_ingest.offsets")
        + db.fetch_value(size_mb_query, "weblog_ingest.counters")
        < 1
    )
    assert db.fetch_value(size_mb_query, "weblog_ingest.outbox") < 200  # 340 MB were inserted in total


def test_repeated_failure_is_logged_once_per_minute(weblog_db):
    weblog_db.wait_for_pipeline()
    log_start = len(weblog_db.server.log)
    weblog_db.fetch_rows("SET log_min_messages = error; ALTER TABLE processed_events DROP host")
    error_times = set()
    wait_until(
        lambda: (error_times.add(weblog_db.fetch_status()["last_error_time"]), len(error_times) > 5)[1]
    )
    [log_line] = weblog_db.server.log[log_start:].splitlines()
    assert 'column "host"' in log_line


def test_pg_stat_statements_tracks_pipeline_inserts(make_server, kafka, topic):
    db = install_extension(
        make_server(
            {
                "shared_preload_libraries": "pg_stat_statements,weblog_ingest",
                "pg_stat_statements.track": "all",
            }
        ).admin,
        topic,
    )
    kafka.send_messages(topic, make_events(3))
    db.wait_for_pipeline()
    assert (
        db.fetch_value(
            "CREATE EXTENSION pg_stat_statements;"
            "SELECT sum(rows) FROM pg_stat_statements WHERE query LIKE 'INSERT INTO public.processed_events%'"
        )
        == 3
    )


def test_rejected_rows_do_not_overflow_subtransaction_cache(weblog_db, kafka, topic):
    weblog_db.fetch_rows(
        "SELECT weblog_ingest.pause(); ALTER TABLE processed_events ADD CHECK (url::int % 2 = 0), ADD xid xid8 DEFAULT pg_current_xact_id()"
    )
    kafka.send_messages(topic, make_events(1000))
    weblog_db.fetch_rows("SELECT weblog_ingest.start()")
    weblog_db.wait_for_pipeline()
    assert (
        weblog_db.fetch_value(
            "SELECT max(n) FROM (SELECT count(DISTINCT xmin::text) AS n FROM processed_events GROUP BY xid) per_transaction"
        )
        <= 64
    )
