"""Installs dependencies, caches downloads in one directory, and provides process and polling utilities."""

import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ["WEBLOG_CACHE"])
IS_ROOT = os.geteuid() == 0

MAVEN_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0"


def run_command(*command_line: object, **subprocess_options: Any) -> str:
    """Runs `command_line` and returns its stdout. Raises RuntimeError with the output if it fails."""
    completed_process = subprocess.run(
        [str(command_argument) for command_argument in command_line],
        stdin=None if "input" in subprocess_options else subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
        **subprocess_options,
    )
    if completed_process.returncode != 0:
        raise RuntimeError(
            f"{command_line[0]} failed with exit status {completed_process.returncode}:\n{completed_process.stdout[-6000:]}{completed_process.stderr[-6000:]}"
        )
    return str(completed_process.stdout)


def is_installed(package_name: str) -> bool:
    dpkg_command = ["dpkg-query", "-W", "-f=${db:Status-Status}", package_name]
    return subprocess.run(dpkg_command, capture_output=True, text=True, check=False).stdout == "installed"


@contextmanager
def hold_file_lock(name: str) -> Iterator[None]:
    """Serializes the installation of `name` across concurrent test processes."""
    with (CACHE / f"{name}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def run_apt(*apt_arguments: str) -> None:
    sudo_prefix = [] if IS_ROOT else ["sudo"]
    with hold_file_lock("apt"):
        run_command(
            *sudo_prefix, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-y", "-qq", *apt_arguments
        )


def install_apt_packages(*package_names: str) -> None:
    missing_packages = [package_name for package_name in package_names if not is_installed(package_name)]
    if missing_packages:
        print("Installing with apt:", " ".join(missing_packages))
        run_apt("update")
        run_apt("install", "--no-install-recommends", *missing_packages)


def require_programs(**release_by_program: str) -> None:
    """Exits unless each program is on PATH. The apt packages of these toolchains are too old to install."""
    if missing_releases := [
        required_release for name, required_release in release_by_program.items() if not shutil.which(name)
    ]:
        raise SystemExit(f"This task requires {' and '.join(missing_releases)} on PATH.")


def get_cached_directory(name: str, populate_directory: Callable[[Path], object]) -> Path:
    """Returns the cache directory `name`. Calls `populate_directory` unless an earlier call completed."""
    cache_directory = CACHE / name
    completion_marker = CACHE / f"{name}.done"
    with hold_file_lock(name):
        if not completion_marker.exists():
            shutil.rmtree(cache_directory, ignore_errors=True)
            cache_directory.mkdir(parents=True)
            populate_directory(cache_directory)
            completion_marker.touch()
    return cache_directory


def unpack_debian_package(package_name: str) -> Path:
    """Returns a directory with the files of `package_name`. Installing the package would start its service."""

    def download_package(output_directory: Path) -> None:
        print("Fetching with apt:", package_name)
        run_apt("update")
        run_command("apt-get", "download", package_name, cwd=output_directory)
        for archive_path in output_directory.glob("*.deb"):
            run_command("dpkg-deb", "--extract", archive_path, output_directory)

    return get_cached_directory(package_name, download_package)


def fetch_maven_jars(name: str, maven_artifacts: Iterable[str], *, transitive: bool = True) -> Path:
    """Returns a directory with the jars of `maven_artifacts`, which are group:artifact:version coordinates."""
    artifact_coordinates = [artifact_name.split(":") for artifact_name in maven_artifacts]
    exclusions_xml = (
        "<exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions>"
    )
    dependencies_xml = "".join(
        f"<dependency><groupId>{group_id}</groupId><artifactId>{artifact_name}</artifactId>"
        f"<version>{artifact_version}</version>{'' if transitive else exclusions_xml}</dependency>"
        for group_id, artifact_name, artifact_version in artifact_coordinates
    )

    def download_jars(output_directory: Path) -> None:
        require_programs(java="Java 25", mvn="Maven 3.10")
        print(
            "Fetching with Maven:",
            " ".join(":".join(coordinate_parts[1:]) for coordinate_parts in artifact_coordinates),
        )
        (output_directory / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId>"
            f"<artifactId>{name}</artifactId><version>1</version>"
            f"<dependencies>{dependencies_xml}</dependencies></project>"
        )
        maven_goal = f"{MAVEN_PLUGIN}:copy-dependencies"
        run_command("mvn", "-q", "-B", maven_goal, "-DoutputDirectory=.", cwd=output_directory)

    return get_cached_directory(f"{name}-{compute_short_hash(dependencies_xml)}", download_jars)


def compute_short_hash(hashed_value: object) -> str:
    return hashlib.sha256(str(hashed_value).encode()).hexdigest()[:8]


def create_scratch_directory() -> Path:
    """Creates a temporary directory that the scratch server's OS user can access."""
    scratch_directory = Path(tempfile.mkdtemp(prefix="weblog-"))
    scratch_directory.chmod(0o755)
    return scratch_directory


_reserved_ports: list[socket.socket] = []


def reserve_port() -> int:
    """Returns a loopback port. A bound socket prevents the reuse of the port while its server is down."""
    reserving_socket = socket.socket()
    reserving_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserving_socket.bind(("127.0.0.1", 0))
    _reserved_ports.append(reserving_socket)
    return int(reserving_socket.getsockname()[1])


def wait_until[T](condition: Callable[[], T], description: object = "a condition", timeout: float = 60) -> T:
    """Polls `condition` and returns its first truthy result. Raises TimeoutError after `timeout` seconds."""
    start_time = time.monotonic()
    while not (condition_result := condition()):
        if (elapsed_seconds := time.monotonic() - start_time) > timeout:
            raise TimeoutError(
                f"timed out after {timeout} s waiting for {description() if callable(description) else description}"
            )
        time.sleep(min(0.02 + elapsed_seconds / 20, 0.1))  # back off to leave CPU time to the servers
    return condition_result


def get_process_memory(pid: int, field_name: str = "RssAnon") -> int:
    """Returns `field_name` of /proc/PID/status, in bytes. RssAnon is the private resident memory."""
    status_fields = dict(
        status_line.split(":")
        for status_line in Path(f"/proc/{pid}/status").read_text().splitlines()
        if status_line.endswith("kB")
    )
    return int(status_fields[field_name].split()[0]) * 1024
