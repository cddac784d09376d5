"""How an error that a message causes is classified and summarized."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import create_pipeline, create_topic_table, fetch_dead_letters, install_extension, wait_for_state

from tools.machine import run_command, wait_until

SECRET = "98765432109"


def test_error_summary_names_condition_and_omits_value(db, kafka, topic):
    db.fetch_rows(
        "CREATE TABLE t (narrow smallint, required int NOT NULL, code varchar(3), quotient int CHECK (quotient < 5))"
    )
    db.fetch_rows("""CREATE FUNCTION reject_value(value text) RETURNS int LANGUAGE plpgsql STRICT
        AS $$BEGIN RAISE '%', value USING COLUMN = value, CONSTRAINT = value, ERRCODE = 'X1234'; END$$""")
    create_topic_table(
        db, "s", "n int, narrow bigint, required int, code text, divisor int, rejected text", topic
    )
    expected_summaries = {
        f'"n": {SECRET}': ("numeric_value_out_of_range", 'column "n"', "integer"),
        f'"narrow": {SECRET}, "required": 1': ("numeric_value_out_of_range", "smallint"),
        f'"code": "{SECRET}", "required": 1': ("string_data_right_truncation",),
        '"divisor": 0, "required": 1': ("division_by_zero",),
        '"n": 1': ("not_null_violation", 'column "required"'),
        '"n": 5, "required": 1': ("check_violation", 'constraint "t_quotient_check"'),
        f'"rejected": "{SECRET}"': ("an error (SQLSTATE X1234)",),
    }
    kafka.send_messages(topic, [f"{{{json_members}}}" for json_members in expected_summaries])
    error_summaries = db.fetch_column(
        "SELECT t.cause FROM weblog_ingest.test_pipeline(%s) t (outcome, messages, rows, cause) WHERE outcome = 'dead letter'",
        "INSERT INTO t SELECT narrow, required, code, coalesce(reject_value(rejected), 9 / divisor, n) FROM s",
    )
    for error_summary, expected_parts in zip(error_summaries, expected_summaries.values(), strict=True):
        assert all(expected_part in error_summary for expected_part in expected_parts), error_summary
        assert SECRET not in error_summary


def test_on_error_stop_reports_overflowing_type(db, kafka, topic):
    db.fetch_rows("CREATE TABLE t (n int)")
    create_topic_table(db, "s", "n int", topic)
    kafka.send_messages(topic, [f'{{"n": {SECRET}}}'])
    create_pipeline(db, "p", "INSERT INTO t TABLE s", on_error="stop")
    status_reason = wait_for_state(db, "failed", pipeline_name="p")["reason"]
    assert (
        'column "n" of type integer: processing failed with numeric_value_out_of_range (SQLSTATE 22003)'
        in status_reason
    )
    assert SECRET not in status_reason


@pytest.mark.parametrize(("language", "translated_error"), [("de", "»missing«"), ("fr", "« missing »")])
def test_undefined_object_error_class_is_independent_of_locale(
    make_server, shared_directory, kafka, topic, language, translated_error
):
    locale_directory = Path(run_command(os.environ["WEBLOG_PG_CONFIG"], "--localedir").strip())
    if not any(locale_directory.glob(f"{language}/LC_MESSAGES/postgres-*.mo")):
        pytest.skip(f"PostgreSQL has no translation for language {language!r}")
    # gettext selects the translation by the locale's name, so a renamed copy of C.utf8 is enough.
    shutil.copytree("/usr/lib/locale/C.utf8", shared_directory / "locales" / f"{language}.UTF-8")
    server = make_server(
        {"lc_messages": f"{language}.UTF-8"}, environment={"LOCPATH": str(shared_directory / "locales")}
    )
    db = install_extension(server.admin)
    db.fetch_rows("CREATE TABLE t (relation regclass); CREATE TABLE dropped ()")
    create_topic_table(db, "s", "name text", topic)
    kafka.send_messages(topic, ['{"name": "missing"}', '{"name": "t"}'])
    create_pipeline(db, "p", "INSERT INTO t SELECT coalesce(name, 'dropped')::regclass FROM s")
    wait_until(lambda: db.fetch_column("TABLE t") == ["t"], lambda: db.fetch_status("p"), 15)
    [(offset, error_message)] = fetch_dead_letters(db)
    assert offset == 0
    assert translated_error in error_message

    # The name "dropped" comes from the SQL, so the error is not attributed to the message.
    db.fetch_rows("DROP TABLE dropped")
    kafka.send_messages(topic, ['{"name": null}'])
    wait_until(
        lambda: "undefined_table" in (db.fetch_status("p")["reason"] or ""), lambda: db.fetch_status("p")
    )
    assert len(fetch_dead_letters(db)) == 1
