"""Watches an attempt's memory, and reports the processes that are killed for it."""

from __future__ import annotations

import os
import time
from typing import Callable

from rota.node import processes
from rota.node.isolation import cgroups
from rota.node.job.job import Job
from rota.node.reactor import Reactor
from rota.node.spool import Spec
from rota.node.steps.table import Kills
from rota.slurm_syntax.logs import oom_killed

_POLL_EVERY = 0.25
_SETTLED_AFTER, _POLL_EVERY_SETTLED = 10, 1  # unless polling is what enforces the limit


class MemoryWatch:
    def __init__(self, reactor: Reactor, spec: Spec, job: Job, say: Callable[[bytes], None]) -> None:
        self._reactor, self._spec, self._job, self._say = reactor, spec, job, say
        self.kills = Kills(job.cgroup, self._report_step)
        self.reported = 0  # how many kills the log has been told of
        self._slurm_cgroup = cgroups.of_slurm_script(
            os.fsdecode(processes.read(os.getpid(), "cgroup")) if job.under_slurm else ""
        )

    def watch(self, caught: Callable[[], None], killed: Callable[[], None]) -> None:
        """Sample the job's memory from now on, and enforce its limit where no cgroup does.

        `caught` is called just before this kills the job, and `killed` when the job has outlived a kill by the kernel.
        """
        settled_at = time.monotonic() + _SETTLED_AFTER

        def poll() -> None:
            self._job.sample_memory()
            if self._job.needs_watching and self._job.over_memory():
                caught()
                self._job.kill()
            if self._unreported() > 0:
                self._reactor.after(_POLL_EVERY, killed)  # time for a step or the job to fail of it, and say so itself
            often = self._job.needs_watching or time.monotonic() < settled_at
            self._reactor.after(_POLL_EVERY if often else _POLL_EVERY_SETTLED, poll)

        self._reactor.after(_POLL_EVERY, poll)

    def report(self) -> None:
        """Write a line in the log if there are new kills that no failed step accounts for."""
        if (new := self._unreported()) > 0:
            self.reported += new
            limit = f"{self._spec.memory >> 20}M" if self._spec.memory else "its limit"
            text = f"Out of memory: the kernel killed {new} of this run's processes at {limit}. Raise it with --memory."
            self._say(f"rota: {text}\n".encode())

    def _unreported(self) -> int:
        return self.kills.outside_steps + self._slurm_cgroup.oom_kills() - self.reported

    def ended_the_job(self) -> bool:
        """Return whether an out-of-memory kill is what ended the job.

        A script sees a step fail, and someone at a terminal sees what is killed. Either may go on and succeed.
        """
        if self._job.exit_code:
            return self._job.was_oom_killed()
        return self._spec.attachment != "terminal" and self.kills.outside_steps > 0

    def report_to_slurm_script(self, kills: int) -> None:
        """Write Slurm's oom-kill line for kills outside any step. Only a Slurm script gets it."""
        if kills and self._spec.files:
            self._report_step("batch", kills)

    def _report_step(self, step: int | str, kills: int) -> None:
        self._say(oom_killed(f"{self._spec.name.partition('.')[0]}.{step}", kills))
