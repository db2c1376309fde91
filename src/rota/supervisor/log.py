"""The spool's log.

Output reaches it through pipes. Given the file itself, a job would empty it with its first
`> /dev/stderr`, and would see errors when the disk fills.
"""

from __future__ import annotations

import errno
import os
import time
from functools import partial
from typing import TYPE_CHECKING

from rota.supervisor.files import Mirror
from rota.supervisor.reactor import Reactor
from rota.supervisor.spool import STDERR_RANGE, Spool
from rota.supervisor.streams import read

if TYPE_CHECKING:
    from rota.supervisor.reactor import Callback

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
