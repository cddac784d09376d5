"""Shifts the wall clock of a scratch server without affecting other processes."""

import os
import struct
from pathlib import Path

from tools.machine import ROOT, run_command


class WallClock:
    """Pass the attribute `environment` to Server. `directory` must be readable by the server's OS user."""

    def __init__(self, state_directory: Path) -> None:
        library_path, self._offset_file = state_directory / "clock_shim.so", state_directory / "clock_offset"
        run_command(
            "gcc", "-O2", "-shared", "-fPIC", "-D_GNU_SOURCE", ROOT / "tools/clock_shim.c", "-o", library_path
        )
        self._offset_file.write_bytes(struct.pack("q", 0))
        self.environment = {
            "LD_PRELOAD": f"{os.environ.get('WEBLOG_SERVER_PRELOAD', '')} {library_path}",
            "CLOCK_OFFSET_FILE": str(self._offset_file),
        }

    def set_offset(self, offset_seconds: int) -> None:
        with self._offset_file.open("r+b") as offset_file:
            offset_file.write(struct.pack("q", offset_seconds))
