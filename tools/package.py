"""make deb: builds the Debian packages."""

import email.utils
import shutil
import tempfile
from pathlib import Path

from tools.build import LIBRARIES, find_pg_config
from tools.machine import ROOT, install_apt_packages, run_command

PACKAGING_TOOLS = ("build-essential", "debhelper", "postgresql-server-dev-all")


def write_changelog(source_directory: Path) -> None:
    extension_version = run_command("make", "-s", "version", cwd=source_directory).strip()
    [maintainer_line] = [
        control_line
        for control_line in (source_directory / "debian/control.in").read_text().splitlines()
        if control_line.startswith("Maintainer:")
    ]
    (source_directory / "debian/changelog").write_text(
        f"weblog-ingest ({extension_version}) unstable; urgency=medium\n\n  * See CHANGELOG.md.\n\n"
        f" --{maintainer_line.partition(':')[2]}  {email.utils.formatdate(localtime=True)}\n"
    )


def build_debian_packages(output_directory: Path = ROOT / "build") -> list[Path]:
    """Builds in a copy of the source tree, because dpkg-buildpackage cleans the tree and writes to its parent."""
    find_pg_config()
    install_apt_packages(*PACKAGING_TOOLS, *LIBRARIES)
    output_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_directory = Path(
            shutil.copytree(
                ROOT, f"{temporary_directory}/source", ignore=shutil.ignore_patterns(".*", "build")
            )
        )
        write_changelog(source_directory)
        (source_directory / "debian/control").touch()
        run_command("pg_buildext", "updatecontrol", cwd=source_directory)
        run_command("dpkg-buildpackage", "--build=binary", "--no-sign", cwd=source_directory)
        package_paths = [
            Path(shutil.move(package_path, output_directory / package_path.name))
            for package_path in Path(temporary_directory).glob("*.deb")
        ]
    print(*sorted(package_paths), sep="\n")
    return package_paths
