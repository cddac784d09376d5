"""Database faults neither lose nor duplicate a message."""

import random
import signal
import subprocess

import pytest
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
    read_topic_values,
    wait_for_state,
)

from tools.machine import wait_until
from tools.postgres import Database, chown_to_server_user

TARGET_FAULTS = {
    "dropped": (
        "ALTER TABLE processed_events RENAME TO t; CREATE TABLE kept AS TABLE t; DROP TABLE t",
        "ALTER TABLE kept RENAME TO processed_events; GRANT INSERT ON processed_events TO {owner}",
        "does not exist",
    ),
    "renamed": (
        "ALTER TABLE processed_events RENAME TO t",
        "ALTER TABLE t RENAME TO processed_events",
        "does not exist",
    ),
    "column dropped": (
        "ALTER TABLE processed_events DROP host",
        "ALTER TABLE processed_events ADD host text",
        '"host"',
    ),
    "column retyped": (
        "ALTER TABLE processed_events ALTER host TYPE int USING 0",
        "ALTER TABLE processed_events ALTER host TYPE text",
        '"host"',
    ),
    "grant revoked": (
        "REVOKE INSERT ON processed_events FROM {owner}",
        "GRANT INSERT ON processed_events TO {owner}",
        "permission denied",
    ),
    "locked": ("BEGIN; LOCK processed_events", "COMMIT", "lock timeout"),
}


@pytest.mark.parametrize("fault_name", TARGET_FAULTS)
def test_worker_retries_until_target_table_is_repaired(empty_db, kafka, topic, fault_name):
    db, owner_role = empty_db, create_role(empty_db)
    break_sql, repair_sql, expected_reason = (
        fault_template.format(owner=owner_role) for fault_template in TARGET_FAULTS[fault_name]
    )
    db.fetch_rows(
        "CREATE TABLE processed_events (ip text, event_timestamp timestamp, referrer text, host text, url text, geodata text);"
        f"ALTER TABLE processed_events OWNER TO {owner_role}"
    )
    kafka.send_messages(topic, make_events(3))
    install_extension(db, topic).wait_for_pipeline()
    other_session = Database(db.server, db.name)
    other_session.fetch_rows(break_sql)
    kafka.send_messages(topic, make_events([3, 4]))
    wait_for_state(db, "retrying", expected_reason)
    other_session.fetch_rows(repair_sql)
    db.wait_for_pipeline()
    assert (get_loaded_numbers(db), fetch_dead_letters(db)) == (list(range(5)), [])


def test_worker_retries_while_disk_is_full(make_server, kafka, topic):
    server = make_server()
    mount_point = server.directory / "small"
    mount_point.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", mount_point], capture_output=True, check=False
    ).returncode:
        pytest.skip("only root can mount a small disk")
    try:
        db = install_extension(server.admin, topic, batch_size=500)
        db.fetch_rows("CREATE TABLESPACE small LOCATION %s", str(chown_to_server_user(mount_point)))
        db.fetch_rows("ALTER TABLE processed_events SET TABLESPACE small")
        kafka.send_messages(topic, make_events(30_000))
        wait_for_state(db, "retrying", "No space left")
        subprocess.run(["mount", "-o", "remount,size=64m", mount_point], check=True)
        db.wait_for_pipeline()
        assert (get_loaded_numbers(db), fetch_dead_letters(db)) == (list(range(30_000)), [])
    finally:
        server.stop(signal.SIGQUIT)
        subprocess.run(["umount", mount_point], check=True)


def test_pause_succeeds_while_worker_waits_for_callers_lock(db, kafka, topic):
    kafka.send_messages(topic, make_events(1))
    create_topic_table(db, "source", "url int", topic)
    db.fetch_rows("SELECT pg_advisory_lock(1)")
    create_pipeline(db, "p", "SELECT pg_advisory_xact_lock(1) FROM source")
    # After 300 ms, the worker's own deadlock check has run and found no deadlock.
    wait_until(
        lambda: db.fetch_rows(
            "SELECT FROM pg_locks WHERE objid = 1 AND waitstart < now() - interval '300 ms'"
        )
    )
    db.fetch_rows("SELECT weblog_ingest.pause('p')")
    assert db.fetch_status("p")["state"] == "paused"


def test_deadlocked_workers_retry_and_load_exactly_once(db, kafka):
    topic = kafka.create_topic(2)
    for partition_index, row_keys in enumerate([(1, 2), (2, 1)]):
        kafka.send_messages(topic, make_events(row_keys * 20), partition_index)
    create_topic_table(db, "source", "url int", topic)
    db.fetch_rows("""CREATE TABLE totals AS SELECT k, 0 AS n FROM generate_series(1, 2) k;
        CREATE FUNCTION increment_total(key int) RETURNS void LANGUAGE sql AS 'UPDATE totals SET n = n + 1 WHERE k = key; SELECT pg_advisory_xact_lock_shared(1)';
        SELECT pg_advisory_lock(1)""")
    create_pipeline(db, "p", "SELECT increment_total(url) FROM source", workers=2)
    waiter_count_query = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
    )
    wait_until(lambda: db.fetch_value(waiter_count_query) == 2, "each worker to hold its first row")
    db.fetch_rows("SELECT pg_advisory_unlock(1)")
    db.wait_for_pipeline("p")
    assert "deadlock" in db.fetch_status("p")["last_error"]
    assert (db.fetch_column("SELECT n FROM totals"), fetch_dead_letters(db)) == ([40, 40], [])


def create_copy_pipeline(db, kafka, partition_count=1, **pipeline_arguments):
    source_topic, sink_topic = kafka.create_topic(partition_count), kafka.create_topic()
    create_topic_table(db, "source", "url text", source_topic)
    create_topic_table(db, "sink", "url text", sink_topic, format="raw")
    create_pipeline(
        db,
        "p",
        "INSERT INTO processed_events (url) TABLE source; INSERT INTO sink TABLE source",
        **pipeline_arguments,
    )
    db.wait_for_pipeline("p")
    return source_topic, sink_topic


def inject_faults_under_load(db, kafka, inject_fault, round_count):
    source_topic, sink_topic = create_copy_pipeline(db, kafka, 4, batch_size=100)
    for round_index in range(round_count):
        initial_message_count = db.fetch_status("p")["messages"]
        kafka.send_messages(
            source_topic,
            (
                {"value": event, "partition": event_index % 4}
                for event_index, event in enumerate(
                    make_events(range(round_index * 5000, (round_index + 1) * 5000))
                )
            ),
        )
        wait_until(
            lambda initial_message_count=initial_message_count: (
                db.fetch_status("p")["messages"] > initial_message_count
            )
        )
        inject_fault(round_index)
    db.wait_for_pipeline("p")
    assert (
        get_loaded_numbers(db)
        == sorted(map(int, read_topic_values(kafka, sink_topic)))
        == list(range(round_count * 5000))
    )


def test_terminating_and_cancelling_processes_preserves_exactly_once(make_server, kafka):
    db = install_extension(make_server().admin)

    def inject_fault(round_index):
        signal_action, process_type = (
            ("terminate", "cancel")[round_index % 2],
            ("launcher", "worker", "publisher")[round_index % 3],
        )
        db.fetch_rows(
            f"SELECT pg_{signal_action}_backend(%s)", wait_until(lambda: db.get_pids(process_type))[0]
        )

    inject_faults_under_load(db, kafka, inject_fault, 12)
    wait_until(lambda: db.get_pids("launcher"))


def test_changing_worker_count_under_load_preserves_exactly_once(make_server, kafka):
    db, rng = install_extension(make_server().admin), random.Random(5)

    def inject_fault(round_index):
        if round_index < 5:
            db.server.alter_settings(workers=rng.randint(1, 4))
        else:
            db.fetch_rows("SELECT weblog_ingest.alter_pipeline('p', workers => %s)", rng.randint(1, 4))

    inject_faults_under_load(db, kafka, inject_fault, 10)


def test_pause_seek_and_start_in_one_transaction_preserve_exactly_once(db, kafka):
    def seek_to_current_offsets(_):
        with db.connection.transaction():
            db.fetch_rows("SELECT weblog_ingest.pause('p')")
            current_position = db.fetch_value(
                "SELECT string_agg(format('partition:%s,offset:%s', partition, next_offset), ';') FROM weblog_ingest.offsets"
            )
            db.fetch_rows("SELECT weblog_ingest.seek('p', %s), weblog_ingest.start('p')", current_position)

    inject_faults_under_load(db, kafka, seek_to_current_offsets, 6)


def get_sync_rep_waiter_pids(db, process_type):
    query = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND backend_type = %s"
    return db.fetch_column(query, f"weblog_ingest {process_type}")


def test_kafka_writes_wait_for_synchronous_standby(make_server, kafka):
    server, group_id = make_server({"synchronous_commit": "off", "fsync": "off"}), make_unique_name("group")
    db = install_extension(server.admin)
    source_topic, sink_topic = create_copy_pipeline(db, kafka, group_id=group_id)
    wait_until(lambda: fetch_group_offsets(kafka, group_id, source_topic) == [0])
    server.alter_settings(synchronous_standby_names="absent")
    db.fetch_rows("INSERT INTO sink VALUES ('direct')")
    wait_until(lambda: get_sync_rep_waiter_pids(db, "publisher"))
    kafka.send_messages(source_topic, make_events(1))
    for signal_action in ("cancel", "terminate"):
        for process_type in ("worker", "publisher"):
            [waiting_pid] = wait_until(
                lambda process_type=process_type: get_sync_rep_waiter_pids(db, process_type)
            )
            db.fetch_rows(f"SELECT pg_{signal_action}_backend(%s)", waiting_pid)
            wait_until(
                lambda process_type=process_type, waiting_pid=waiting_pid: (
                    get_sync_rep_waiter_pids(db, process_type) not in ([], [waiting_pid])
                )
            )
    assert (read_topic_values(kafka, sink_topic), fetch_group_offsets(kafka, group_id, source_topic)) == (
        [],
        [0],
    )
    server.stop(signal.SIGINT, timeout_seconds=2)
    server.start().alter_settings(synchronous_standby_names=None)
    db.wait_for_pipeline("p")
    assert (get_loaded_numbers(db), read_topic_values(kafka, sink_topic)) == ([0], ["direct", "0"])
    wait_until(lambda: fetch_group_offsets(kafka, group_id, source_topic) == [1])


def test_fatal_error_is_reported_and_retried(weblog_db, kafka, topic):
    weblog_db.fetch_rows(
        "ALTER TABLE processed_events ADD CONSTRAINT fatal CHECK (pg_terminate_backend(pg_backend_pid()))"
    )
    kafka.send_messages(topic, make_events(1))
    wait_for_state(weblog_db, "retrying", "due to administrator command")
    weblog_db.fetch_rows("ALTER TABLE processed_events DROP CONSTRAINT fatal")
    weblog_db.wait_for_pipeline()
    assert get_loaded_numbers(weblog_db) == [0]
