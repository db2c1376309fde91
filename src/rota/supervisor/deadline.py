"""An attempt's time limit, which may be moved, and the signal that warns of it."""

from __future__ import annotations

import time
from typing import Callable

from rota.supervisor.reactor import Reactor
from rota.supervisor.spool import EarlySignal

# A warning that is due before the start waits at most this long, so that the job can set its trap.
_TIME_TO_PREPARE = 30


class Deadline:
    def __init__(
        self, reactor: Reactor, early: EarlySignal | None, send: Callable[[int, str], None], expire: Callable[[], None]
    ) -> None:
        self._reactor, self._early, self._send, self._expire = reactor, early, send, expire
        self._start = time.monotonic()
        self._changes = 0
        self._warned = False

    def set(self, limit: float | None) -> None:
        """Seconds from the start. A job that has been warned is warned again if the limit moves far enough."""
        self._changes += 1
        if not limit:
            return
        if self._early:
            due = limit - self._early.seconds if limit > self._early.seconds else min(limit / 2, _TIME_TO_PREPARE)
            if not self._warned or self._start + due > time.monotonic():
                self._at(due, self._warn)
        self._at(limit, self._expire)

    def _at(self, seconds: float, callback: Callable[[], None]) -> None:
        changes = self._changes
        wait = self._start + seconds - time.monotonic()
        self._reactor.after(wait, lambda: callback() if changes == self._changes else None)

    def _warn(self) -> None:
        assert self._early
        self._warned = True
        self._send(self._early.number, self._early.target)
