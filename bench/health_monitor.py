"""Checks throughout the soak that a pipeline which makes no progress is not healthy."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psycopg

from tools.postgres import Database, Server

POLL_INTERVAL_SECONDS = 0.5
SAMPLE_QUERY = """
    SELECT healthy, messages, (SELECT min(id) FROM weblog_ingest.outbox), pg_postmaster_start_time()
    FROM weblog_ingest.status WHERE pipeline = 'soak'"""


@dataclass
class StallTimer:
    """Measures the maximum time for which `position` was constant while the pipeline was healthy."""

    position: object = None
    started_at: float = 0
    max_seconds: float = 0

    def record_sample(self, current_position: object, *, must_advance: bool) -> None:
        sample_time = time.monotonic()
        if current_position != self.position or not must_advance:
            self.position, self.started_at = current_position, sample_time
        self.max_seconds = max(self.max_seconds, sample_time - self.started_at)


class HealthMonitor(threading.Thread):
    """Samples the pipeline status. Detects a backlog from `message_count`, independently of the reported lag."""

    def __init__(self, get_server: Callable[[], Server], message_count: int) -> None:
        super().__init__(daemon=True)
        self.get_server, self.message_count = get_server, message_count
        self.load_stall_timer, self.publish_stall_timer = StallTimer(), StallTimer()
        self.sample_count = 0
        self.stop_event = threading.Event()

    def run(self) -> None:
        db = Database(self.get_server())
        while not self.stop_event.wait(POLL_INTERVAL_SECONDS):
            if db.server is not self.get_server():
                db.close()
                db = Database(self.get_server())
            with contextlib.suppress(psycopg.OperationalError):  # the server is down
                [(is_healthy, consumed_count, outbox_id, server_start_time)] = db.fetch_rows(SAMPLE_QUERY)
                has_backlog = consumed_count < self.message_count
                self.load_stall_timer.record_sample(
                    (server_start_time, consumed_count), must_advance=is_healthy and has_backlog
                )
                self.publish_stall_timer.record_sample(
                    (server_start_time, outbox_id), must_advance=is_healthy and outbox_id is not None
                )
                self.sample_count += 1
                continue
            for stall_timer in (self.load_stall_timer, self.publish_stall_timer):
                stall_timer.record_sample(None, must_advance=False)
        db.close()

    def assert_stalls_were_reported(self, max_seconds: float) -> None:
        assert self.is_alive(), "the health monitor has failed"
        assert self.load_stall_timer.max_seconds < max_seconds, (
            f"healthy without loading for {self.load_stall_timer.max_seconds:.0f} s"
        )
        assert self.publish_stall_timer.max_seconds < max_seconds, (
            f"healthy without publishing for {self.publish_stall_timer.max_seconds:.0f} s"
        )
