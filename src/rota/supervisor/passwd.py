"""Gives the owner a name in an image's /etc. Root does it among their files, so it follows no link."""

from __future__ import annotations

import fcntl
import os
import stat

_LONGEST_ACCOUNTS = 1 << 20


def enrol(name: str, entries: str) -> None:
    """Put these lines in a file of /etc, in place of any that have the same name or number."""
    etc = os.open("/etc", os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY)
    try:
        fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, 0o644, dir_fd=etc)
    finally:
        os.close(etc)
    with open(fd, "r+b", buffering=0) as file:
        if not stat.S_ISREG((about := os.fstat(fd)).st_mode) or about.st_size > _LONGEST_ACCOUNTS:
            return
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # whoever has it is writing the same
        before, ours = os.read(fd, _LONGEST_ACCOUNTS), os.fsencode(entries).splitlines()
        taken = {key for line in ours for key in _keys(line)}
        lines = [*(line for line in before.splitlines() if taken.isdisjoint(_keys(line))), *ours]
        if (after := b"\n".join([*lines, b""])) != before:
            os.pwrite(fd, after, 0)
            file.truncate(len(after))


def _keys(entry: bytes) -> list[bytes]:
    """Its name and its number."""
    return entry.split(b":")[0:3:2]
