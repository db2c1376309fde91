"""Copies a job's output to the spool's log.

Output normally arrives through pipes (`Log`). Given the file itself, a job would empty it with its first `>
/dev/stderr`, and would see errors when the disk fills.

A job may instead have log files of its own, as under Slurm. It opens them as its owner and writes to them directly. It
sends the supervisor a second descriptor of each, from which the start of the output is copied (`Mirror`).
"""

from __future__ import annotations

import errno
import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Callable

from rota.node import descriptors
from rota.node.job.streams import LOG_FILE_HEADER, read
from rota.node.reactor import Reactor
from rota.node.spool import STDERR_RANGE, Spool

if TYPE_CHECKING:
    from rota.node.reactor import Callback

MOST_COPIED = 4 << 20  # for each attempt. The spool is on the server's disk, outside its owner's quota.

# Seconds to wait for the job's own files: in an ordinary read, in a write or close, and in the last read.
_READ_TIMEOUT, _WRITE_TIMEOUT, _LAST_READ_TIMEOUT = 0.02, 0.5, 2
_MIRROR_EVERY = 0.25  # the files may be on a network filesystem, which does not report changes
_RESERVE, _CHECK_SPACE_EVERY = 8 << 20, 1 << 20  # bytes


class Mirror:
    """Reads a job's own log files. Their filesystem may stall, so only a thread ever touches them."""

    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ours.setblocking(False)
        self._offsets: dict[int, int] = {}
        self._stderr: int | None = None
        self._thread: threading.Thread | None = None
        self._pending: deque[bytes] = deque()
        self._bytes_left = MOST_COPIED
        self._ended = False

    def read_new(self, last: bool = False) -> bytes:
        """Return what has been added to the files. A copy that stops short ends by saying where the rest is."""
        if self._ended:
            return b""
        in_time = self._in_thread(self._read, _LAST_READ_TIMEOUT if last else _READ_TIMEOUT)
        too_long = in_time and self._bytes_left < 0
        data = b"".join(self._pending.popleft() for _ in range(len(self._pending)))
        self._ended = too_long or last
        if too_long or (last and not in_time):
            paths = " and ".join(os.readlink(f"/proc/self/fd/{fd}") for fd in list(self._offsets))
            data += os.fsencode(f"\nrota: This copy ends here. The whole log is in {paths}.\n")
        return data

    def add(self, data: bytes) -> bool:
        """Append a message from Rota to the file that has stderr. Return whether `read_new` will later include it."""
        written = []

        def write() -> None:
            with suppress(OSError):
                if self._files() and self._stderr is not None:
                    written.append(os.write(self._stderr, data))

        return self._in_thread(write, _WRITE_TIMEOUT) and written == [len(data)] and not self._ended

    def close(self) -> None:
        """Close the files, since a file in a bucket is uploaded only once nobody has it open."""

        def close_all() -> None:
            for fd in self._files():
                with suppress(OSError):
                    os.close(fd)
            self._offsets, self._stderr = {}, None

        self._in_thread(close_all, _WRITE_TIMEOUT)

    def _in_thread(self, work: Callable[[], None], seconds: float) -> bool:
        """Run `work` in a thread, and return whether it ended in time.

        It is not started while earlier work is stuck.
        """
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
        """Queue the files' new bytes. `_bytes_left` goes below zero once something has been left out."""
        for fd in self._files():
            with suppress(OSError):
                size = os.fstat(fd).st_size
                if size < self._offsets[fd]:  # the job has emptied it
                    self._offsets[fd] = 0
                if self._bytes_left >= 0 and size > self._offsets[fd]:
                    data = os.pread(fd, min(size - self._offsets[fd], self._bytes_left + 1), self._offsets[fd])
                    self._pending.append(data[: self._bytes_left])
                    self._offsets[fd] += len(data)
                    self._bytes_left -= len(data)

    def _files(self) -> list[int]:
        """Return the descriptors that the job has sent so far."""
        with suppress(BlockingIOError):
            while len(self._offsets) < 2:
                about, fd = descriptors.receive(self._ours, 64)
                if fd is None:
                    break
                self._offsets[fd], has_stderr = LOG_FILE_HEADER.unpack(about)
                if has_stderr:
                    self._stderr = fd
        return list(self._offsets)


class Log:
    """Copies output to the log. While the disk is full it stops reading, so the job waits and loses nothing."""

    def __init__(
        self, reactor: Reactor, spool: Spool, sources: dict[int, bool], mirror: Mirror | None, changed: Callback
    ) -> None:
        self._mirror = mirror
        self._reactor, self._sources, self._changed = reactor, dict(sources), changed
        self._log = os.open(spool.file("log"), os.O_WRONLY | os.O_APPEND)
        self._separates_stderr = any(sources.values())
        if self._separates_stderr:
            self._ranges = os.open(spool.file("log.stderr"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._size, self._next_space_check = 0, _CHECK_SPACE_EVERY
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
        """Append a message from Rota itself."""
        if not (self._mirror and self._mirror.add(data)):
            self._append(data, self._separates_stderr)
            self._flush()

    def drain(self) -> bool:
        """Copy what the pipes still hold. Return False if the disk cannot take it yet."""
        for fd in list(self._sources):
            while self._flush() and self._copy(fd):
                pass
        self._copy_files(last=True)
        return self._flush_or_hold()

    def _keep_mirroring(self) -> None:
        self._copy_files()
        self._reactor.after(_MIRROR_EVERY, self._keep_mirroring)

    def _copy_files(self, last: bool = False) -> None:
        if self._mirror and (data := self._mirror.read_new(last)):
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
            self._check_space()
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

    def _check_space(self) -> None:
        """Raise ENOSPC if the disk is nearly full.

        The server's database may be on it, and one job's output must not stop everyone's work.
        """
        if self._size >= self._next_space_check:
            disk = os.fstatvfs(self._log)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _RESERVE:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._next_space_check = self._size + _CHECK_SPACE_EVERY
