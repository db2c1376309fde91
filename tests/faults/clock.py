"""A wall clock that can be stepped for a server and its supervisors, while the machine's own stays as it is."""

import struct
import subprocess
from pathlib import Path


class Clock:
    """`python` is the one in `bin_folder` with that clock. It is its own `sys.executable`, so its children have it."""

    def __init__(self, folder, bin_folder):
        (folder / "bin").mkdir(parents=True)
        self._offset, shim, self.python = folder / "offset", folder / "clock.so", folder / "bin" / "python"
        self._offset.touch()
        self.set(0)
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-shared", "-fPIC", f'-DOFFSET="{self._offset}"', "-o", shim, source], check=True)
        for name in ("lib", "pyvenv.cfg"):
            (folder / name).symlink_to(bin_folder.parent / name)
        self.python.write_text(f'#!/bin/bash\nLD_PRELOAD={shim} exec -a "$0" {bin_folder}/python "$@"\n')
        self.python.chmod(0o755)

    def set(self, seconds_ahead):
        with self._offset.open("r+b") as file:
            file.write(struct.pack("q", seconds_ahead))
