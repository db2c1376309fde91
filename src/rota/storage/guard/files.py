"""Finds the files that have lately changed on one filesystem, in folders and among processes' open files.

A mount is told by its id, so that nothing here touches a filesystem that may have stalled, such as a bucket's.
"""

import ctypes
import errno
import os
import stat
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from rota.model.units import MIB
from rota.supervisor import tree
from rota.supervisor.folders import mount_id, walk

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX = struct.Struct("I76xqI164x")  # the mask, and the time of birth
LARGE = MIB
_TIME_TO_OPEN, _MOST_STALLED = 0.2, 256

_opening: set[str] = set()  # the folders that a thread is still trying to open


class File(NamedTuple):
    inode: int
    uid: int
    size: int  # as allocated
    born_at: float  # the same as `changed_at`, where the filesystem does not say
    changed_at: float
    preallocated: bool  # it is large, and has blocks but no data


class _Mount(NamedTuple):
    device: bytes
    point: str
    kind: bytes


class Filesystem:
    def __init__(self, path: str, since: float) -> None:
        """It gives each file that has changed after `since`, once."""
        self._since, self._seen = since, set[int]()
        self._mounts, self._blocks = _mounts(os.getpid()), os.statvfs(path).f_blocks
        handle = os.open(path, os.O_PATH)
        try:
            self._device, self.top, _ = self._mounts.get(mount_id(handle), _Mount(b"", path, b""))
        finally:
            os.close(handle)

    def reachable(self, folders: Sequence[str]) -> list[str]:
        """Return those that are on this filesystem and open promptly.

        A user's path may lead through a stalled mount, where no signal ends the wait. So each is tried in a thread.
        """
        until, found, threads = time.monotonic() + _TIME_TO_OPEN, set[str](), []

        def try_to_open(folder: str) -> None:
            if (handle := self._open(folder)) is not None:
                os.close(handle)
                found.add(folder)
            _opening.discard(folder)

        for folder in folders:
            if folder not in _opening and len(_opening) < _MOST_STALLED and time.monotonic() < until:
                _opening.add(folder)
                threads.append(threading.Thread(target=try_to_open, args=[folder], daemon=True))
                threads[-1].start()
        for thread in threads:
            thread.join(until - time.monotonic())
        return [folder for folder in folders if folder in found]

    def files_in(self, folder: str, seconds: float) -> Iterator[File]:
        """Yield those that are found within that time. There are none if the folder is on another filesystem."""
        until = time.monotonic() + seconds
        if (handle := self._open(folder)) is None:
            return
        try:
            with closing(walk(f"/proc/self/fd/{handle}/.")) as entries:
                for entry in entries:
                    yield from self._file(entry.name, entry.folder)
                    if time.monotonic() > until:
                        return
        finally:
            os.close(handle)

    def files_open_in(self, pid: int) -> Iterator[tuple[File, str]]:
        """Yield those that a process has open for writing, deleted or not, each with its folder."""
        mounts = None
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError, KeyError):
                    if not (target := os.readlink(link := f"/proc/{pid}/fd/{fd}")).startswith("/"):
                        continue
                    words = tree.read(pid, f"fdinfo/{fd}").split()
                    about = dict(zip(words[:6:2], words[1:6:2], strict=False))
                    mounts = mounts or self._mounts | _mounts(pid)
                    if int(about[b"flags:"], 8) & os.O_ACCMODE and self._holds(mounts[int(about[b"mnt_id:"])], link):
                        yield from ((file, os.path.dirname(target)) for file in self._file(link, None))

    def _open(self, folder: str) -> int | None:
        """Return a descriptor of a folder, if it is on this filesystem."""
        try:
            handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        except (OSError, ValueError):
            return None
        with suppress(OSError, KeyError):
            if self._mounts[mount_id(handle)].device == self._device:
                return handle
        os.close(handle)
        return None

    def _holds(self, mount: _Mount, path: str) -> bool:
        """A container's own files are on an overlay, which has the size of the filesystem that takes its writes."""
        return mount.device == self._device or (mount.kind == b"overlay" and os.statvfs(path).f_blocks == self._blocks)

    def _file(self, name: str, folder: int | None) -> Iterator[File]:
        """Yield it if it is new. With no folder, the name is a link in /proc, which is followed."""
        try:
            found = os.stat(name, dir_fd=folder, follow_symlinks=folder is None)
        except OSError:
            return
        if found.st_ctime >= self._since and found.st_ino not in self._seen:
            self._seen.add(found.st_ino)
            size = found.st_blocks * 512
            preallocated = size >= LARGE and stat.S_ISREG(found.st_mode) and not _has_data(name, folder)
            born_at = _born_at(name, folder) or found.st_ctime
            yield File(found.st_ino, found.st_uid, size, born_at, found.st_ctime, preallocated)


def _mounts(pid: int) -> dict[int, _Mount]:
    rows = (line.split() for line in tree.read(pid, "mountinfo").splitlines())
    return {int(row[0]): _Mount(row[2], os.fsdecode(row[4]), row[row.index(b"-", 6) + 1]) for row in rows}


def _born_at(name: str, folder: int | None) -> float | None:
    answer = ctypes.create_string_buffer(_STATX.size)
    start, flags = (_AT_FDCWD, 0) if folder is None else (folder, _AT_SYMLINK_NOFOLLOW)
    tree.libc.statx(start, os.fsencode(name), flags, _STATX_BTIME, answer)
    mask, seconds, nanoseconds = _STATX.unpack(answer.raw)
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME else None


def _has_data(name: str, folder: int | None) -> bool:
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if folder is None else os.O_NOFOLLOW)
    try:
        with open(os.open(name, flags, dir_fd=folder), "rb", buffering=0) as file:
            file.seek(0, os.SEEK_DATA)
    except OSError as error:
        return error.errno != errno.ENXIO
    return True
