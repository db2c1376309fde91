"""Counts what a job's processes do, so that the server can tell work from a connection that is merely open."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Callable

from rota.node import processes
from rota.node.gpus.vendor import VENDOR
from rota.node.job.job import Job
from rota.node.reactor import Reactor
from rota.node.spool import Counters, Spec

_TICKS = os.sysconf("SC_CLK_TCK")
_FIRST_WHEN_INTERACTIVE = 0.5  # the server then says how often it wants them


class Activity:
    """Samples the job's CPU time, I/O, memory and keystrokes at intervals, and publishes them as `Counters`."""

    def __init__(self, reactor: Reactor, spec: Spec, job: Job, publish: Callable[[Counters], None]) -> None:
        self._reactor, self._spec, self._job, self._publish = reactor, spec, job, publish
        self._start, self._every = time.monotonic(), spec.sample_every
        self._interval_changes = self._keystrokes = self._io = self._io_of_live_processes = 0
        interactive = not spec.command or spec.attachment == "terminal"
        if not spec.rank:
            self._after(_FIRST_WHEN_INTERACTIVE if interactive else self._every)

    def typed(self) -> None:
        """Count one input to any of the job's terminals."""
        self._keystrokes += 1

    def pace(self, seconds: float | None) -> None:
        """Set the interval between samples. It is never longer than the spec's."""
        self._every = min(seconds or self._spec.sample_every, self._spec.sample_every)
        self._interval_changes += 1
        self._after(self._every)

    def _after(self, seconds: float) -> None:
        changes = self._interval_changes
        self._reactor.after(seconds, lambda: self._sample() if changes == self._interval_changes else None)

    def _sample(self) -> None:
        self._after(self._every)
        pids = self._job.pids()
        # A process's counts pass to the parent that reaps it, so the sum falls only when the supervisor reaps one.
        counted = [*pids, self._job.init.pid] if self._job.init else pids
        io = sum(map(_io_bytes, counted))
        self._io += max(io - self._io_of_live_processes, 0)
        self._io_of_live_processes = io
        self._publish(
            Counters(
                seconds=round(time.monotonic() - self._start, 3),
                cpu_seconds=round(self._job.cpu_seconds + sum(map(_cpu_seconds, counted)), 3),
                io_bytes=self._io,
                keystrokes=self._keystrokes,
                memory=self._job.memory_now(pids),
                gpu_open=VENDOR.is_installed() and any(map(_has_gpu_open, pids)),
                # Slurm's steps, and those on other nodes, are not below this process.
                partial=len(self._spec.nodes) != 1 and "srun" in map(processes.command, pids),
            )
        )


def _cpu_seconds(pid: int) -> float:
    return sum(map(int, processes.stat(pid)[11:15])) / _TICKS


def _io_bytes(pid: int) -> int:
    """Return the bytes that a process read from a disk, and wrote anywhere.

    Other reads are left out, since `top` makes many.
    """
    words = processes.read(pid, "io").split()
    counts = dict(zip(words[::2], words[1::2]))
    return int(counts.get(b"read_bytes:", 0)) + int(counts.get(b"wchar:", 0))


def _has_gpu_open(pid: int) -> bool:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if VENDOR.is_device_file(os.readlink(f"/proc/{pid}/fd/{fd}")):
                    return True
    return False
