"""A minimal event loop. Importing asyncio would cost each supervisor megabytes."""

from __future__ import annotations

import heapq
import itertools
import os
import select
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    Callback = Callable[[], None]

_LONGEST_WAIT = 3600  # poll takes its timeout as a C int of milliseconds


class Reactor:
    """Runs callbacks for descriptors, signals and timers. A callback of None stops watching a descriptor."""

    def __init__(self) -> None:
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._handlers: dict[int, Callback] = {}
        self._stopped = False
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self.on_readable(self._signals, self._dispatch_signals)

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        _assign(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        _assign(self._writers, fd, callback)

    def on_signal(self, number: int, callback: Callback) -> None:
        self._handlers[number] = callback
        signal.signal(number, lambda *_: None)

    def after(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def stop(self) -> None:
        self._stopped = True

    def run(self, until: Callable[[], object] = lambda: False) -> None:
        while not (self._stopped or until()):
            if self._timers and self._timers[0][0] <= time.monotonic():
                heapq.heappop(self._timers)[2]()
            else:
                self._poll(self._timers[0][0] - time.monotonic() if self._timers else _LONGEST_WAIT)

    def run_for(self, seconds: float) -> None:
        over: list[bool] = []
        self.after(seconds, lambda: over.append(True))
        self.run(until=lambda: over)

    def _poll(self, seconds: float) -> None:
        poll = select.poll()
        for fd in self._readers.keys() | self._writers.keys():
            reading = select.POLLIN if fd in self._readers else 0
            writing = select.POLLOUT if fd in self._writers else 0
            poll.register(fd, reading | writing)
        for fd, events in poll.poll(1000 * min(max(seconds, 0), _LONGEST_WAIT)):
            if events & ~select.POLLOUT and fd in self._readers and not self._stopped:
                self._readers[fd]()
            if events & ~select.POLLIN and fd in self._writers and not self._stopped:
                self._writers[fd]()

    def _dispatch_signals(self) -> None:
        for number in set(os.read(self._signals, 4096)):
            if number in self._handlers:
                self._handlers[number]()


def _assign(table: dict[int, Callback], fd: int, callback: Callback | None) -> None:
    if callback:
        table[fd] = callback
    else:
        table.pop(fd, None)
