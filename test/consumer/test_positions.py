"""Start positions and seek."""

import psycopg
import pytest
from confluent_kafka import TopicPartition
from helpers import (
    extract_suggested_sql,
    fetch_group_offsets,
    get_loaded_numbers,
    install_extension,
    make_events,
    make_unique_name,
    wait_for_state,
)

from tools.machine import wait_until

NOON_MS = 1772625600_000  # 2026-03-04 12:00 UTC


@pytest.fixture
def filled_topic(kafka):
    """Ten events at 1-minute intervals from NOON_MS: even numbers in partition 0, odd numbers in 1."""
    topic = kafka.create_topic(2)
    kafka.send_messages(
        topic,
        [
            {"value": event, "partition": event_number % 2, "timestamp": NOON_MS + event_number * 60_000}
            for event_number, event in enumerate(make_events(10))
        ],
    )
    return topic


def commit_group_offsets(kafka, group_id, topic, offset_by_partition):
    consumer = kafka.create_consumer(group_id)
    consumer.commit(
        offsets=[
            TopicPartition(topic, *partition_and_offset)
            for partition_and_offset in offset_by_partition.items()
        ],
        asynchronous=False,
    )
    consumer.close()


EXPECTED_NUMBERS_BY_POSITION = {
    "earliest-offset": list(range(10)),
    "group-offsets": list(range(10)),
    "latest-offset": [],
    "Latest_Offset": [],
    "2026-03-04 12:06:30": [7, 8, 9],
    "2026-03-04T14:09:00+02:00": [9],
    str(NOON_MS + 8 * 60_000): [8, 9],
    "2030-01-01": [],
    "partition:0,offset:4;partition:1,offset:3": [7, 8, 9],
}


@pytest.mark.parametrize("startup_mode", EXPECTED_NUMBERS_BY_POSITION)
def test_startup_mode_selects_start_offsets(empty_db, kafka, filled_topic, startup_mode):
    db = install_extension(empty_db, filled_topic, startup_mode=startup_mode)
    db.wait_for_pipeline()
    kafka.send_messages(filled_topic, make_events([10]))
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [*EXPECTED_NUMBERS_BY_POSITION[startup_mode], 10]


def test_seek_accepts_every_start_position(empty_db, filled_topic):
    db = install_extension(empty_db, filled_topic)
    for start_position, expected_numbers in EXPECTED_NUMBERS_BY_POSITION.items():
        if start_position != "group-offsets":
            db.fetch_rows(
                "SELECT weblog_ingest.pause(); TRUNCATE processed_events;"
                "SELECT weblog_ingest.seek('weblog', %s); SELECT weblog_ingest.start()",
                start_position,
            )
            db.wait_for_pipeline()
            assert get_loaded_numbers(db) == expected_numbers, start_position


def test_seek_moves_one_partition(empty_db, filled_topic):
    db = install_extension(empty_db, filled_topic, startup_mode="latest-offset")
    db.fetch_rows(
        "SELECT weblog_ingest.pause(), weblog_ingest.seek('weblog', '3', %s, 1), weblog_ingest.start()",
        filled_topic,
    )
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [7, 9]


@pytest.mark.parametrize(
    ("seek_arguments", "expected_error"),
    [
        ("'soon'", "invalid position"),
        ("'03/04/2026'", "invalid position"),
        ("'partition:0,offset:6'", "out of range"),
        ("'partition:2,offset:0'", "no partition 2"),
        ("'earliest-offset', 'other'", "does not read topic"),
        ("'earliest-offset', NULL, 5", "does not read partition 5"),
    ],
)
def test_seek_rejects_invalid_arguments(empty_db, filled_topic, seek_arguments, expected_error):
    db = install_extension(empty_db, filled_topic)
    with pytest.raises(psycopg.Error, match=expected_error):
        db.fetch_rows(f"SELECT weblog_ingest.pause(), weblog_ingest.seek('weblog', {seek_arguments})")


def test_seek_requires_paused_or_failed_pipeline(weblog_db):
    with pytest.raises(psycopg.Error, match='cannot seek pipeline "weblog" in state'):
        weblog_db.fetch_rows("SELECT weblog_ingest.seek('weblog', 'earliest-offset')")


def test_start_position_is_resolved_once(empty_db, kafka, filled_topic):
    db = install_extension(empty_db, filled_topic, startup_mode="latest-offset")
    db.wait_for_pipeline()
    db.fetch_rows("SELECT weblog_ingest.pause()")
    kafka.send_messages(filled_topic, make_events([10]))
    db.fetch_rows("SELECT weblog_ingest.start()")
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [10]


def create_populated_target(db, event_numbers):
    db.fetch_rows(
        "CREATE TABLE processed_events (ip text, event_timestamp timestamp(3), referrer text, host text, url text, geodata text)"
    )
    db.fetch_rows("INSERT INTO processed_events (url) SELECT unnest(%s::int[])", event_numbers)
    return db


def test_group_offsets_are_resumed_without_gap_or_duplicate(empty_db, kafka, filled_topic):
    group_id = make_unique_name("flink")
    commit_group_offsets(kafka, group_id, filled_topic, {0: 3, 1: 2})
    db = install_extension(
        create_populated_target(empty_db, [0, 1, 2, 3, 4]), filled_topic, group_id=group_id, workers=6
    )
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == list(range(10))


def test_worker_waits_when_group_offset_is_in_open_transaction(empty_db, kafka, topic):
    group_id, transactional_producer = (
        make_unique_name("flink"),
        kafka.create_producer({"transactional.id": topic}),
    )
    transactional_producer.init_transactions(60)
    transactional_producer.begin_transaction()
    for event in make_events(3):
        transactional_producer.produce(topic, event)
    transactional_producer.flush()
    commit_group_offsets(kafka, group_id, topic, {0: 2})
    db = install_extension(create_populated_target(empty_db, [0, 1]), topic, group_id=group_id)
    wait_for_state(db, "retrying", "past the last committed message")
    transactional_producer.commit_transaction(60)
    wait_for_state(db, "running")
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1, 2]


def test_non_empty_target_requires_explicit_start_position(empty_db, kafka, filled_topic):
    db = install_extension(create_populated_target(empty_db, [0]), filled_topic)
    db.fetch_rows(extract_suggested_sql(wait_for_state(db, "failed", "needs a start position")["reason"]))
    kafka.send_messages(filled_topic, make_events([10]))
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 10]


def test_missing_group_offset_for_partition_fails_pipeline(empty_db, kafka, filled_topic):
    group_id = make_unique_name("flink")
    commit_group_offsets(kafka, group_id, filled_topic, {0: 3})
    db = install_extension(
        create_populated_target(empty_db, [0, 1, 2, 3, 4]), filled_topic, group_id=group_id
    )
    wait_for_state(db, "failed", "has no offset for partition 1")
    assert get_loaded_numbers(db) == [0, 1, 2, 3, 4]


def test_start_time_before_retained_records_is_rejected(empty_db, kafka, filled_topic):
    for deletion_future in kafka.admin.delete_records([TopicPartition(filled_topic, 0, 2)]).values():
        deletion_future.result()
    db = install_extension(empty_db, filled_topic, startup_mode="2026-03-04 12:01:00")
    wait_for_state(db, "failed", "start time precedes the retained records")
    db.fetch_rows("SELECT weblog_ingest.seek('weblog', '2026-03-04 12:05:00')")
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "delete_statement",
    ["TRUNCATE weblog_ingest.offsets", "DELETE FROM weblog_ingest.offsets WHERE partition = 1"],
)
def test_deleting_stored_offsets_loads_no_duplicates(empty_db, kafka, delete_statement):
    topic = kafka.create_topic(2)
    kafka.send_messages(topic, make_events(3), 1)
    db = install_extension(empty_db, topic, startup_mode="earliest-offset")
    db.wait_for_pipeline()
    # The suggested statement uses the group's offsets, which are committed after the transaction.
    wait_until(lambda: fetch_group_offsets(kafka, db.fetch_status()["group_id"], topic, 2) == [0, 3])
    db.fetch_rows("SELECT weblog_ingest.pause()")
    wait_until(lambda: not db.get_pids())
    db.fetch_rows(f"{delete_statement}; SELECT weblog_ingest.start()")
    kafka.send_messages(topic, make_events([3]), 1)
    failure_reason = wait_for_state(db, "failed", "were deleted")["reason"]
    assert get_loaded_numbers(db) == [0, 1, 2]
    db.fetch_rows(extract_suggested_sql(failure_reason))
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1, 2, 3]
