"""Log files of a job's own, as Slurm gives them.

The job opens them, as its owner, and writes to them directly. It hands the supervisor a second
descriptor of each, from which the start of what they gain is copied to the spool's log.
"""

from __future__ import annotations

import os
import socket
import stat
import struct
import threading
from collections import deque
from contextlib import suppress
from typing import Callable

from rota.dialect.logs import open_log
from rota.supervisor import descriptors
from rota.supervisor.spool import Files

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
