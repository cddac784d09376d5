"""TLS and SASL."""

import re
import subprocess

import pytest
from helpers import (
    fetch_group_offsets,
    get_loaded_numbers,
    install_extension,
    make_events,
    make_unique_name,
    wait_for_state,
)

from tools import certificates
from tools.kafka import PASSWORD, USER
from tools.machine import wait_until


@pytest.fixture
def login_settings(kafka, shared_directory):
    password_file = shared_directory / make_unique_name("password")
    password_file.write_text(PASSWORD + "\r\n")
    return {
        "brokers": kafka.get_address("LOGIN"),
        "sasl_username": USER,
        "sasl_password_file": password_file,
        "ssl_ca_file": kafka.ca_file,
    }


def start_pipeline_with_two_events(server, kafka, topic):
    kafka.send_messages(topic, make_events(2))
    return install_extension(server.admin, topic)


def assert_events_loaded(db):
    db.wait_for_pipeline()
    assert get_loaded_numbers(db) == [0, 1]


def test_worker_connects_with_tls(make_server, kafka, topic):
    server = make_server(brokers=kafka.get_address("TLS"), security_protocol="ssl", ssl_ca_file=kafka.ca_file)
    assert_events_loaded(start_pipeline_with_two_events(server, kafka, topic))


def test_worker_connects_with_mutual_tls(make_server, kafka, topic):
    server = make_server(brokers=kafka.get_address("MUTUAL"), ssl_ca_file=kafka.ca_file)
    db = start_pipeline_with_two_events(server, kafka, topic)
    wait_for_state(db, "retrying")
    server.alter_settings(
        ssl_cert_file=kafka.directory / "client.crt", ssl_key_file=kafka.directory / "client.key"
    )
    assert_events_loaded(db)


def test_flink_environment_variables_are_defaults(make_server, kafka, topic):
    group_id = make_unique_name("group")
    environment_variables = {
        "KAFKA_URL": kafka.get_address("LOGIN"),
        "KAFKA_WEB_TRAFFIC_KEY": USER,
        "KAFKA_WEB_TRAFFIC_SECRET": PASSWORD,
        "KAFKA_TOPIC": topic,
        "KAFKA_GROUP": group_id,
    }
    server = make_server(environment=environment_variables, brokers=None, ssl_ca_file=kafka.ca_file)
    kafka.send_messages(topic, make_events(2))
    assert_events_loaded(install_extension(server.admin))
    wait_until(lambda: fetch_group_offsets(kafka, group_id, topic) == [2])
    assert PASSWORD not in str(server.admin.fetch_rows("SELECT * FROM pg_settings"))


def get_librdkafka_version(db):
    ldd_output = subprocess.check_output(
        [
            "ldd",
            db.fetch_value("SELECT setting FROM pg_config WHERE name = 'PKGLIBDIR'") + "/weblog_ingest.so",
        ],
        text=True,
    )
    library_path = re.search(r"librdkafka\S* => (\S+)", ldd_output)[1]
    version_script = f"import ctypes; print(ctypes.CDLL('{library_path}').rd_kafka_version())"
    return int(subprocess.check_output(["python", "-c", version_script]))


@pytest.mark.parametrize("sasl_mechanism", ["SCRAM-SHA-256", "scram-sha-512"])
def test_scram_authenticates_or_reports_old_librdkafka(
    make_server, kafka, topic, login_settings, sasl_mechanism
):
    db = start_pipeline_with_two_events(
        make_server(**login_settings, sasl_mechanism=sasl_mechanism), kafka, topic
    )
    if get_librdkafka_version(db) >= 0x020601FF:
        assert_events_loaded(db)
    else:
        wait_for_state(db, "retrying", "needs librdkafka 2.6.1")
        assert "2.6.1" in db.fetch_value("SELECT remedy FROM weblog_ingest.diagnose() WHERE step = 'login'")


def test_wrong_password_is_reported_and_recovers_without_reload(make_server, kafka, topic, login_settings):
    login_settings["sasl_password_file"].write_text("wr0ng-secret")
    server = make_server(**login_settings)
    db = start_pipeline_with_two_events(server, kafka, topic)
    pipeline_status = wait_for_state(db, "retrying", "Kafka authentication failed")
    diagnosis_rows = db.fetch_rows("SELECT step, ok, detail, remedy FROM weblog_ingest.diagnose()")
    assert "sasl_password_file" in pipeline_status["reason"] and pipeline_status["lag"] is None
    assert [diagnosis_row[:2] for diagnosis_row in diagnosis_rows[2:5]] == [
        ("broker", True),
        ("login", False),
        ("topic", None),
    ]
    login_settings["sasl_password_file"].write_text(PASSWORD)
    assert_events_loaded(db)
    assert not re.search(f"wr0ng-secret|{PASSWORD}", f"{pipeline_status}{diagnosis_rows}{server.log}")


def test_untrusted_certificate_is_reported_and_recovers(
    make_server, kafka, topic, login_settings, shared_directory
):
    server = make_server(
        **login_settings | {"ssl_ca_file": certificates.create_authority(shared_directory, "untrusted")}
    )
    db = start_pipeline_with_two_events(server, kafka, topic)
    assert "ssl_ca_file" in wait_for_state(db, "retrying", "certificate verify failed")["reason"]
    server.alter_settings(ssl_ca_file=kafka.ca_file)
    assert_events_loaded(db)


def test_broker_host_name_is_verified(make_server, kafka, topic, login_settings):
    host_name_settings = {
        "brokers": login_settings["brokers"].replace("127.0.0.1", "localhost"),
        "kafka_properties": "broker.address.family=v4",
    }
    wait_for_state(
        start_pipeline_with_two_events(make_server(**login_settings | host_name_settings), kafka, topic),
        "retrying",
        "certificate verify failed",
    )


def test_missing_topic_is_reported_and_recovers(empty_db, kafka):
    topic = make_unique_name("late")
    db = install_extension(empty_db, topic)
    wait_for_state(db, "retrying", f'topic "{topic}" does not exist')
    kafka.send_messages(kafka.create_topic(name=topic), make_events(2))
    assert_events_loaded(db)
