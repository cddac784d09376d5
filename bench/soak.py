"""make soak: checks exactly-once delivery and stable memory use under invalid messages and random faults."""

import contextlib
import os
import random
import re
import shutil
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator

from bench.health_monitor import HealthMonitor
from tools import geoip, traffic
from tools.build import Build
from tools.clock import WallClock
from tools.kafka import Kafka
from tools.machine import create_scratch_directory, get_process_memory, wait_until
from tools.postgres import Database, Server

EVENT_COUNT = int(os.environ.get("EVENTS", "50000000"))
FAULT_COUNT = int(os.environ.get("FAULTS", "200"))
PARTITION_COUNT = 4
STALL_TIMEOUT_SECONDS = 4
# A suspended process must be reported after stall_timeout and the 2.5 s between idle heartbeats.
SUSPEND_SECONDS = STALL_TIMEOUT_SECONDS + 4
# Under a quota, a working publisher can take longer than SUSPEND_SECONDS to commit a transaction.
MAX_UNREPORTED_STALL_SECONDS = 20

# Event numbers with these remainders modulo 10,000 produce a message that cannot be parsed, converted
# or stored, or a tombstone.
TRUNCATED_REMAINDER, INVALID_TIME_REMAINDER, REJECTED_REMAINDER, TOMBSTONE_REMAINDER = 17, 4242, 7777, 9001
UNLOADED_REMAINDERS = (TRUNCATED_REMAINDER, INVALID_TIME_REMAINDER, REJECTED_REMAINDER, TOMBSTONE_REMAINDER)
PUBLISH_STRIDE = 101  # coprime with PARTITION_COUNT, so that every partition has events to publish

# Past message_limit the pipeline slows down, so that the last fault is still injected during a backlog.
SETUP_SQL = f"""
    CREATE EXTENSION weblog_ingest;
    CREATE TABLE soak (n int NOT NULL CHECK (n % 10000 <> {REJECTED_REMAINDER}), at timestamp, located bool);
    CREATE TABLE message_limit AS SELECT 0::bigint AS messages;
    CREATE FOREIGN TABLE source (n int, ip text, at timestamp) SERVER weblog_ingest OPTIONS (topic 'source');
    CREATE FOREIGN TABLE sink (n int) SERVER weblog_ingest OPTIONS (topic 'sink', format 'csv');
    SELECT weblog_ingest.create_pipeline('soak', startup_mode => 'earliest-offset', per_batch => true, query => $$
        INSERT INTO soak SELECT n, at, get_location(ip) <> '{{}}' FROM source;
        INSERT INTO sink SELECT n FROM source WHERE n % {PUBLISH_STRIDE} = 0;
        SELECT pg_sleep(0.15) FROM message_limit WHERE messages < (SELECT sum(messages) FROM weblog_ingest.counters)$$)"""


def generate_messages(event_numbers: range, ip_addresses: list[str]) -> Iterator[str | None]:
    for event_number in event_numbers:
        event_number_remainder = event_number % 10_000
        message_text = f'{{"n": {event_number}, "ip": "{ip_addresses[event_number % len(ip_addresses)]}", "at": {"true" if event_number_remainder == INVALID_TIME_REMAINDER else 1772600767 + event_number}}}'
        yield (
            None
            if event_number_remainder == TOMBSTONE_REMAINDER
            else message_text[:-3]
            if event_number_remainder == TRUNCATED_REMAINDER
            else message_text
        )


def send_signal_if_alive(pid: int, signal_number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal_number)


class Soak:
    def __init__(self, kafka: Kafka, server: Server, wall_clock: WallClock) -> None:
        self.kafka, self.server, self.clock = kafka, server, wall_clock
        self.rng = random.Random(6)
        self.previous_primary_logs = ""

    @property
    def db(self) -> Database:
        return self.server.admin

    def describe_pipeline_state(self) -> str:
        outbox_states = self.db.fetch_rows("SELECT state, reason FROM weblog_ingest.outbox_status")
        return f"{self.db.fetch_status('soak')}, {outbox_states}\n{self.server.log[-6000:]}"

    def sleep_random_duration(self, max_seconds: float = 1) -> None:
        time.sleep(self.rng.uniform(0, max_seconds))

    def choose_process_pid(self, process_type: str) -> int:
        return self.rng.choice(
            wait_until(
                lambda: self.db.get_pids(process_type),
                lambda: f"a {process_type}: {self.describe_pipeline_state()}",
                120,
            )
        )

    def terminate_process(self, process_type: str) -> None:
        self.db.fetch_rows("SELECT pg_terminate_backend(%s)", self.choose_process_pid(process_type))

    def suspend_process(self, process_type: str) -> None:
        """Suspends a process of `process_type`, and asserts that the pipeline is unhealthy after SUSPEND_SECONDS.

        Other workers of the pipeline may still be loading.
        """
        pid = self.choose_process_pid(process_type)
        send_signal_if_alive(pid, signal.SIGSTOP)
        # If the suspended process holds a lightweight lock, the status query blocks until SIGCONT.
        resume_timer = threading.Timer(SUSPEND_SECONDS + 10, send_signal_if_alive, (pid, signal.SIGCONT))
        resume_timer.start()
        time.sleep(SUSPEND_SECONDS)
        is_healthy = self.db.fetch_status("soak")["healthy"]
        has_work = process_type == "worker" or self.db.fetch_value(
            "SELECT EXISTS (TABLE weblog_ingest.outbox)"
        )
        if resume_timer.is_alive() and has_work and pid in self.db.get_pids(process_type):
            assert not is_healthy, (
                f"healthy with a suspended {process_type}: {self.describe_pipeline_state()}"
            )
        resume_timer.cancel()
        send_signal_if_alive(pid, signal.SIGCONT)

    def step_clock(self) -> None:
        # pg_sleep uses the wall clock, so the pipeline's own throttling must be off during a step.
        self.set_message_limit(EVENT_COUNT * 2)
        time.sleep(1)
        self.clock.set_offset(self.rng.choice([-600, -600, 600]))
        self.wait_for_more_messages()
        self.clock.set_offset(0)

    def restart_server(self, stop_server: Callable[[], None]) -> None:
        stop_server()
        self.server.start()

    def signal_broker(self, signal_number: signal.Signals) -> None:
        """Sends `signal_number` to a random broker to force leader elections, then resumes or restarts the broker."""
        self.kafka.wait_for_in_sync_replicas()
        broker = self.rng.choice(self.kafka.brokers)
        broker.send_signal(signal_number)
        self.sleep_random_duration(6)
        broker.send_signal(signal.SIGCONT)
        self.kafka.start()

    def apply_quota(self) -> None:
        alter_arguments = (
            "ConfigCommand",
            "--alter",
            "--entity-type",
            "clients",
            "--entity-name",
            "weblog_ingest",
        )
        self.kafka.run_tool(
            *alter_arguments, "--add-config", "consumer_byte_rate=512000,producer_byte_rate=20000"
        )
        self.sleep_random_duration(8)
        self.kafka.run_tool(*alter_arguments, "--delete-config", "consumer_byte_rate,producer_byte_rate")

    def restore_backup(self) -> None:
        """Takes a base backup, waits for the pipeline to load more messages, then restores the backup."""
        server, backup_directory = self.server, self.server.directory / "backup"
        server.run_tool("pg_basebackup", "-D", backup_directory, "-c", "fast", "-N")
        self.wait_for_more_messages()
        server.kill()
        shutil.rmtree(server.data_directory)
        backup_directory.rename(server.data_directory)
        server.start()

    def promote_standby_with_overlap(self) -> None:
        """Promotes an asynchronous standby, and kills the old primary 1 to 5 seconds later."""
        primary_server, standby_server = (
            self.server,
            Server(self.server.bin_directory, self.server.environment),
        )
        try:
            backup_directory = primary_server.directory / "backup"
            primary_server.run_tool("pg_basebackup", "-D", backup_directory, "-c", "fast", "-N", "-R")
            backup_directory.rename(standby_server.data_directory)
            standby_server.append_settings({})
            standby_server.start()
            standby_server.run_tool("pg_ctl", "promote", "-D", standby_server.data_directory, "-t", 300)
            time.sleep(self.rng.uniform(1, 5))
            primary_server.kill()
            self.server = standby_server
            self.previous_primary_logs += primary_server.log
        finally:
            (primary_server if self.server is standby_server else standby_server).destroy()

    def inject_target_table_fault(self, fault_sql: str, repair_sql: str) -> None:
        other_session = Database(self.server)
        other_session.fetch_rows(fault_sql)
        self.sleep_random_duration()
        other_session.fetch_rows(
            f"SET synchronous_commit = on; {repair_sql}"
        )  # the repair must survive the next crash
        other_session.close()

    def list_fault_injectors(self) -> list[Callable[[], object]]:
        return [
            lambda: self.signal_broker(signal.SIGKILL),
            lambda: self.signal_broker(signal.SIGSTOP),
            lambda: self.signal_broker(signal.SIGTERM),
            self.apply_quota,
            self.restore_backup,
            self.promote_standby_with_overlap,
            self.step_clock,
            lambda: self.suspend_process("worker"),
            lambda: self.suspend_process("publisher"),
            *[
                lambda: self.server.crash_process(self.choose_process_pid("worker")),
                lambda: self.server.crash_process(self.choose_process_pid("publisher")),
                lambda: self.restart_server(self.server.kill),
                lambda: self.restart_server(self.server.stop),
                lambda: self.terminate_process(self.rng.choice(["worker", "publisher", "launcher"])),
                lambda: self.inject_target_table_fault("BEGIN; LOCK soak", "COMMIT"),
                lambda: self.inject_target_table_fault(
                    "ALTER TABLE soak RENAME TO renamed_soak", "ALTER TABLE renamed_soak RENAME TO soak"
                ),
                lambda: self.db.fetch_rows(
                    "SELECT weblog_ingest.alter_pipeline('soak', workers => %s)", self.rng.randint(1, 3)
                ),
                lambda: self.db.fetch_rows("SELECT weblog_ingest.pause('soak'), weblog_ingest.start('soak')"),
            ]
            * 2,
        ]

    def wait_for_messages(self, message_count: int) -> None:
        wait_until(
            lambda: self.db.fetch_status("soak")["messages"] >= message_count,
            self.describe_pipeline_state,
            600,
        )

    def wait_for_more_messages(self) -> None:
        self.wait_for_messages(min(self.db.fetch_status("soak")["messages"] + 50_000, EVENT_COUNT))

    def set_message_limit(self, message_count: int) -> None:
        self.db.fetch_rows("UPDATE message_limit SET messages = %s", message_count)

    def load_messages_with_faults(self) -> None:
        fault_injectors = self.list_fault_injectors()
        messages_per_fault = EVENT_COUNT * 9 // 10 // FAULT_COUNT
        health_monitor = HealthMonitor(lambda: self.server, EVENT_COUNT)
        health_monitor.start()
        self.rng.shuffle(fault_injectors)
        for fault_index in range(FAULT_COUNT):
            self.set_message_limit(messages_per_fault * (fault_index + 1))
            self.wait_for_messages(messages_per_fault * fault_index + 1)
            (
                fault_injectors[fault_index]
                if fault_index < len(fault_injectors)
                else self.rng.choice(fault_injectors)
            )()
            health_monitor.assert_stalls_were_reported(MAX_UNREPORTED_STALL_SECONDS)
            if fault_index % 20 == 19:
                print(f"  {fault_index + 1} faults, {self.db.fetch_status('soak')['messages']:,} messages")
        self.set_message_limit(EVENT_COUNT * 2)
        self.db.wait_for_pipeline("soak", 1800)
        health_monitor.assert_stalls_were_reported(MAX_UNREPORTED_STALL_SECONDS)
        health_monitor.stop_event.set()
        print(
            f"In {health_monitor.sample_count} samples, the pipeline was healthy for at most {health_monitor.load_stall_timer.max_seconds:.1f} s without"
            f" loading, and {health_monitor.publish_stall_timer.max_seconds:.1f} s without publishing."
        )

    def assert_exactly_once_delivery(self) -> None:
        block_count = EVENT_COUNT // 10_000
        unloaded_condition_sql = f"n % 10000 IN {UNLOADED_REMAINDERS}"
        row_count, distinct_count, invalid_count = self.db.fetch_rows(
            f"SELECT count(*), count(DISTINCT n), count(*) FILTER (WHERE {unloaded_condition_sql} OR n >= {EVENT_COUNT}) FROM soak"
        )[0]
        published_numbers = sorted(
            int(sink_message.value() or b"") for sink_message in self.kafka.read_messages("sink")
        )
        dead_letter_counts = self.db.fetch_rows(
            'SELECT count(*), count(DISTINCT (partition, "offset")) FROM weblog_ingest.dead_letters'
        )[0]
        lost_count, duplicate_count = (
            EVENT_COUNT - 4 * block_count - distinct_count + invalid_count,
            row_count - distinct_count,
        )
        print(
            f"{row_count:,} rows: {lost_count} lost, {duplicate_count} duplicated."
            f" {dead_letter_counts[0]:,} dead letters, {len(published_numbers):,} published."
        )
        assert (lost_count, duplicate_count, invalid_count, dead_letter_counts) == (
            0,
            0,
            0,
            (3 * block_count, 3 * block_count),
        )
        assert published_numbers == [
            event_number
            for event_number in range(0, EVENT_COUNT, PUBLISH_STRIDE)
            if event_number % 10_000 not in UNLOADED_REMAINDERS
        ]
        assert self.db.fetch_status("soak")["skipped"] == block_count

    def assert_memory_is_stable(self) -> None:
        """Faults restart the worker and would hide a leak, so one worker reloads the whole topic."""
        self.db.fetch_rows(
            "SELECT weblog_ingest.alter_pipeline('soak', workers => 1, paused => true); TRUNCATE soak;"
            "SELECT weblog_ingest.seek('soak', 'earliest-offset'), weblog_ingest.start('soak')"
        )
        self.wait_for_messages(EVENT_COUNT + 1)
        [worker_pid], median_megabytes = self.db.get_pids(), []
        for decile_number in range(1, 11):
            memory_samples = [get_process_memory(worker_pid)]
            while self.db.fetch_status("soak")["messages"] < EVENT_COUNT + EVENT_COUNT * decile_number // 10:
                assert self.db.get_pids() == [worker_pid], (
                    f"the worker has exited:\n{self.db.server.log[-2000:]}"
                )
                memory_samples.append(get_process_memory(worker_pid))
                time.sleep(0.2)
            median_megabytes.append(round(statistics.median(memory_samples) / 2**20))
        print("One worker's private memory in each decile of the topic, in MB:", *median_megabytes)
        assert max(median_megabytes) < median_megabytes[0] * 1.1 + 4

    def assert_no_crash_or_watchdog_restart(self) -> None:
        server_logs = self.previous_primary_logs + self.server.log
        assert not re.search(r"terminated by signal (?!9\b)", server_logs), "a process has crashed"
        assert "smaller fetch size" not in server_logs, "the memory watchdog has restarted a worker"


def run_soak(extension_build: Build) -> None:
    with contextlib.ExitStack() as exit_stack:
        clock_directory = create_scratch_directory()
        exit_stack.callback(shutil.rmtree, clock_directory)
        wall_clock, kafka = WallClock(clock_directory), Kafka(3, fast=True, log_segment_bytes=16 << 20)
        soak_test = Soak(kafka, Server(extension_build.bin_directory, wall_clock.environment), wall_clock)
        exit_stack.callback(kafka.destroy)
        exit_stack.callback(lambda: soak_test.server.destroy())
        kafka.start().create_topic(PARTITION_COUNT, "source")
        kafka.create_topic(2, "sink")
        soak_test.server.create(
            {
                "weblog_ingest.brokers": kafka.get_address(),
                "weblog_ingest.geoip_database": geoip.format_setting(geoip.fetch_databases()),
                "weblog_ingest.stall_timeout": f"{STALL_TIMEOUT_SECONDS}s",
                "synchronous_commit": "off",
                "max_wal_size": "128MB",
                "wal_keep_size": "512MB",
                "log_checkpoints": "off",
                "checkpoint_warning": 0,
            }
        ).start()
        print(f"Sending {EVENT_COUNT:,} messages")
        ip_addresses = traffic.generate_addresses(200_000, random.Random(7))
        for partition_index in range(PARTITION_COUNT):
            kafka.send_messages(
                "source",
                generate_messages(range(partition_index, EVENT_COUNT, PARTITION_COUNT), ip_addresses),
                partition_index,
                "lz4",
            )
        soak_test.db.fetch_rows(SETUP_SQL)
        soak_test.db.fetch_rows("CHECKPOINT")
        soak_test.load_messages_with_faults()
        soak_test.assert_exactly_once_delivery()
        soak_test.assert_memory_is_stable()
        soak_test.assert_no_crash_or_watchdog_restart()
