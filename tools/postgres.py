"""A scratch PostgreSQL server on loopback, with the extension preloaded."""

import contextlib
import os
import pwd
import secrets
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from tools.machine import IS_ROOT, create_scratch_directory, reserve_port, run_command, wait_until

# PostgreSQL cannot run as root.
_nobody = pwd.getpwnam("nobody")
SERVER_USER_OPTIONS: dict[str, Any] = (
    {"user": _nobody.pw_uid, "group": _nobody.pw_gid, "extra_groups": []} if IS_ROOT else {}
)


def chown_to_server_user(path: Path) -> Path:
    if IS_ROOT:
        os.chown(path, _nobody.pw_uid, _nobody.pw_gid)
    return path


class Database:
    """A connection in autocommit mode, which reconnects after a server restart."""

    def __init__(self, server: Server, name: str = "postgres", user_name: str = "postgres") -> None:
        self.server, self.name, self.user = server, name, user_name
        self.notices: list[str] = []
        self._connection: psycopg.Connection[Any] | None = None
        self._server_start_count = server.start_count

    @property
    def connection(self) -> psycopg.Connection[Any]:
        if (
            not self._connection
            or self._connection.closed
            or self._server_start_count != self.server.start_count
        ):
            self.close()
            self._server_start_count = self.server.start_count
            self._connection = psycopg.connect(
                host=str(self.server.directory),
                port=self.server.port,
                dbname=self.name,
                user=self.user,
                autocommit=True,
                client_encoding="UTF8",
                cursor_factory=psycopg.ClientCursor,
            )
            self._connection.add_notice_handler(
                lambda notice: self.notices.append(notice.message_primary or "")
            )
        return self._connection

    def fetch_rows(self, query: str, *query_parameters: object) -> list[Any]:
        """Executes `query` and returns the rows of its last statement."""
        cursor = self.connection.execute(query.encode(), query_parameters or None)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.description is not None else []

    def fetch_value(self, query: str, *query_parameters: object) -> Any:
        result_rows = self.fetch_rows(query, *query_parameters)
        return result_rows[0][0] if result_rows else None

    def fetch_column(self, query: str, *query_parameters: object) -> list[Any]:
        return [row[0] for row in self.fetch_rows(query, *query_parameters)]

    def fetch_status(self, pipeline_name: str = "weblog") -> dict[str, Any]:
        query = "SELECT to_jsonb(s) FROM weblog_ingest.status s WHERE pipeline = %s"
        return dict(self.fetch_value(query, pipeline_name))

    def wait_for_pipeline(self, pipeline_name: str = "weblog", seconds: int = 90) -> None:
        self.fetch_rows("SELECT weblog_ingest.wait_for(%s, %s)", pipeline_name, f"{seconds} s")

    def get_pids(self, process_type: str = "worker") -> list[int]:
        return self.fetch_column(
            "SELECT pid FROM pg_stat_activity WHERE backend_type = %s"
            " AND coalesce(datname = current_database(), true)",
            f"weblog_ingest {process_type}",
        )

    def close(self) -> None:
        if self._connection:
            self._connection.close()


class Server:
    def __init__(self, bin_directory: Path, environment: dict[str, str] | None = None) -> None:
        self.bin_directory = bin_directory
        self.directory = chown_to_server_user(create_scratch_directory())
        self.directory.chmod(0o700)  # the Unix socket in this directory uses trust authentication
        self.data_directory = self.directory / "data"
        self.log_file = self.directory / "log"
        self.port = reserve_port()
        self.password = secrets.token_hex(12)
        self.environment = environment or {}
        self.start_count = 0
        self.process: subprocess.Popen[bytes] | None = None
        self.admin = Database(self)

    def _get_subprocess_options(self) -> dict[str, Any]:
        inherited_environment = {
            name: variable_value
            for name, variable_value in os.environ.items()
            if not name.startswith(("PG", "KAFKA_"))
        }
        environment_overrides = {
            "PGHOST": str(self.directory),
            "PGPORT": str(self.port),
            "PGUSER": "postgres",
        }
        if preload_libraries := os.environ.get("WEBLOG_SERVER_PRELOAD"):
            environment_overrides["LD_PRELOAD"] = preload_libraries
        return {
            "env": inherited_environment | environment_overrides | self.environment,
            "cwd": self.directory,
            **SERVER_USER_OPTIONS,
        }

    def run_tool(self, name: str, *tool_arguments: object) -> str:
        """Runs the PostgreSQL executable `name`, with PGHOST and PGPORT set to this server."""
        return run_command(self.bin_directory / name, *tool_arguments, **self._get_subprocess_options())

    def write_file(self, name: str, file_content: str | bytes) -> Path:
        """Writes a file that the server can read."""
        path = self.directory / name
        path.write_bytes(file_content.encode() if isinstance(file_content, str) else file_content)
        return chown_to_server_user(path)

    def create(self, server_settings: dict[str, object] | None = None) -> Server:
        self.run_tool(
            "initdb",
            "-D",
            self.data_directory,
            "-U",
            "postgres",
            "-E",
            "UTF8",
            "--locale=C",
            "--no-sync",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
            f"--pwfile={self.write_file('password', self.password)}",
        )
        self.append_settings({"shared_preload_libraries": "weblog_ingest"} | (server_settings or {}))
        return self

    def append_settings(self, server_settings: dict[str, object]) -> None:
        address_settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": self.directory,
        }
        with (self.data_directory / "postgresql.conf").open("a") as config_file:
            for name, setting_value in (address_settings | server_settings).items():
                config_file.write("{} = '{}'\n".format(name, str(setting_value).replace("'", "''")))

    def _try_start_and_connect(self) -> bool:
        # After SIGKILL, start-up fails while old backends are attached to shared memory, so retry it.
        if self.process is None or self.process.poll() is not None:
            with self.log_file.open("ab") as log_file:
                self.process = subprocess.Popen(
                    [self.bin_directory / "postgres", "-D", self.data_directory],
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                    start_new_session=True,
                    **self._get_subprocess_options(),
                )
        try:
            return bool(self.admin.fetch_value("SELECT 1"))
        except psycopg.OperationalError:
            return False

    def start(self) -> Server:
        """Starts the server, or waits for its crash recovery to finish."""
        self.start_count += 1
        wait_until(self._try_start_and_connect, lambda: f"PostgreSQL to start:\n{self.log[-2000:]}")
        return self

    def stop(self, shutdown_signal: signal.Signals = signal.SIGINT, timeout_seconds: float = 60) -> None:
        if self.process and self.process.poll() is None:
            self.process.send_signal(shutdown_signal)
            self.process.wait(timeout_seconds)

    def get_process_tree_pids(self) -> list[int]:
        """Returns the PIDs of the postmaster and its children."""
        assert self.process
        postmaster_pid = self.process.pid
        return [
            postmaster_pid,
            *map(int, Path(f"/proc/{postmaster_pid}/task/{postmaster_pid}/children").read_text().split()),
        ]

    def kill(self) -> None:
        """Sends SIGKILL to the postmaster and all its children, so that none can shut down cleanly."""
        assert self.process
        self.process.send_signal(signal.SIGSTOP)
        for pid in reversed(self.get_process_tree_pids()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def crash_process(self, pid: int) -> None:
        """Sends SIGKILL to `pid`, and waits for the resulting server restart."""
        restart_count = self.log.count("reinitializing")
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):  # no restart if the process was already exiting
                wait_until(lambda: self.log.count("reinitializing") > restart_count, timeout=10)
        self.start()

    def alter_settings(self, **server_settings: object) -> None:
        """Runs ALTER SYSTEM and reloads the configuration. The prefix "weblog_ingest." is optional in names."""
        setting_names = self.admin.fetch_column("SELECT name FROM pg_settings")
        for name, setting_value in server_settings.items():
            full_name = f"weblog_ingest.{name}" if f"weblog_ingest.{name}" in setting_names else name
            value_literal = sql.DEFAULT if setting_value is None else sql.Literal(str(setting_value))
            self.admin.fetch_rows(f"ALTER SYSTEM SET {full_name} = {value_literal.as_string()}")
        previous_load_time = self.admin.fetch_value("SELECT pg_conf_load_time()")
        self.admin.fetch_rows("SELECT pg_reload_conf()")
        wait_until(
            lambda: self.admin.fetch_value("SELECT pg_conf_load_time()") != previous_load_time,
            "the configuration reload",
        )

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def destroy(self) -> None:
        self.admin.close()
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.directory, ignore_errors=True)
