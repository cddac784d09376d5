"""The views and the log show an error's text only if it quotes no data. The owner gets it from diagnose."""

import json

import psycopg
import pytest
from helpers import (
    create_pipeline,
    create_role,
    create_topic_table,
    create_window,
    fetch_window_status,
    wait_for_state,
)

from tools.machine import wait_until
from tools.postgres import Database

SENSITIVE_VALUE = "alice@example.com"
FUNCTIONS_DDL = """
    CREATE FUNCTION raise_error(value text, sqlstate_code text) RETURNS int LANGUAGE plpgsql
    AS $$BEGIN RAISE 'bad %', value USING ERRCODE = sqlstate_code, HINT = value; END$$;
    CREATE FUNCTION read_dynamically(value text) RETURNS int LANGUAGE plpgsql
    AS $$BEGIN EXECUTE format('TABLE %I', value); END$$;
    CREATE FUNCTION read_missing_table(value text) RETURNS int LANGUAGE plpgsql
    AS $$BEGIN INSERT INTO missing_table VALUES (value); END$$"""

# Expressions over the column url, and the SQLSTATE with which they quote its value.
QUOTING_EXPRESSIONS = {
    "raise_error(url, '53100')": "53100",
    "raise_error(url, 'WI001')": "WI001",
    "read_dynamically(url)": "42P01",
    "query_to_xml(format('TABLE %I', url), true, true, '')": "42P01",
    "pg_read_file(url)": "58P01",
    "url::int": "22P02",
    "quote_ident(url)::regclass": "42P01",
    "current_setting(url)": "42704",
}


def read_views_as_monitor(db):
    monitor_session = Database(db.server, db.name, create_role(db, "LOGIN IN ROLE pg_monitor"))
    view_names = monitor_session.fetch_column(
        "SELECT oid::regclass::text FROM pg_class"
        " WHERE relnamespace = 'weblog_ingest'::regnamespace AND has_table_privilege(oid, 'SELECT') AND relkind = 'v'"
    )
    assert "weblog_ingest.windows" in view_names
    return str([monitor_session.fetch_rows(f"TABLE {view_name}") for view_name in view_names])


def get_diagnosis(db, pipeline_name, step_name):
    return db.fetch_value(
        "SELECT detail FROM weblog_ingest.diagnose(%s) WHERE step = %s", pipeline_name, step_name
    )


def create_expression_window(db, name, sql_expression):
    create_window(db, name, f"SELECT {sql_expression} FROM processed_events")


def close_one_period(kafka, topic):
    kafka.send_messages(
        topic,
        [
            json.dumps({"url": SENSITIVE_VALUE, "event_time": f"2026-03-04T05:0{event_minute}:00"})
            for event_minute in (0, 2)
        ],
    )


def wait_for_window_error(db, name):
    return wait_until(
        lambda: "fails" in (error_reason := fetch_window_status(db, name)["reason"] or "") and error_reason
    )


def test_window_error_data_is_visible_only_to_owner(weblog_db, kafka, topic):
    log_start = len(weblog_db.server.log)
    weblog_db.fetch_rows(FUNCTIONS_DDL)
    for expression_index, sql_expression in enumerate(QUOTING_EXPRESSIONS):
        create_expression_window(weblog_db, f"w{expression_index}", sql_expression)
    close_one_period(kafka, topic)
    error_reasons = [
        wait_for_window_error(weblog_db, f"w{expression_index}")
        for expression_index in range(len(QUOTING_EXPRESSIONS))
    ]
    with pytest.raises(psycopg.Error) as timeout_error:
        weblog_db.wait_for_pipeline(seconds=1)
    assert (
        SENSITIVE_VALUE
        not in f"{read_views_as_monitor(weblog_db)}{timeout_error.value}{weblog_db.server.log[log_start:]}"
    )
    for error_reason, expected_sqlstate in zip(error_reasons, QUOTING_EXPRESSIONS.values(), strict=True):
        assert expected_sqlstate in error_reason and "diagnose" in error_reason
    assert f"bad {SENSITIVE_VALUE}" in get_diagnosis(weblog_db, "weblog", "windows")


def test_error_without_data_is_not_redacted(weblog_db, kafka, topic):
    expected_reasons = {
        "1 / (length(url) - length(url))": "division by zero",
        "read_missing_table(url)": 'relation "missing_table" does not exist',
        "(SELECT n FROM renamed)": 'column "n" does not exist',
        "length(url)::small": 'violates check constraint "small_check"',
    }
    weblog_db.fetch_rows(
        f"{FUNCTIONS_DDL}; CREATE TABLE renamed (n int); CREATE DOMAIN small AS int CHECK (VALUE < 2)"
    )
    for expression_index, sql_expression in enumerate(expected_reasons):
        create_expression_window(weblog_db, f"w{expression_index}", sql_expression)
    weblog_db.fetch_rows("ALTER TABLE renamed RENAME n TO m")
    close_one_period(kafka, topic)
    for expression_index, expected_reason in enumerate(expected_reasons.values()):
        assert expected_reason in wait_for_window_error(weblog_db, f"w{expression_index}")


def test_pipeline_error_data_is_visible_only_to_owner(db, kafka, topic):
    log_start = len(db.server.log)
    sql_expressions = ["raise_error(url, '53100')", "read_dynamically(url)", "pg_read_file(url)"]
    db.fetch_rows(FUNCTIONS_DDL)
    create_topic_table(db, "source", "url text", topic)
    kafka.send_messages(topic, [json.dumps({"url": SENSITIVE_VALUE})])
    for expression_index, sql_expression in enumerate(sql_expressions):
        create_pipeline(db, f"p{expression_index}", f"SELECT {sql_expression} FROM source")
    error_reasons = [
        wait_for_state(db, "retrying", "offset 0", f"p{expression_index}")["reason"]
        for expression_index in range(3)
    ]
    assert SENSITIVE_VALUE not in f"{read_views_as_monitor(db)}{db.server.log[log_start:]}"
    for error_reason, sql_expression in zip(error_reasons, sql_expressions, strict=True):
        assert QUOTING_EXPRESSIONS[sql_expression] in error_reason
    assert "disk_full" in error_reasons[0]
    assert f"bad {SENSITIVE_VALUE}" in get_diagnosis(db, "p0", "progress")


def test_control_characters_are_escaped_in_log(db, topic):
    log_start = len(db.server.log)
    name = '"a\nFATAL: forged\r"'
    create_topic_table(db, "source", "url text", topic)
    db.fetch_rows(f"CREATE TABLE {name} (url text)")
    create_pipeline(db, "p", f"INSERT INTO {name} TABLE source", paused=True)
    db.fetch_rows(f"SET log_min_messages = error; DROP TABLE {name}; SELECT weblog_ingest.start('p')")
    wait_for_state(db, "retrying", "does not exist", "p")
    wait_until(lambda: "forged" in db.server.log[log_start:])
    assert r'relation "a\x0aFATAL: forged\x0d" does not exist' in db.server.log[log_start:]


def test_window_error_in_0_2_0_dump_is_redacted(db):
    column_list = "name, pipeline, query, search_path, size, slide, lateness, on_late, error"
    with db.connection.cursor().copy(
        f"COPY weblog_ingest.window_definitions ({column_list}) FROM STDIN"
    ) as copy_stream:
        copy_stream.write_row(
            ["w", "weblog", "SELECT", "public", "1:00", "1:00", "0", "count", f"bad {SENSITIVE_VALUE}"]
        )
    assert SENSITIVE_VALUE not in db.fetch_value("SELECT error FROM weblog_ingest.window_definitions")
    assert f"bad {SENSITIVE_VALUE}" in get_diagnosis(db, "weblog", "windows")
    db.fetch_rows("UPDATE weblog_ingest.window_definitions SET error = NULL")
    assert SENSITIVE_VALUE not in db.fetch_value("SELECT w::text FROM weblog_ingest.window_definitions w")
