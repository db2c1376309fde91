"""Reads /etc/passwd, and waits for it to change.

Unlike a directory server, this file is never down. So an account that has left it was deleted.
"""

import asyncio
import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

PASSWD, PREVIOUS_PASSWD = "/etc/passwd", "/etc/passwd-"  # useradd and userdel keep the version before as the second

_IN_CLOSE_WRITE, _IN_MOVED_TO = 0x8, 0x80


class Passwd(NamedTuple):
    modified: int  # in nanoseconds
    uids: dict[str, int]  # by name


def read_passwd(path: str = PASSWD) -> Passwd | None:
    """Return None for a file that is missing, or that an editor has only partly written."""
    try:
        with open(path, "rb") as file:
            data, about = file.read(), os.fstat(file.fileno())
    except OSError:
        return None
    rows = (line.split(":") for line in reversed(os.fsdecode(data).splitlines()))
    uids = {row[0]: int(row[2]) for row in rows if len(row) > 2 and row[2].isdecimal()}
    whole = 0 in uids.values() and data.endswith(b"\n") and len(data) == about.st_size
    return Passwd(about.st_mtime_ns, uids) if whole else None


@contextmanager
def watching_passwd(changed: Callable[[], None]) -> Iterator[None]:
    """Call `changed` on the event loop whenever /etc/passwd may have been written. Raises OSError."""
    libc, loop = ctypes.CDLL(None, use_errno=True), asyncio.get_running_loop()
    folder, name = os.path.split(os.fsencode(PASSWD))

    def checked(result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

    def read_events() -> None:
        if name + b"\0" in os.read(fd, 1 << 16):
            changed()

    fd = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
    try:
        checked(libc.inotify_add_watch(fd, folder, _IN_CLOSE_WRITE | _IN_MOVED_TO))
        loop.add_reader(fd, read_events)
        yield
    finally:
        loop.remove_reader(fd)
        os.close(fd)
