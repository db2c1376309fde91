"""How much of a filesystem is free, and how much of that is kept from runs."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from rota.model.errors import BadInput, Refused
from rota.model.sizes import RESERVE
from rota.model.units import GIB, MIB
from rota.model.words import counted, format_size

_CHECK_EVERY = 8 << 20


class Resource(StrEnum):
    """The two things that a filesystem can run out of."""

    BYTES = "bytes"
    INODES = "inodes"

    def say(self, amount: float) -> str:
        return format_size(int(amount)) if self is Resource.BYTES else counted(int(amount), "inode")


class Space(NamedTuple):
    total: int  # 0 where the filesystem sets no limit
    free: int  # for an ordinary user


def space(path: Path | str, resource: Resource) -> Space:
    found = os.statvfs(path)
    if resource is Resource.INODES:
        return Space(found.f_files, found.f_favail)
    return Space(found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize)


def margin(total: int, resource: Resource) -> int:
    """Return how much must stay free for everyone. A server without root has one user, and keeps only a little."""
    if resource is Resource.INODES:
        return min(total // 8, 100_000 if os.geteuid() == 0 else 2000)
    most = min(max(total // 200, GIB), 10 * GIB) if os.geteuid() == 0 else 64 * MIB
    return min(max(total // 8, RESERVE), most) if total else 0


def room(path: Path | str) -> int:
    """Return how many bytes a volume or an upload may take there, and still leave runs space to write in.

    Runs keep all the space in which the guard warns. On a disk over 512M they keep up to eight margins more, which is
    closed only to large requests.
    """
    total, free = space(path, Resource.BYTES)
    kept = margin(total, Resource.BYTES)
    above_warnings = free - kept * 15 // 8
    for_runs = min(max(total - 512 * MIB, 0) // 8, 8 * kept)
    return max(above_warnings - for_runs, min(above_warnings, kept // 16), 0)


async def require_room(path: Path | str, size: int) -> None:
    """Refuse an upload that would use the disk's margin. The disk guard can stop only runs."""
    with suppress(OSError):  # the folder has yet to be made, or is closed to the server
        if size > (left := await asyncio.to_thread(room, path)):
            raise Refused(
                f"The file needs {format_size(size)} more, and its disk has {format_size(left)} to give.\n"
                "Free some with `rota files remove`, or put it in a bucket."
            )


async def while_there_is_room(path: Path | str, size: int, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Pass on at most `size` bytes of an upload, and keep checking the free space, which other uploads may take."""
    checked = left = size
    async for chunk in chunks:
        if (left := left - len(chunk)) < 0:
            raise BadInput("The file is longer than its Content-Length.")
        if checked - left > _CHECK_EVERY:
            await require_room(path, checked := left)
        yield chunk


def room_for_runs(path: Path | str) -> int:
    """Return how many bytes may be written there on behalf of runs, as for their logs, without nearing the margin."""
    total, free = space(path, Resource.BYTES)
    return max(free - margin(total, Resource.BYTES) * 5 // 4, 0)
