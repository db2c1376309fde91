"""An attempt's time limit, which may be moved, and the signal that warns of it."""

from __future__ import annotations

import time
from typing import Callable

from rota.node.reactor import Reactor
from rota.node.spool import EarlySignal

# A warning that is due before the start waits at most this long, so that the job can set its trap.
_TIME_TO_PREPARE = 30
_SHORTEST_WAIT = 0.1


class Deadline:
    """Calls `send` with the early signal when that is due, and `expire` at the time limit."""

    def __init__(
        self,
        reactor: Reactor,
        early: EarlySignal | None,
        send: Callable[[int, str], None],
        expire: Callable[[], None],
        held_up: Callable[[], float] = lambda: 0,
    ) -> None:
        """Set up the timers of the time limit and its early signal.

        `held_up` returns the seconds for which Rota has kept the job waiting. They do not count toward the limit.
        """
        self._held_up = held_up
        self._reactor, self._early, self._send, self._expire = reactor, early, send, expire
        self._start = time.monotonic()
        self._changes = 0
        self._warned = False

    def set(self, limit: float | None) -> None:
        """Set the limit, in seconds from the start.

        A job that has been warned is warned again if the limit moves far enough.
        """
        self._changes += 1
        if not limit:
            return
        if self._early:
            due = limit - self._early.seconds if limit > self._early.seconds else min(limit / 2, _TIME_TO_PREPARE)
            if not self._warned or due > self._elapsed():
                self._at(due, self._warn)
        self._at(limit, self._expire)

    def _at(self, seconds: float, callback: Callable[[], None]) -> None:
        changes = self._changes

        def check() -> None:
            if changes != self._changes:
                return
            if (left := seconds - self._elapsed()) > 0:
                self._reactor.after(max(left, _SHORTEST_WAIT), check)
            else:
                callback()

        self._reactor.after(seconds - self._elapsed(), check)

    def _elapsed(self) -> float:
        return time.monotonic() - self._start - self._held_up()

    def _warn(self) -> None:
        assert self._early
        self._warned = True
        self._send(self._early.number, self._early.target)
