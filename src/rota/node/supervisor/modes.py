"""Pauses a reservation's processes, or ends them all, while its instance stays held."""

from __future__ import annotations

import signal
import time
from typing import Callable

from rota.node import processes
from rota.node.job.job import Job
from rota.node.reactor import Reactor

RUNNING, PAUSED, VACANT = "running", "paused", "vacant"

_POLL_EVERY = 0.05
_MOST_ROUNDS = 100


class Modes:
    """Moves the job between running, paused and vacant (no processes), and calls `reached` with each mode."""

    def __init__(self, reactor: Reactor, job: Job, grace: float, reached: Callable[[str], None]) -> None:
        self._reactor, self._job, self._grace, self._reached = reactor, job, grace, reached
        self._wanted = RUNNING
        self._paused: list[int] = []  # parents first; not those that their owner had suspended
        self._vacating = False

    def set(self, mode: str) -> None:
        """Begin the change to a mode. Asking for the same one again does no harm."""
        self._wanted = mode
        if self._vacating:
            return
        if mode == PAUSED:
            self._pause()
        else:
            # A shell that woke before its child would find that stopped, and put it in the background.
            processes.send(reversed(self._paused), signal.SIGCONT)
            self._paused = []
        if mode == VACANT:
            self._vacating = True
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
                processes.send(self._job.pids(), number)
            self._wait_until_vacant(time.monotonic() + self._grace)
        else:
            self._reached(mode)

    def _pause(self) -> None:
        """Stop every process, repeating until no new one is found: a process may fork just before it is stopped."""
        seen = set(self._paused)
        for _ in range(_MOST_ROUNDS):
            if not (new := [pid for pid in self._job.pids() if pid not in seen]):
                return
            seen.update(new)
            awake = [pid for pid in new if processes.stat(pid)[:1] != [b"T"]]
            processes.send(awake, signal.SIGSTOP)
            self._paused += awake

    def _wait_until_vacant(self, kill_at: float) -> None:
        if left := self._job.pids():
            if time.monotonic() >= kill_at:
                processes.send(left, signal.SIGKILL)
            self._reactor.after(_POLL_EVERY, lambda: self._wait_until_vacant(kill_at))
            return
        self._vacating = False
        if self._wanted == VACANT:
            self._reached(VACANT)
        else:
            self.set(self._wanted)
