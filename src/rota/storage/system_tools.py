"""Runs the system's programs for filesystems, such as mount and e2fsck."""

import errno
import os
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

_PATH = "/usr/sbin:/sbin:/usr/bin:/bin"


def run(*command: str | Path, fine: Collection[int] = (0,)) -> str:
    """Return its output. Raises OSError with its own words if its exit status is not in `fine`."""
    if not shutil.which(command[0], path=_PATH):
        raise OSError(errno.ENOENT, f"{command[0]} is not installed")
    ran = subprocess.run(command, input="", capture_output=True, text=True, env={"PATH": _PATH}, check=False)
    if ran.returncode not in fine:
        said = " ".join((ran.stderr or ran.stdout).split()).rstrip(".")[-300:]
        raise OSError(errno.ENOSPC if os.strerror(errno.ENOSPC) in said else errno.EIO, said)
    return ran.stdout
