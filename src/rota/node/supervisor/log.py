"""Log files of a job's own, as Slurm gives them.

The job opens them, as its owner, and writes to them directly. It hands the supervisor a second
descriptor of each, from which the start of what they gain is copied to the spool's log.

The spool's log.

Output reaches it through pipes. Given the file itself, a job would empty it with its first
`> /dev/stderr`, and would see errors when the disk fills.
"""

from __future__ import annotations

import errno
import os
import socket
import stat
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Callable

from rota.node import descriptors
from rota.node.reactor import Reactor
from rota.node.spool import STDERR_RANGE, Files, Spool
from rota.node.supervisor.streams import read
from rota.slurm_syntax.logs import open_log

MOST_COPIED = 4 << 20  # for each attempt. The spool is on the server's disk, outside its owner's quota.

# Seconds for which the files are waited for: at an ordinary look, to write or close, and at the last look.
_TO_GLANCE, _TO_ADD, _TO_FINISH = 0.02, 0.5, 2
_ABOUT = struct.Struct("q?")  # a file's size, and whether it has stderr


def redirect(files: Files, handover: socket.socket | None) -> None:
    """Make them this process's standard streams. It must already be the job's owner, in the job's folder."""
    if files.stdin:
        os.dup2(os.open(files.stdin, os.O_RDONLY), 0)
    paths = {target: path for target, path in ((1, files.stdout), (2, files.stderr or files.stdout)) if path}
    for target, path in paths.items():
        os.dup2(open_log(path, files.append), target)
    opened: list[os.stat_result] = []
    for target in paths:
        found = os.fstat(target)
        if handover and stat.S_ISREG(found.st_mode) and not any(os.path.samestat(found, each) for each in opened):
            opened.append(found)
            with suppress(OSError):  # a file that its owner may not read is only left out of the copy
                fd = os.open(f"/proc/self/fd/{target}", os.O_RDWR | os.O_APPEND)
                about = _ABOUT.pack(found.st_size, os.path.samestat(found, os.fstat(2)))
                descriptors.send(handover, about, fd)


class Mirror:
    """The supervisor's view of those files. Their filesystem may stall, so only a thread ever touches them."""

    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ours.setblocking(False)
        self._offsets: dict[int, int] = {}
        self._stderr: int | None = None
        self._thread: threading.Thread | None = None
        self._unclaimed: deque[bytes] = deque()
        self._room = MOST_COPIED
        self._ended = False

    def news(self, last: bool = False) -> bytes:
        """What they have gained. A copy that stops short ends by saying where the rest is."""
        if self._ended:
            return b""
        in_time = self._attend(self._read, _TO_FINISH if last else _TO_GLANCE)
        too_long = in_time and self._room < 0
        data = b"".join(self._unclaimed.popleft() for _ in range(len(self._unclaimed)))
        self._ended = too_long or last
        if too_long or (last and not in_time):
            paths = " and ".join(os.readlink(f"/proc/self/fd/{fd}") for fd in list(self._offsets))
            data += os.fsencode(f"\nrota: This copy ends here. The whole log is in {paths}.\n")
        return data

    def add(self, data: bytes) -> bool:
        """Put Rota's own words in the one that has stderr. False unless they will come back as news."""
        written = []

        def write() -> None:
            with suppress(OSError):
                if self._files() and self._stderr is not None:
                    written.append(os.write(self._stderr, data))

        return self._attend(write, _TO_ADD) and written == [len(data)] and not self._ended

    def close(self) -> None:
        """A file in a bucket is sent only once nobody has it open."""

        def close_all() -> None:
            for fd in self._files():
                with suppress(OSError):
                    os.close(fd)
            self._offsets, self._stderr = {}, None

        self._attend(close_all, _TO_ADD)

    def _attend(self, work: Callable[[], None], seconds: float) -> bool:
        """Whether it was done in time. It is not begun while earlier work is stuck."""
        if not self._is_idle(seconds):
            return False
        if not self._files():  # the job has handed none over, so no thread is needed
            return True
        thread = threading.Thread(target=work, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the job has used up its owner's processes
            return False
        self._thread = thread
        return self._is_idle(seconds)

    def _is_idle(self, seconds: float) -> bool:
        if self._thread:
            self._thread.join(seconds)
        return not (self._thread and self._thread.is_alive())

    def _read(self) -> None:
        """The room goes below zero once something has been left out."""
        for fd in self._files():
            with suppress(OSError):
                size = os.fstat(fd).st_size
                if size < self._offsets[fd]:  # the job has emptied it
                    self._offsets[fd] = 0
                if self._room >= 0 and size > self._offsets[fd]:
                    data = os.pread(fd, min(size - self._offsets[fd], self._room + 1), self._offsets[fd])
                    self._unclaimed.append(data[: self._room])
                    self._offsets[fd] += len(data)
                    self._room -= len(data)

    def _files(self) -> list[int]:
        with suppress(BlockingIOError):
            while len(self._offsets) < 2:
                about, fd = descriptors.receive(self._ours, 64)
                if fd is None:
                    break
                self._offsets[fd], has_stderr = _ABOUT.unpack(about)
                if has_stderr:
                    self._stderr = fd
        return list(self._offsets)


if TYPE_CHECKING:
    from rota.node.reactor import Callback

_MIRROR_EVERY = 0.25  # the files may be on a network, where nothing tells of a change
_RESERVE, _LOOK_EVERY = 8 << 20, 1 << 20


class Log:
    """Copies output to the log. While the disk is full it stops reading, so the job waits and loses nothing."""

    def __init__(
        self, reactor: Reactor, spool: Spool, sources: dict[int, bool], mirror: Mirror | None, changed: Callback
    ) -> None:
        self._mirror = mirror
        self._reactor, self._sources, self._changed = reactor, dict(sources), changed
        self._log = os.open(spool.file("log"), os.O_WRONLY | os.O_APPEND)
        self._keeps_apart = any(sources.values())
        if self._keeps_apart:
            self._ranges = os.open(spool.file("log.stderr"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._size, self._next_look = 0, _LOOK_EVERY
        self._unwritten: list[tuple[int, bytes]] = []
        self.error: str | None = None
        self._held_since: float | None = None
        self._held_before = 0.0
        for fd in sources:
            os.set_blocking(fd, False)
        self._listen(True)
        if mirror:
            reactor.after(_MIRROR_EVERY, self._keep_mirroring)

    def held_up(self) -> float:
        """Return the seconds for which a full disk has kept the job's output waiting."""
        return self._held_before + (0 if self._held_since is None else time.monotonic() - self._held_since)

    def add(self, data: bytes) -> None:
        """Rota's own words."""
        if not (self._mirror and self._mirror.add(data)):
            self._append(data, self._keeps_apart)
            self._flush()

    def drain(self) -> bool:
        """Copy what the pipes still hold. False if the disk will not take it yet."""
        for fd in list(self._sources):
            while self._flush() and self._copy(fd):
                pass
        self._copy_files(last=True)
        return self._flush_or_hold()

    def _keep_mirroring(self) -> None:
        self._copy_files()
        self._reactor.after(_MIRROR_EVERY, self._keep_mirroring)

    def _copy_files(self, last: bool = False) -> None:
        if self._mirror and (data := self._mirror.news(last)):
            self._append(data, False)
            self._flush()

    def _listen(self, listening: bool) -> None:
        for fd in self._sources:
            self._reactor.on_readable(fd, partial(self._on_output, fd) if listening else None)

    def _on_output(self, fd: int) -> None:
        self._copy(fd)
        if not self._flush_or_hold():
            self._listen(False)
            self._retry()

    def _retry(self) -> None:
        if self._flush():
            self._listen(True)
        else:
            self._reactor.after(0.5, self._retry)

    def _copy(self, fd: int) -> bool:
        if (data := read(fd)) is None:
            return False
        if not data:
            self._reactor.on_readable(fd, None)
            del self._sources[fd]
            return False
        self._append(data, self._sources[fd])
        return True

    def _append(self, data: bytes, stderr: bool) -> None:
        if stderr:
            # The range goes first, so that a reader never has bytes without it.
            self._unwritten.append((self._ranges, STDERR_RANGE.pack(self._size, self._size + len(data))))
        self._unwritten.append((self._log, data))
        self._size += len(data)

    def _flush_or_hold(self) -> bool:
        if not (flushed := self._flush()) and self._held_since is None:
            self._held_since = time.monotonic()
        return flushed

    def _flush(self) -> bool:
        if not self._unwritten:
            return True
        try:
            self._spare_the_reserve()
            while self._unwritten:
                fd, data = self._unwritten[0]
                rest = data[os.write(fd, data) :]
                self._unwritten[:1] = [(fd, rest)] if rest else []
            self.error = None
            self._held_before, self._held_since = self.held_up(), None
        except OSError as error:
            self.error = error.strerror
        self._changed()
        return not self._unwritten

    def _spare_the_reserve(self) -> None:
        """The server's database may be on this disk, and one job's flood must not stop everyone's work."""
        if self._size >= self._next_look:
            disk = os.fstatvfs(self._log)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _RESERVE:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._next_look = self._size + _LOOK_EVERY
