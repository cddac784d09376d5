"""Upserts and rollups match per-message execution, without redundant work."""

import itertools
import json
import random

import pytest
from helpers import create_pipeline, create_topic_table

from tools.machine import wait_until

COLUMNS = "k int, v int, nullable_key int, nullable_value int, large bigint, fraction float8"
ADD_EXPRESSION = "t.v + excluded.v"
COALESCED_ADD_EXPRESSION = "coalesce(t.v, 0) + coalesce(excluded.v, 0)"
GREATEST_EXPRESSION = "greatest(t.v, excluded.v)"
PLAIN_TABLE_DDL = "CREATE TABLE t (k int UNIQUE, v bigint)"
DOUBLING_TRIGGER_DDL = """
    CREATE FUNCTION double_total() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.v = new.v * 2 % 1009; RETURN new; END';
    CREATE TRIGGER double_total BEFORE UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION double_total()"""
PARTITIONED_TABLE_DDL = """
    CREATE TABLE t (k int UNIQUE, v bigint) PARTITION BY LIST (k);
    CREATE TABLE part (v bigint, k int); ALTER TABLE t ATTACH PARTITION part DEFAULT"""


def build_rollup_query(
    aggregate_expression,
    merge_expression=ADD_EXPRESSION,
    key_expression="k",
    conflict_target="(k)",
    select_clauses="GROUP BY 1",
):
    return f"INSERT INTO t SELECT {key_expression}, {aggregate_expression} FROM s {select_clauses} ON CONFLICT {conflict_target} DO UPDATE SET v = {merge_expression}"


def build_table_ddl(total_type):
    return f"CREATE TABLE t (k int UNIQUE, v {total_type})"


def build_indexed_table_ddl(index_definition):
    return f"CREATE TABLE t (k int, v bigint); CREATE UNIQUE INDEX ON t {index_definition}"


# Each case is the DDL of the target t, and the pipeline's SQL.
PER_BATCH_CASES = {
    "null_value": (PLAIN_TABLE_DDL, build_rollup_query("sum(nullable_value)")),
    "not_null_total": (
        build_table_ddl("bigint NOT NULL"),
        build_rollup_query("sum(nullable_value)", COALESCED_ADD_EXPRESSION),
    ),
    "filter": (PLAIN_TABLE_DDL, build_rollup_query("sum(v) FILTER (WHERE v > -45)")),
    "coalesce_old": (
        PLAIN_TABLE_DDL,
        build_rollup_query("sum(nullable_value)", "coalesce(t.v, 0) + excluded.v"),
    ),
    "coalesce_new": (
        PLAIN_TABLE_DDL,
        build_rollup_query("sum(nullif(k % 2, 0))", "t.v + coalesce(excluded.v, 0)"),
    ),
    "coalesce_both": (PLAIN_TABLE_DDL, build_rollup_query("sum(nullif(k % 2, 0))", COALESCED_ADD_EXPRESSION)),
    "coalesce_both_join": (
        PLAIN_TABLE_DDL,
        build_rollup_query(
            "sum(nullif(k % 2, 0))",
            COALESCED_ADD_EXPRESSION,
            select_clauses=", generate_series(1, 2) GROUP BY 1",
        ),
    ),
    "max_not_null": (
        build_table_ddl("int NOT NULL"),
        build_rollup_query("max(nullable_value)", GREATEST_EXPRESSION),
    ),
    "min_coalesce": (
        PLAIN_TABLE_DDL,
        build_rollup_query("min(abs(nullable_value))", "least(t.v, coalesce(excluded.v, 0))"),
    ),
    "max_narrowing_cast": (
        build_table_ddl("int"),
        build_rollup_query("max(large - 2000000000)", GREATEST_EXPRESSION),
    ),
    "max_unordered_cast": (
        build_table_ddl("time"),
        build_rollup_query("max(timestamp '2026-03-04' + v * interval '1 hour')", GREATEST_EXPRESSION),
    ),
    "null_group": (PLAIN_TABLE_DDL, build_rollup_query("count(*)", key_expression="nullable_key")),
    "nulls_not_distinct": (
        build_indexed_table_ddl("(k) NULLS NOT DISTINCT"),
        build_rollup_query("count(*)", key_expression="nullable_key"),
    ),
    "expression_index": (
        build_indexed_table_ddl("(nullif(k, 3))"),
        build_rollup_query("count(*)", conflict_target="(nullif(k, 3))"),
    ),
    "partial_index": (
        build_indexed_table_ddl("(k) WHERE k > 1"),
        build_rollup_query("count(*)", conflict_target="(k) WHERE k > 2"),
    ),
    "named_constraint": (
        PLAIN_TABLE_DDL,
        build_rollup_query(
            "count(*)", key_expression="nullable_key", conflict_target="ON CONSTRAINT t_k_key"
        ),
    ),
    "finer_groups": (PLAIN_TABLE_DDL, build_rollup_query("sum(v)", select_clauses="GROUP BY k, v > 0")),
    "no_groups": (
        PLAIN_TABLE_DDL,
        build_rollup_query("sum(nullable_value)", "coalesce(t.v, 0) + excluded.v", "1", select_clauses=""),
    ),
    "input_overflow": (build_table_ddl("int"), build_rollup_query("sum(large)")),
    "total_overflow": (
        build_table_ddl("int") + "; INSERT INTO t SELECT n, 2147483600 FROM generate_series(0, 9) n",
        build_rollup_query("sum(v)"),
    ),
    "numeric_overflow": (build_table_ddl("numeric(3, 1)"), build_rollup_query("sum(v)")),
    "partitions": (PARTITIONED_TABLE_DDL, build_rollup_query("count(*)", key_expression="nullable_key")),
    "with_query": (
        PLAIN_TABLE_DDL,
        f"WITH rollup AS ({build_rollup_query('sum(nullable_value)')}) SELECT FROM s",
    ),
}
PER_MESSAGE_CASES = {
    "float_sum": (build_table_ddl("float8"), build_rollup_query("sum(fraction)")),
    "rounded_sum": (build_table_ddl("numeric(9, -1)"), build_rollup_query("sum(v)")),
    "max_as_text": (build_table_ddl("text"), build_rollup_query("max(v)", GREATEST_EXPRESSION)),
    "check": (build_table_ddl("bigint CHECK (v <> 15)"), build_rollup_query("count(*)")),
    "domain": (
        "CREATE DOMAIN total AS bigint CHECK (VALUE <> 15);" + build_table_ddl("total"),
        build_rollup_query("count(*)"),
    ),
    "unique_total": (build_table_ddl("bigint UNIQUE"), build_rollup_query("count(*)")),
    "trigger": (f"{PLAIN_TABLE_DDL}; {DOUBLING_TRIGGER_DDL.format('t')}", build_rollup_query("count(*)")),
    "partition_check": (
        f"{PARTITIONED_TABLE_DDL}; ALTER TABLE part ADD CHECK (v <> 15)",
        build_rollup_query("count(*)"),
    ),
    "constant_assignment": (
        "CREATE TABLE t (k int UNIQUE, v bigint, is_repeated bool)",
        build_rollup_query("count(*)", f"{ADD_EXPRESSION}, is_repeated = true", key_expression="v"),
    ),
    "no_groups_filtered": (
        PLAIN_TABLE_DDL,
        build_rollup_query("sum(v)", key_expression="1", select_clauses="WHERE v > 0"),
    ),
}


def generate_rows(row_count):
    rng = random.Random(20)
    return [
        {
            "k": rng.randrange(8),
            "v": rng.randint(-50, 50),
            "nullable_key": rng.choice([*range(8), None]),
            "nullable_value": None if rng.random() < 0.03 else rng.randint(1, 50),
            "large": rng.randint(-2_000_000_000, 2_000_000_000),
            "fraction": rng.random() * 10 ** rng.randrange(12),
        }
        for _ in range(row_count)
    ]


def get_target_rows(db, schema_name):
    return db.fetch_column(f"SELECT t::text FROM {schema_name}.t ORDER BY 1")


def run_reference_query(db, schema_name, table_ddl, query, messages):
    """Runs the SQL once for each message. Returns the target's rows and the offsets that fail."""
    db.fetch_rows(f"""
        CREATE SCHEMA {schema_name}; SET search_path = {schema_name}; {table_ddl}; CREATE TABLE s ({COLUMNS});
        CREATE FUNCTION apply_message(message json) RETURNS boolean LANGUAGE plpgsql AS $$
        BEGIN
            DELETE FROM s; INSERT INTO s SELECT * FROM json_populate_recordset(NULL::s, message);
            EXECUTE $query${query}$query$;
            RETURN true;
        EXCEPTION WHEN data_exception OR integrity_constraint_violation OR cardinality_violation THEN
            RETURN false;
        END $$""")
    load_results = db.fetch_column(
        "SELECT apply_message(value) FROM json_array_elements(%s::json)", json.dumps(messages)
    )
    return get_target_rows(db, schema_name), [
        offset for offset, is_loaded in enumerate(load_results) if not is_loaded
    ]


def start_pipeline(db, name, table_ddl, query, topic, **pipeline_arguments):
    db.fetch_rows(f"CREATE SCHEMA {name}; SET search_path = {name}; {table_ddl}")
    create_topic_table(db, "s", COLUMNS, topic)
    create_pipeline(db, name, query, **pipeline_arguments)


def get_pipeline_result(db, name):
    db.wait_for_pipeline(name)
    dead_letter_offsets = db.fetch_column(
        'SELECT "offset" FROM weblog_ingest.dead_letters WHERE pipeline = %s ORDER BY 1', name
    )
    return get_target_rows(db, name), dead_letter_offsets


def get_run_mode(db, name):
    return db.fetch_value("SELECT runs FROM weblog_ingest.pipelines WHERE name = %s", name)


def test_rollups_match_per_message_result(db, kafka, topic):
    input_rows = generate_rows(150)
    kafka.send_messages(topic, [json.dumps(row) for row in input_rows])
    rollup_cases = PER_BATCH_CASES | PER_MESSAGE_CASES
    batch_sizes = itertools.cycle([10000, 23, 60])
    expected_results, actual_results, run_modes = {}, {}, {}
    for case_names in itertools.batched(rollup_cases, 11, strict=False):
        for name in case_names:
            start_pipeline(db, f"p_{name}", *rollup_cases[name], topic, batch_size=next(batch_sizes))
        for name in case_names:
            expected_results[name] = run_reference_query(
                db, f"reference_{name}", *rollup_cases[name], [[row] for row in input_rows]
            )
            actual_results[name] = get_pipeline_result(db, f"p_{name}")
            run_modes[name] = get_run_mode(db, f"p_{name}")
            db.fetch_rows("SELECT weblog_ingest.drop_pipeline(%s)", f"p_{name}")
    assert " ".join(name for name in rollup_cases if actual_results[name] != expected_results[name]) == ""
    assert [name for name in rollup_cases if run_modes[name] == "per message"] == list(PER_MESSAGE_CASES)


@pytest.mark.parametrize(
    "query",
    [
        build_rollup_query("sum(nullable_value)", COALESCED_ADD_EXPRESSION),
        "INSERT INTO t SELECT k, v FROM s ON CONFLICT (k) DO UPDATE SET v = excluded.v",
    ],
    ids=["rollup", "upsert"],
)
def test_rows_of_one_message_are_applied_together(db, kafka, topic, query):
    messages = [[{"k": 1}, {"k": 1}], [{"k": 2}], [{"k": 2}], [{"k": 3}, {"k": 4, "v": 4}]]
    kafka.send_messages(topic, [json.dumps(message) for message in messages])
    start_pipeline(db, "p", PLAIN_TABLE_DDL, query, topic)
    assert get_pipeline_result(db, "p") == run_reference_query(
        db, "reference", PLAIN_TABLE_DDL, query, messages
    )


def test_rollup_runs_per_message_after_trigger_is_added(db, kafka, topic):
    start_pipeline(db, "p", PLAIN_TABLE_DDL, build_rollup_query("count(*)"), topic)
    db.wait_for_pipeline("p")
    db.fetch_rows(DOUBLING_TRIGGER_DDL.format("t"))
    kafka.send_messages(topic, ['{"k": 1}'] * 5)
    assert get_pipeline_result(db, "p") == (["(1,46)"], [])
    wait_until(lambda: get_run_mode(db, "p") == "per message")


def test_common_rollups_write_each_group_once_per_batch(db, kafka, topic):
    message_count = 3000
    kafka.send_messages(topic, [json.dumps(row) for row in generate_rows(message_count)])
    rollup_cases = {
        "signed_sum": (build_table_ddl("int NOT NULL"), build_rollup_query("sum(v)")),
        "only_nulls": PER_BATCH_CASES["coalesce_both"],
        "null_group": PER_BATCH_CASES["nulls_not_distinct"],
        "null_max": (PLAIN_TABLE_DDL, build_rollup_query("max(nullable_value)", GREATEST_EXPRESSION)),
        "update_time": (
            "CREATE TABLE t (k int PRIMARY KEY CHECK (k >= 0), v bigint, updated_at timestamptz DEFAULT now())",
            build_rollup_query(
                "sum(coalesce(nullable_value, 0))", f"{ADD_EXPRESSION}, updated_at = current_timestamp"
            ),
        ),
    }
    for name, (table_ddl, query) in rollup_cases.items():
        start_pipeline(db, name, table_ddl, query, topic)
    for name in rollup_cases:
        db.wait_for_pipeline(name)
        written_row_count = db.fetch_value(
            "SELECT sum(rows) FROM weblog_ingest.counters WHERE pipeline = %s", name
        )
        assert 0 < written_row_count < message_count / 20, name


# Sequences are not transactional, so they also count the work that is rolled back.
COUNTED_TABLE_DDL = f"""{PLAIN_TABLE_DDL}; CREATE SEQUENCE proposed_rows; CREATE SEQUENCE executions;
    CREATE FUNCTION count_execution() RETURNS trigger LANGUAGE plpgsql
    AS $$BEGIN PERFORM nextval('executions'); RETURN NULL; END$$;
    CREATE TRIGGER count_execution BEFORE INSERT ON t EXECUTE FUNCTION count_execution()"""
COUNTED_UPSERT_QUERY = """INSERT INTO t SELECT k, v FROM s WHERE nextval('proposed_rows') > 0
    ON CONFLICT (k) DO UPDATE SET v = (t.v * 31 + excluded.v) % 1000003"""


def load_counted_upsert(db, kafka, topic, upsert_keys):
    """Upserts one message for each of `upsert_keys`, and asserts the rows of the table t.

    Returns the proposed row count and the statement execution count.
    """
    expected_value_by_key = {}
    for row_value, upsert_key in enumerate(upsert_keys):
        expected_value_by_key[upsert_key] = (
            expected_value_by_key.get(upsert_key, 0) * 31 + row_value
        ) % 1000003
    kafka.send_messages(
        topic,
        [json.dumps({"k": upsert_key, "v": row_value}) for row_value, upsert_key in enumerate(upsert_keys)],
    )
    start_pipeline(db, "p", COUNTED_TABLE_DDL, COUNTED_UPSERT_QUERY, topic)
    db.wait_for_pipeline("p")
    assert dict(db.fetch_rows("TABLE t")) == expected_value_by_key
    return db.fetch_rows("SELECT p.last_value, e.last_value FROM proposed_rows p, executions e")[0]


def test_hot_key_upsert_executes_about_once_per_message(db, kafka, topic):
    upsert_keys = random.Random(11).choices(range(50), k=10000)
    proposed_row_count, execution_count = load_counted_upsert(db, kafka, topic, upsert_keys)
    assert max(proposed_row_count, execution_count) < len(upsert_keys) * 1.03


def test_upsert_resumes_batching_when_few_keys_repeat(db, kafka, topic):
    upsert_keys = [0] * 200 + [
        message_index - (message_index % 500 == 0) for message_index in range(1, 20000)
    ]
    proposed_row_count, execution_count = load_counted_upsert(db, kafka, topic, upsert_keys)
    assert proposed_row_count < len(upsert_keys) * 1.5
    assert execution_count < len(upsert_keys) / 20
