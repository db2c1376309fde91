"""Writes that never block, so that a stalled reader holds up no signal and no time limit."""

from __future__ import annotations

import os
import socket
import stat
from collections import deque
from contextlib import suppress
from functools import partial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rota.supervisor.reactor import Callback, Reactor


class Outbox:
    """One queue serves every descriptor, since two of them may lead to the same place."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._writers: dict[int, Callable[[bytes], int]] = {}
        self._unwritten: deque[tuple[int, bytes]] = deque()
        self.on_change: Callback = lambda: None  # of `behind`

    @property
    def behind(self) -> bool:
        return bool(self._unwritten)

    def put(self, fd: int, data: bytes) -> None:
        if not data:
            return
        if fd not in self._writers:
            self._writers[fd] = _writer(fd)
        self._unwritten.append((fd, data))
        if len(self._unwritten) == 1:
            self._flush()

    def _flush(self) -> None:
        while self._unwritten:
            fd, data = self._unwritten[0]
            with suppress(BlockingIOError):
                data = data[self._writers[fd](data) :]
            self._reactor.on_writable(fd, self._flush if data else None)
            if data:
                self._unwritten[0] = fd, data
                break
            self._unwritten.popleft()
        self.on_change()


def _writer(fd: int) -> Callable[[bytes], int]:
    """The descriptor is shared with other processes, so it must not itself be made non-blocking."""
    with suppress(OSError):
        mode = os.fstat(fd).st_mode
        if stat.S_ISSOCK(mode):
            connection = socket.socket(fileno=os.dup(fd))
            return lambda data: connection.send(data, socket.MSG_DONTWAIT)
        if stat.S_ISFIFO(mode) or os.isatty(fd):
            fd = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    return partial(os.write, fd)
