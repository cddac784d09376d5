"""Pipelines that users create."""

import psycopg
import pytest
from helpers import (
    create_pipeline,
    create_scratch_database,
    create_topic_table,
    get_loaded_numbers,
    install_extension,
    make_events,
    make_unique_name,
    wait_for_state,
)

from tools.machine import wait_until


@pytest.fixture
def source_topic(db, kafka, topic):
    kafka.send_messages(topic, make_events(3))
    create_topic_table(db, "source", "n int OPTIONS (field 'url')", topic)
    db.fetch_rows("CREATE TABLE a (n int); CREATE TABLE b (n int CHECK (n <> 1))")
    return topic


def test_message_is_atomic_across_statements(db, source_topic):
    create_pipeline(db, "p", "INSERT INTO a TABLE source; -- a comment;\nINSERT INTO b TABLE source;")
    db.wait_for_pipeline("p")
    assert (db.fetch_column("TABLE a"), db.fetch_column("TABLE b")) == ([0, 2], [0, 2])
    assert db.fetch_status("p").items() >= {"messages": 3, "rows": 4, "rejected": 1}.items()


def test_rolled_back_pipeline_does_not_start(db, source_topic):
    with db.connection.transaction(force_rollback=True):
        create_pipeline(db, "rolled_back", "INSERT INTO a TABLE source")
    create_pipeline(db, "p", "INSERT INTO b TABLE source")
    db.wait_for_pipeline("p")
    assert (
        db.fetch_column("TABLE a"),
        db.fetch_column("SELECT DISTINCT pipeline FROM weblog_ingest.offsets"),
    ) == (
        [],
        ["p"],
    )


def test_alter_keeps_offsets_and_drop_deletes_them(db, kafka, source_topic):
    create_pipeline(db, "p", "INSERT INTO a TABLE source")
    db.wait_for_pipeline("p")
    db.fetch_rows("SELECT weblog_ingest.alter_pipeline('p', query => 'INSERT INTO a SELECT -n FROM source')")
    kafka.send_messages(source_topic, make_events([7]))
    db.wait_for_pipeline("p")
    assert db.fetch_column("TABLE a") == [0, 1, 2, -7]
    db.fetch_rows("SELECT weblog_ingest.drop_pipeline('p')")
    wait_until(lambda: not db.get_pids())
    assert db.fetch_rows("TABLE weblog_ingest.offsets") == []


def test_pipeline_runs_in_utc_with_creation_search_path(db, source_topic):
    db.fetch_rows(
        f"ALTER DATABASE {db.name} SET TimeZone = 'Asia/Tokyo';"
        "CREATE SCHEMA s; CREATE TABLE s.a (zone text); SET search_path = s, public"
    )
    create_pipeline(db, "p", "INSERT INTO a SELECT current_setting('TimeZone') FROM source")
    db.wait_for_pipeline("p")
    assert db.fetch_column("SELECT DISTINCT zone FROM s.a") == ["UTC"]


def test_pipeline_applies_source_changes_and_resolves_tables_by_name(db, kafka, source_topic):
    db.fetch_rows("CREATE VIEW doubled AS SELECT n * 2 FROM source")
    create_pipeline(db, "p", "INSERT INTO a TABLE doubled")
    db.wait_for_pipeline("p")
    db.fetch_rows(
        "ALTER FOREIGN TABLE source ALTER n OPTIONS (SET field 'x'); ALTER TABLE a RENAME TO old; CREATE TABLE a (n int)"
    )
    kafka.send_messages(source_topic, ['{"x": 5}'])
    db.wait_for_pipeline("p")
    assert (db.fetch_column("TABLE old"), db.fetch_column("TABLE a")) == ([0, 2, 4], [10])


def test_new_matching_topic_is_read_from_earliest_offset(db, kafka):
    topic_prefix = make_unique_name("p")
    create_topic_table(db, "source", "url int", None, topic_pattern=f"{topic_prefix}-.*")
    db.fetch_rows("CREATE TABLE a (n int)")
    create_pipeline(db, "p", "INSERT INTO a TABLE source", startup_mode="latest-offset")
    db.wait_for_pipeline("p")
    for topic_index in range(2):
        kafka.send_messages(
            kafka.create_topic(name=f"{topic_prefix}-{topic_index}"), make_events([topic_index])
        )
        wait_until(lambda topic_index=topic_index: db.fetch_column("TABLE a") == list(range(topic_index + 1)))


def test_failed_pipeline_does_not_stop_other_pipelines(db, kafka, source_topic):
    create_pipeline(db, "broken", "INSERT INTO b TABLE source", on_error="stop")
    create_pipeline(db, "healthy", "INSERT INTO a TABLE source")
    wait_for_state(db, "failed", pipeline_name="broken")
    kafka.send_messages(source_topic, make_events([3]))
    db.wait_for_pipeline("healthy")
    assert db.fetch_column("TABLE a") == [0, 1, 2, 3]


def test_function_cannot_read_non_source_topic(db, source_topic):
    create_topic_table(db, "other", "n int", source_topic)
    db.fetch_rows(
        "CREATE FUNCTION count_other_topic() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM other); END'"
    )
    create_pipeline(db, "p", "INSERT INTO a SELECT count_other_topic() FROM source")
    assert wait_for_state(db, "retrying", "not a source of the pipeline", "p")["rejected"] == 0


def test_pipeline_name_with_special_characters_is_quoted(db, source_topic):
    name = "it's \"; DROP TABLE a; %s é"
    create_pipeline(db, name, "INSERT INTO a TABLE source", paused=True)
    with pytest.raises(psycopg.Error, match="paused"):
        db.wait_for_pipeline(name)
    db.connection.execute(db.fetch_status(name)["reason"].split("Run: ")[1].encode())
    db.wait_for_pipeline(name)
    assert db.fetch_column("TABLE a") == [0, 1, 2]


def test_worker_slot_shortage_is_reported_and_recovers(make_server, kafka):
    topic = kafka.create_topic(4)
    db = install_extension(make_server({"max_worker_processes": 4}).admin, topic, workers=4)
    wait_for_state(db, "retrying", "max_worker_processes")
    kafka.send_messages(topic, make_events(100))
    db.fetch_rows("SELECT weblog_ingest.alter_pipeline('weblog', workers => 1)")
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == list(range(100))


def test_two_servers_load_disjoint_partitions_of_one_topic(make_server, kafka):
    topic = kafka.create_topic(5)
    databases = [install_extension(make_server().admin) for _ in range(2)]
    kafka.send_messages(
        topic, ({"value": event, "partition": n % 5} for n, event in enumerate(make_events(1000)))
    )
    for db, assigned_partitions in zip(databases, ([0, 2, 4], [1, 3]), strict=True):
        db.fetch_rows(
            "SELECT weblog_ingest.alter_pipeline('weblog', partitions => %s, workers => 2)",
            assigned_partitions,
        )
        db.server.alter_settings(topic=topic, group_id=f"shared-{topic}")
        db.wait_for_pipeline()
        assert get_loaded_numbers(db) == [n for n in range(1000) if n % 5 in assigned_partitions]
        assert db.fetch_value("SELECT count(DISTINCT pid) FROM weblog_ingest.partitions") == 2


def test_query_is_replanned_as_tables_grow(db, kafka, topic):
    create_topic_table(db, "source", "url text", topic)
    db.fetch_rows("""CREATE TABLE sizes (n bigint) WITH (autovacuum_enabled = off);
        CREATE FUNCTION get_size_at_plan_time() RETURNS bigint IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN (SELECT count(*) FROM sizes); END'""")
    kafka.send_messages(topic, make_events(1000))
    create_pipeline(db, "p", "INSERT INTO sizes SELECT get_size_at_plan_time() FROM source", batch_size=10)
    db.wait_for_pipeline("p")
    max_planned_size, plan_count = db.fetch_rows("SELECT max(n), count(DISTINCT n) FROM sizes")[0]
    assert max_planned_size > 400 and plan_count < 20


def test_pipeline_applies_altered_composite_type(db, kafka, topic):
    db.fetch_rows("CREATE TYPE pair AS (n int); CREATE TABLE t (v jsonb)")
    create_topic_table(db, "source", "v pair[]", topic)
    create_pipeline(db, "p", "INSERT INTO t SELECT to_jsonb(v[1]) FROM source")
    for sql_statement in ("SELECT", "ALTER TYPE pair ADD ATTRIBUTE m int"):
        db.fetch_rows(sql_statement)
        kafka.send_messages(topic, ['{"v": [{"n": 1000000, "m": 2}]}'])
        db.wait_for_pipeline("p")
    assert db.fetch_column("TABLE t") == [{"n": 1000000}, {"n": 1000000, "m": 2}]


@pytest.mark.parametrize("delete_command", ["TRUNCATE", "DELETE FROM"])
def test_deleting_pipeline_row_stops_worker(weblog_db, kafka, topic, delete_command):
    kafka.send_messages(topic, [*make_events(1), "bad"])
    weblog_db.wait_for_pipeline()
    weblog_db.fetch_rows(f"{delete_command} weblog_ingest.pipelines")
    wait_until(lambda: not weblog_db.get_pids())
    create_pipeline(weblog_db, "weblog", "SELECT FROM weblog_ingest.events", paused=True)
    assert weblog_db.fetch_status().items() >= {"messages": 0, "dead_letters": 0}.items()


def test_pipeline_starts_when_count_drops_below_max_pipelines(make_server, kafka, topic):
    first_db = install_extension(make_server(max_pipelines=1).admin)
    wait_for_state(first_db, "unconfigured")
    second_db = install_extension(create_scratch_database(first_db.server), topic)
    wait_for_state(second_db, "retrying", "too many pipelines")
    first_db.fetch_rows("SELECT weblog_ingest.drop_pipeline('weblog')")
    wait_for_state(second_db, "running")
