"""The tasks of the Makefile. Make variables are read from the environment."""

import os
import signal
import sys
from collections.abc import Callable

from bench.report import run_benchmarks
from bench.soak import run_soak
from tools import checks, geoip
from tools.build import build_extension
from tools.demo import run_demo
from tools.fuzz import run_fuzzer
from tools.package import build_debian_packages


def get_postgres_versions(variable_name: str = "PG") -> list[int | None]:
    """Parses an environment variable such as PG=18 or PG="15 18"."""
    return [int(version_text) for version_text in os.environ.get(variable_name, "").split()]


def get_first_postgres_version() -> int | None:
    return next(iter(get_postgres_versions()), None)


TASKS: dict[str, Callable[[], object]] = {
    "demo": lambda: run_demo(build_extension(get_first_postgres_version())),
    "geoip": geoip.fetch_latest_databases,
    "lint": lambda: checks.exit_with_summary(checks.run_linters()),
    "test": lambda: checks.exit_with_summary(
        checks.run_tests(
            get_postgres_versions() or [None],
            get_postgres_versions("QUICK_PG"),
            get_postgres_versions("REGRESS_PG"),
        )
    ),
    "sanitize": lambda: checks.exit_with_summary(checks.run_sanitized_tests(get_first_postgres_version())),
    "fuzz": run_fuzzer,
    "deb": build_debian_packages,
    "bench": lambda: run_benchmarks(build_extension(get_first_postgres_version())),
    "soak": lambda: run_soak(build_extension(get_first_postgres_version())),
}

if __name__ == "__main__":
    # Nested make processes must not inherit the variables or the job server of the parent make.
    for name in ("MAKEFLAGS", "MAKELEVEL", "MFLAGS"):
        os.environ.pop(name, None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that scratch servers are removed
    TASKS[sys.argv[1]]()
