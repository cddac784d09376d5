"""A restored database reloads its tables, and publishes only unpublished messages."""

import psycopg
import pytest
from helpers import (
    create_base_backup,
    create_pipeline,
    create_scratch_database,
    create_topic_table,
    extract_suggested_sql,
    fetch_outbox_status,
    get_loaded_numbers,
    install_extension,
    make_events,
    make_unique_name,
    read_published_numbers,
    read_topic_values,
    wait_for_empty_outbox,
    wait_for_outbox_state,
    wait_for_state,
)

from tools.machine import wait_until
from tools.postgres import Database

TABLE_AND_TOPIC_QUERY = "INSERT INTO processed_events (url) TABLE source; INSERT INTO sink TABLE source"


def create_forwarding_pipeline(
    db, source_topic, sink_topic, query=TABLE_AND_TOPIC_QUERY, **pipeline_arguments
):
    install_extension(db)
    create_topic_table(db, "source", "url text", source_topic)
    create_topic_table(db, "sink", "v text", sink_topic, format="raw")
    create_pipeline(db, "p", query, **pipeline_arguments)
    return db


def dump_database(db):
    return db.server.write_file(make_unique_name("dump"), db.server.run_tool("pg_dump", db.name))


def restore_dump(dump_path, db):
    db.server.run_tool("psql", "-X", "-vON_ERROR_STOP=1", "-f", dump_path, db.name)
    return db


def restore_dump_and_start_pipelines(dump_path, db):
    restore_dump(dump_path, db)
    db.fetch_rows("SELECT weblog_ingest.start(name) FROM weblog_ingest.pipelines")
    return db


def wait_for_stopped_or_empty_outbox(db, topic):
    """Returns the reason that publishing has stopped, or an empty string if all rows are published."""
    wait_until(lambda: fetch_outbox_status(db, topic)["state"] in ("failed", "idle"))
    return fetch_outbox_status(db, topic)["reason"] or ""


def load_events(db, kafka, topic, event_numbers):
    kafka.send_messages(topic, make_events(event_numbers))
    db.wait_for_pipeline("p")


@pytest.mark.parametrize(
    "partition_count", [3, 150], ids=["few partitions", "exceeds one checkpoint metadata entry"]
)
def test_restoring_dump_twice_publishes_exactly_once(make_db, kafka, partition_count):
    source_topic, sink_topic = kafka.create_topic(partition_count), kafka.create_topic()

    def load_across_partitions(db, event_numbers):
        kafka.send_messages(
            source_topic,
            (
                {"value": event, "partition": event_index % partition_count}
                for event_index, event in enumerate(make_events(event_numbers))
            ),
        )
        db.wait_for_pipeline("p")

    db = create_forwarding_pipeline(make_db(), source_topic, sink_topic, workers=2)
    load_across_partitions(db, 1000)
    dump_path = dump_database(db)
    load_across_partitions(db, range(1000, 2000))
    for end_number in (3000, 4000):
        db.fetch_rows("SELECT weblog_ingest.pause('p')")
        kafka.send_messages(source_topic, make_events(range(end_number - 1000, end_number - 500)))
        db = restore_dump_and_start_pipelines(dump_path, make_db())
        load_across_partitions(db, range(end_number - 500, end_number))
        assert get_loaded_numbers(db) == read_published_numbers(kafka, sink_topic) == list(range(end_number))


def test_base_backup_before_first_trigger_publish_publishes_exactly_once(make_server, kafka):
    source_topic, sink_topic = kafka.create_topic(), kafka.create_topic()
    primary_server = make_server()
    db = create_forwarding_pipeline(
        primary_server.admin, source_topic, sink_topic, "INSERT INTO processed_events (url) TABLE source"
    )
    db.fetch_rows("""
        CREATE FUNCTION forward() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO sink VALUES (NEW.url); RETURN NULL; END';
        CREATE TRIGGER forward AFTER INSERT ON processed_events FOR EACH ROW EXECUTE FUNCTION forward()""")
    db.wait_for_pipeline("p")
    backup_server = create_base_backup(make_server, primary_server)
    load_events(db, kafka, source_topic, 100)
    primary_server.kill()
    kafka.send_messages(source_topic, make_events(range(100, 200)))
    backup_server.start().admin.wait_for_pipeline("p")
    assert (
        get_loaded_numbers(backup_server.admin)
        == read_published_numbers(kafka, sink_topic)
        == list(range(200))
    )


def test_restore_with_pending_outbox_batches_publishes_exactly_once(make_db, kafka):
    source_topic, sink_topic = kafka.create_topic(), make_unique_name("late")
    db = create_forwarding_pipeline(
        make_db(),
        source_topic,
        sink_topic,
        "INSERT INTO sink SELECT rpad(url, 400000) FROM source",
        batch_size=5,
    )
    kafka.send_messages(source_topic, make_events(20))
    wait_until(lambda: db.fetch_status("p")["messages"] == 20)
    dump_path = dump_database(db)
    kafka.create_topic(name=sink_topic)
    load_events(db, kafka, source_topic, range(20, 200))
    db.fetch_rows("SELECT weblog_ingest.pause('p')")
    load_events(restore_dump_and_start_pipelines(dump_path, make_db()), kafka, source_topic, range(200, 210))
    assert read_published_numbers(kafka, sink_topic) == list(range(210))


def test_backward_seek_after_restore_republishes(make_db, kafka):
    source_topic, sink_topic = kafka.create_topic(), kafka.create_topic()
    db = create_forwarding_pipeline(make_db(), source_topic, sink_topic)
    load_events(db, kafka, source_topic, 2)
    dump_path = dump_database(db)
    load_events(db, kafka, source_topic, [2, 3])
    db.fetch_rows("SELECT weblog_ingest.pause('p')")
    db = restore_dump_and_start_pipelines(dump_path, make_db())
    db.wait_for_pipeline("p")
    db.fetch_rows(
        "SELECT weblog_ingest.pause('p'), weblog_ingest.seek('p', 'partition:0,offset:3'), weblog_ingest.start('p')"
    )
    db.wait_for_pipeline("p")
    assert read_topic_values(kafka, sink_topic) == ["0", "1", "2", "3", "3"]


def test_restored_rows_already_published_report_recovery_statement(make_db, kafka):
    db, sink_topic = install_extension(make_db()), make_unique_name("late")
    create_topic_table(db, "sink", "v text", sink_topic, format="raw")
    db.fetch_rows("INSERT INTO sink VALUES ('once')")
    wait_for_outbox_state(db, sink_topic, "retrying")
    dump_path = dump_database(db)
    kafka.create_topic(name=sink_topic)
    db.fetch_rows("INSERT INTO sink VALUES ('after the backup')")
    wait_for_empty_outbox(db)
    restored_db = restore_dump_and_start_pipelines(dump_path, make_db())
    restored_db.fetch_rows("INSERT INTO sink VALUES ('new in the copy')")
    failure_reason = wait_for_outbox_state(restored_db, sink_topic, "failed")["reason"]
    db.fetch_rows("INSERT INTO sink VALUES ('the original goes on')")
    wait_for_empty_outbox(db)
    restored_db.fetch_rows(extract_suggested_sql(failure_reason))
    wait_for_empty_outbox(restored_db)
    assert read_topic_values(kafka, sink_topic) == [
        "once",
        "after the backup",
        "the original goes on",
        "new in the copy",
    ]


@pytest.mark.parametrize("skip_in_doubt", [True, False], ids=["skip", "publish"])
def test_inserts_are_checked_after_partially_published_batch_is_resolved(make_db, kafka, skip_in_doubt):
    source_topic, sink_topic = kafka.create_topic(), make_unique_name("late")
    db = create_forwarding_pipeline(
        make_db(), source_topic, sink_topic, "INSERT INTO sink TABLE source", batch_size=1
    )
    db.fetch_rows("INSERT INTO sink VALUES (100)")
    kafka.send_messages(source_topic, make_events(2))
    wait_until(lambda: db.fetch_status("p")["messages"] == 2)
    db.fetch_rows("SELECT weblog_ingest.pause('p')")
    restored_db = restore_dump(dump_database(db), make_db())

    # The copy has events 0 and 1 in one batch, and the original publishes only event 0.
    last_id = db.fetch_value("SELECT max(id) FROM weblog_ingest.outbox")
    restored_db.fetch_rows(f"""
        UPDATE weblog_ingest.outbox SET source_starts = (
            SELECT source_starts FROM weblog_ingest.outbox WHERE batch_end < {last_id}) WHERE id = {last_id};
        UPDATE weblog_ingest.outbox SET batch_end = {last_id}, source_starts = NULL, sources = NULL
        WHERE batch_end < {last_id}""")
    db.fetch_rows("DELETE FROM weblog_ingest.outbox WHERE id = %s", last_id)
    kafka.create_topic(name=sink_topic)
    wait_for_empty_outbox(db)

    restored_db.fetch_rows("SELECT weblog_ingest.start('p')")
    for expected_reason in ("partially published 1 of the batches", "1 inserted messages"):
        assert expected_reason in wait_for_stopped_or_empty_outbox(restored_db, sink_topic)
        restored_db.fetch_rows(
            "SELECT weblog_ingest.resume_publishing(%s, skip_in_doubt => %s)", sink_topic, skip_in_doubt
        )
    assert wait_for_stopped_or_empty_outbox(restored_db, sink_topic) == ""
    assert read_published_numbers(kafka, sink_topic) == ([0, 100] if skip_in_doubt else [0, 0, 1, 100, 100])


def test_unpublished_insert_within_published_batch_is_not_in_doubt(make_db, kafka):
    source_topic, sink_topic = kafka.create_topic(), make_unique_name("late")
    query = """
        INSERT INTO sink SELECT rpad(url, 1 + 600000 * url::int) FROM source, generate_series(1, 2);
        INSERT INTO sink SELECT url FROM source, pg_advisory_xact_lock(1)"""
    db = create_forwarding_pipeline(make_db(), source_topic, sink_topic, query)
    kafka.send_messages(source_topic, make_events([0]))
    wait_until(lambda: db.fetch_status("p")["messages"] == 1)

    # The inserted row gets an id within the batch of event 1, after the size limit of a claim.
    concurrent_session = Database(db.server, db.name)
    concurrent_session.fetch_rows("BEGIN; SELECT pg_advisory_xact_lock(1)")
    kafka.send_messages(source_topic, make_events([1]))
    wait_until(lambda: db.fetch_value("SELECT count(*) FROM pg_locks WHERE objid = 1 AND NOT granted"))
    concurrent_session.fetch_rows("INSERT INTO sink VALUES (100); COMMIT")
    concurrent_session.close()
    wait_until(lambda: db.fetch_status("p")["messages"] == 2)
    dump_path = dump_database(db)

    # The publisher cannot decode format_version 99, so its last claim is the one with the batch.
    db.fetch_rows("UPDATE weblog_ingest.outbox SET format_version = 99 WHERE pipeline IS NULL")
    kafka.create_topic(name=sink_topic)
    wait_until(lambda: fetch_outbox_status(db, sink_topic)["messages"] == 1)
    assert (
        wait_for_stopped_or_empty_outbox(restore_dump_and_start_pipelines(dump_path, make_db()), sink_topic)
        == ""
    )
    assert read_published_numbers(kafka, sink_topic) == [0, 0, 0, 1, 1, 1, 100]


def test_insert_published_before_late_commit_with_lower_id_is_in_doubt(make_db, kafka):
    db, sink_topic = install_extension(make_db()), make_unique_name("late")
    create_topic_table(db, "sink", "v text", sink_topic, format="raw")
    concurrent_session = Database(db.server, db.name)
    concurrent_session.fetch_rows("BEGIN; INSERT INTO sink VALUES (1)")
    db.fetch_rows("INSERT INTO sink VALUES (2)")
    dump_path = dump_database(db)
    kafka.create_topic(name=sink_topic)
    wait_for_empty_outbox(db)
    concurrent_session.fetch_rows("COMMIT")
    concurrent_session.close()
    wait_for_empty_outbox(db)
    failure_reason = wait_for_stopped_or_empty_outbox(
        restore_dump_and_start_pipelines(dump_path, make_db()), sink_topic
    )
    assert read_topic_values(kafka, sink_topic) == ["2", "1"]
    assert "1 inserted messages" in failure_reason


def test_replay_already_published_by_original_requires_resume_publishing(make_db, kafka):
    source_topic, sink_topic = kafka.create_topic(), kafka.create_topic()
    db = create_forwarding_pipeline(make_db(), source_topic, sink_topic)
    kafka.send_messages(source_topic, ["bad"])
    load_events(db, kafka, source_topic, 1)
    db.fetch_rows("UPDATE weblog_ingest.dead_letters SET payload = %s", make_events([1])[0].encode())
    dump_path = dump_database(db)
    db.fetch_rows("SELECT weblog_ingest.replay('p'), weblog_ingest.pause('p')")
    wait_for_empty_outbox(db)
    restored_db = restore_dump_and_start_pipelines(dump_path, make_db())
    restored_db.fetch_rows("SELECT weblog_ingest.replay('p')")
    restored_db.fetch_rows(
        extract_suggested_sql(wait_for_outbox_state(restored_db, sink_topic, "failed")["reason"])
    )
    load_events(restored_db, kafka, source_topic, [2])
    assert get_loaded_numbers(restored_db) == read_published_numbers(kafka, sink_topic) == [0, 1, 2]


def test_restore_after_checkpoint_expiry_requires_resume_publishing(make_db, kafka):
    source_topic, sink_topic = kafka.create_topic(), kafka.create_topic()
    db = create_forwarding_pipeline(make_db(), source_topic, sink_topic)
    load_events(db, kafka, source_topic, 2)
    dump_path = dump_database(db)
    load_events(db, kafka, source_topic, [2, 3])
    db.fetch_rows("SELECT weblog_ingest.pause('p')")
    publisher_ids = db.fetch_column(
        "SELECT id::text FROM weblog_ingest.identity UNION SELECT id::text FROM weblog_ingest.pipelines"
    )
    group_ids = [
        consumer_group.group_id
        for consumer_group in kafka.admin.list_consumer_groups().result().valid
        if any(publisher_id in consumer_group.group_id for publisher_id in publisher_ids)
    ]
    for deletion_future in kafka.admin.delete_consumer_groups(group_ids).values():
        deletion_future.result()
    restored_db = restore_dump_and_start_pipelines(dump_path, make_db())
    wait_for_state(restored_db, "retrying", "is missing", "p")
    restored_db.fetch_rows(
        "SELECT weblog_ingest.resume_publishing(%s, 'p', 'partition:0,offset:4')", sink_topic
    )
    load_events(restored_db, kafka, source_topic, [4])
    assert get_loaded_numbers(restored_db) == read_published_numbers(kafka, sink_topic) == list(range(5))


def test_logical_subscriber_with_same_database_oid_runs_no_pipeline(make_server, kafka):
    source_topic, sink_topic = kafka.create_topic(), kafka.create_topic()
    primary_server, subscriber_server = make_server({"wal_level": "logical"}), make_server()
    db = create_forwarding_pipeline(
        create_scratch_database(primary_server, "OID 77777"), source_topic, sink_topic
    )
    db.fetch_rows(
        "ALTER TABLE processed_events REPLICA IDENTITY FULL; CREATE PUBLICATION everything FOR ALL TABLES"
    )
    load_events(db, kafka, source_topic, 100)
    subscriber_server.admin.fetch_rows(f"CREATE DATABASE {db.name} OID 77777")
    subscriber_db = Database(subscriber_server, db.name)
    schema_path = subscriber_server.write_file(
        "schema", primary_server.run_tool("pg_dump", "-s", "--no-publications", db.name)
    )
    subscriber_server.run_tool("psql", "-X", "-vON_ERROR_STOP=1", "-f", schema_path, db.name)
    subscriber_db.fetch_rows(
        "CREATE SUBSCRIPTION everything CONNECTION %s PUBLICATION everything",
        f"host={primary_server.directory} port={primary_server.port} user=postgres dbname={db.name}",
    )
    wait_until(
        lambda: subscriber_db.fetch_value("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")
    )
    subscriber_server.stop()
    subscriber_server.start()
    db.fetch_rows("SELECT weblog_ingest.pause('p'), weblog_ingest.start('p')")
    load_events(db, kafka, source_topic, range(100, 200))
    wait_until(lambda: len(get_loaded_numbers(subscriber_db)) >= 200)
    wait_for_state(subscriber_db, "paused", "restored or copied", "p")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="logical replication"):
        subscriber_db.fetch_rows("SELECT weblog_ingest.start('p')")
    db.fetch_rows("SELECT weblog_ingest.pause('p'); UPDATE weblog_ingest.pipelines SET workers = 1")
    wait_until(lambda: subscriber_db.fetch_value("SELECT bool_and(workers = 1) FROM weblog_ingest.pipelines"))
    subscriber_db.fetch_rows("DROP SUBSCRIPTION everything")
    subscriber_db.fetch_rows("SELECT weblog_ingest.start('p')")
    load_events(subscriber_db, kafka, source_topic, range(200, 300))
    assert get_loaded_numbers(subscriber_db) == read_published_numbers(kafka, sink_topic) == list(range(300))


def test_unlogged_target_truncated_by_crash_fails_pipeline(make_server, kafka, topic):
    server = make_server()
    db = install_extension(server.admin, topic)
    db.fetch_rows("SELECT weblog_ingest.wait_for()")
    db.fetch_rows("ALTER TABLE processed_events SET UNLOGGED")
    kafka.send_messages(topic, make_events(3))
    db.wait_for_pipeline()
    server.stop()
    server.start().admin.wait_for_pipeline()
    server.kill()
    server.start()
    db.fetch_rows(
        extract_suggested_sql(
            wait_for_state(db, "failed", "unlogged table public.processed_events was truncated")["reason"]
        )
    )
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1, 2]


def test_restore_with_different_id_prefix_publishes_exactly_once(make_server, make_db, kafka):
    source_topic, sink_topic = kafka.create_topic(), kafka.create_topic()
    db = make_server(id_prefix="acme-").admin
    load_events(create_forwarding_pipeline(db, source_topic, sink_topic), kafka, source_topic, 10)
    dump_path = dump_database(db)
    load_events(db, kafka, source_topic, range(10, 20))
    db.fetch_rows("SELECT weblog_ingest.pause('p')")
    load_events(restore_dump_and_start_pipelines(dump_path, make_db()), kafka, source_topic, range(20, 30))
    assert read_published_numbers(kafka, sink_topic) == list(range(30))


def test_restored_outbox_is_published_without_pipeline(make_db, kafka):
    db, sink_topic = install_extension(make_db()), make_unique_name("late")
    create_topic_table(db, "sink", "v text", sink_topic, format="raw")
    db.fetch_rows("SELECT weblog_ingest.drop_pipeline('weblog'); INSERT INTO sink VALUES ('1')")
    dump_path = dump_database(db)
    db.fetch_rows("DELETE FROM weblog_ingest.outbox")
    kafka.create_topic(name=sink_topic)
    restored_db = restore_dump_and_start_pipelines(dump_path, make_db())
    restored_db.fetch_rows(
        extract_suggested_sql(wait_for_outbox_state(restored_db, sink_topic, "paused")["reason"])
    )
    wait_for_empty_outbox(restored_db)
    assert read_published_numbers(kafka, sink_topic) == [1]


def test_backlog_is_kept_when_another_foreign_server_publishes_later_offsets(make_db, kafka):
    source_topic, sink_topic = kafka.create_topic(), kafka.create_topic()
    db = install_extension(make_db())
    db.fetch_rows(
        f"CREATE SERVER other FOREIGN DATA WRAPPER weblog_ingest OPTIONS (brokers '{kafka.get_address()}')"
    )
    create_topic_table(db, "source", "url text", source_topic)
    create_topic_table(db, "first", "v text", sink_topic, "other", format="raw")
    create_topic_table(db, "second", "v text", sink_topic, format="raw")
    create_pipeline(db, "p", "INSERT INTO first TABLE source")
    load_events(db, kafka, source_topic, 1)
    db.fetch_rows("UPDATE weblog_ingest.outbox_marks SET retry_at = 'infinity'")
    kafka.send_messages(source_topic, make_events(range(1, 10)))
    wait_until(lambda: db.fetch_status("p")["messages"] == 10)
    db.fetch_rows("SELECT weblog_ingest.alter_pipeline('p', query => 'INSERT INTO second TABLE source')")
    kafka.send_messages(source_topic, make_events(range(10, 20)))
    wait_until(lambda: len(read_published_numbers(kafka, sink_topic)) == 11)
    db.fetch_rows("UPDATE weblog_ingest.outbox_marks SET retry_at = NULL")
    db.fetch_rows("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", db.get_pids("publisher"))
    db.fetch_rows("INSERT INTO first VALUES (20)")
    wait_for_empty_outbox(db)
    assert read_published_numbers(kafka, sink_topic) == list(range(21))


def test_trigger_forwards_dead_letters_to_topic(weblog_db, kafka, topic):
    sink_topic = kafka.create_topic()
    create_topic_table(weblog_db, "sink", "v bytea", sink_topic, format="raw")
    weblog_db.fetch_rows("""
        CREATE FUNCTION forward() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO public.sink VALUES (NEW.payload); RETURN NULL; END';
        CREATE TRIGGER forward AFTER INSERT ON weblog_ingest.dead_letters FOR EACH ROW EXECUTE FUNCTION forward()""")
    for message_value in ("1", "2"):
        kafka.send_messages(topic, [message_value])
        weblog_db.wait_for_pipeline()
    wait_for_empty_outbox(weblog_db)
    assert read_published_numbers(kafka, sink_topic) == [1, 2]
