"""`python -m rota.archive FOLDER RUN [UID GID GROUP...]` unpacks its stdin as that user, and prints a remark.

A root server brings outputs back through this, so that it never opens a user's path itself.
"""

from __future__ import annotations

import fcntl
import os
import sys
from contextlib import suppress

from rota.archive.unpacking import unpack
from rota.model.errors import RotaError


def main(folder: str, run: str, *identity: str) -> int:
    try:
        if identity:
            uid, gid, *groups = map(int, identity)
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
        held = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        with suppress(OSError):  # an array's tasks take turns, where the file system has locks
            fcntl.flock(held, fcntl.LOCK_EX)
        print(unpack(sys.stdin.buffer, folder, run).remark)
    except (OSError, RotaError) as error:
        print(f"{error.strerror}." if isinstance(error, OSError) else error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
