"""A backend that exits with an open Kafka client runs its exit handlers, except OpenSSL's."""

import os

import psycopg
import pytest
from helpers import create_topic_table, make_events

from tools.machine import run_command, wait_until
from tools.postgres import Database

# OPENSSL_atexit() registers a callback of OPENSSL_cleanup(), which frees OpenSSL's global state.
EXIT_HANDLERS_SOURCE = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void log_atexit(void) { fprintf(stderr, "atexit handler ran in %d\n", getpid()); }
static void log_cleanup(void) { fprintf(stderr, "OpenSSL cleanup ran in %d\n", getpid()); }

[[gnu::constructor]] static void register_handlers(void)
{
    int (*openssl_atexit)(void (*)(void)) = dlsym(RTLD_DEFAULT, "OPENSSL_atexit");

    openssl_atexit(log_cleanup);
    atexit(log_atexit);
}
"""


@pytest.fixture(scope="module")
def exit_handlers_library(shared_directory):
    library_path = shared_directory / "exit_handlers.so"
    # Without -z nodelete, the server would unload the library, which has no PG_MODULE_MAGIC.
    run_command(
        "gcc",
        "-shared",
        "-fPIC",
        "-Wl,-z,nodelete",
        "-xc",
        "-",
        "-o",
        library_path,
        input=EXIT_HANDLERS_SOURCE,
    )
    return library_path


def open_session(db, library_path):
    """Opens a session that loads `library_path`, with log_disconnections enabled as an on_proc_exit callback."""
    client_session = Database(db.server, db.name)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PGOPTIONS", "-c log_disconnections=on")
        with pytest.raises(psycopg.Error, match="missing magic block"):
            client_session.fetch_rows(f"LOAD '{library_path}'")
    return client_session


def terminate_session(db, backend_pid):
    """Terminates the backend `backend_pid`, and returns the server log written during its exit."""
    log_start = len(db.server.log)
    db.fetch_rows("SELECT pg_terminate_backend(%s)", backend_pid)
    wait_until(lambda: not os.path.exists(f"/proc/{backend_pid}"))
    return db.server.log[log_start:]


@pytest.mark.parametrize("listener_name", ["PLAIN", "TLS"])
def test_exit_handlers_run_with_an_open_client(db, kafka, topic, exit_handlers_library, listener_name):
    tls_options = (
        f", security_protocol 'ssl', ssl_ca_file '{kafka.ca_file}'" if listener_name == "TLS" else ""
    )
    db.fetch_rows(
        "CREATE SERVER other FOREIGN DATA WRAPPER weblog_ingest "
        f"OPTIONS (brokers '{kafka.get_address(listener_name)}'{tls_options})"
    )
    create_topic_table(db, "source", "url text", topic, "other")
    kafka.send_messages(topic, make_events(30_000))
    for _ in range(3):
        client_session = open_session(db, exit_handlers_library)
        backend_pid = client_session.fetch_value("SELECT pg_backend_pid()")
        client_session.fetch_rows("BEGIN; DECLARE scan CURSOR FOR TABLE source")
        assert client_session.fetch_value("FETCH scan") == "0"
        server_log = terminate_session(db, backend_pid)
        assert "disconnection: session time" in server_log
        assert f"atexit handler ran in {backend_pid}" in server_log
        assert f"OpenSSL cleanup ran in {backend_pid}" not in server_log


def test_openssl_cleanup_runs_once_all_clients_are_closed(db, kafka, topic, exit_handlers_library):
    create_topic_table(db, "source", "url text", topic)
    kafka.send_messages(topic, make_events(1))
    client_session = open_session(db, exit_handlers_library)
    backend_pid = client_session.fetch_value("SELECT pg_backend_pid()")
    assert client_session.fetch_column("TABLE source") == ["0"]
    wait_until(lambda: len(os.listdir(f"/proc/{backend_pid}/task")) == 1)
    assert f"OpenSSL cleanup ran in {backend_pid}" in terminate_session(db, backend_pid)
