"""Whether an attempt has run out of memory, and the lines that Slurm would put in its log for that."""

from __future__ import annotations

from typing import Callable

from rota.dialect.logs import oom_killed
from rota.supervisor.job import Job
from rota.supervisor.reactor import Reactor
from rota.supervisor.spool import Spec
from rota.supervisor.steps.memory import Kills

_LOOK_EVERY = 0.25


class Overruns:
    def __init__(self, reactor: Reactor, spec: Spec, job: Job, say: Callable[[bytes], None]) -> None:
        self._reactor, self._spec, self._job, self._say = reactor, spec, job, say
        self.kills = Kills(job.cgroup, self._tell_of_step)

    def watch(self, caught: Callable[[], None]) -> None:
        """Where no cgroup holds the job to its memory, this does. `caught` is called just before it is killed."""

        def look() -> None:
            if self._job.over_memory():
                caught()
                self._job.kill()
            self._reactor.after(_LOOK_EVERY, look)

        if self._job.needs_watching:
            self._reactor.after(_LOOK_EVERY, look)

    def ended_it(self) -> bool:
        """A script hears of a step's failure, and someone at a terminal sees what is killed. Either may go on."""
        if self._job.exit_code:
            return self._job.was_oom_killed()
        return self._spec.attachment != "terminal" and self.kills.outside_steps > 0

    def tell(self, kills: int) -> None:
        """Of those outside its steps. Only a Slurm script is told."""
        if kills and self._spec.files:
            self._tell_of_step("batch", kills)

    def _tell_of_step(self, step: int | str, kills: int) -> None:
        self._say(oom_killed(f"{self._spec.environment.get('SLURM_JOB_ID', '')}.{step}", kills))
