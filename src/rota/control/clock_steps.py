"""Keeps a step of the wall clock from being taken for time that running work has used."""

import time
from dataclasses import replace

from rota.control.live import LiveRuns
from rota.model.runs import Run

_LEAST_STEP = 2  # a smaller one may be only a delay between reading the two clocks
_LATEST_NEWS = 60  # of a start


class ClockSteps:
    """Moves the start of each priced attempt with the clock, as its supervisor does when it ends.

    Only a start that was heard of as it happened is known to go by this clock. For any other, the step may be what
    puts the clock right. Slurm's own jobs and rented machines keep their starts too, since those are the times by which
    Slurm's accounts and the leases know them.
    """

    def __init__(self, live: LiveRuns) -> None:
        self._live = live
        self._boots: dict[int, float] = {}  # by run: when the machine booted, by the clock that its start goes by
        self._agreed: float | None = None  # a time of boot that all those are known to be near
        live.observe(self._on_change)

    def follow(self) -> float:
        """Gives the time now, with which every start then agrees."""
        now, boot = _clocks()
        if self._agrees(boot):
            return now
        self._agreed = boot
        for run_id, earlier in list(self._boots.items()):
            run, step = self._live[run_id], boot - earlier
            if abs(step) > _LEAST_STEP and (attempt := run.attempt) and attempt.started_at:
                self._boots[run_id] = boot
                self._live.update(run.with_attempt(replace(attempt, started_at=attempt.started_at + step)))
        return now

    def _agrees(self, boot: float) -> bool:
        return self._agreed is not None and abs(boot - self._agreed) < _LEAST_STEP / 2

    def _on_change(self, before: Run | None, run: Run) -> None:
        attempt = run.attempt
        if not (attempt and attempt.rate and attempt.started_at) or attempt.billed_from or run.slurm_job:
            self._boots.pop(run.id, None)
        elif not (before and before.attempt and before.attempt.started_at):
            now, boot = _clocks()
            if abs(now - attempt.started_at) < _LATEST_NEWS:
                self._boots[run.id] = boot
                if not self._agrees(boot):
                    self._agreed = None


def _clocks() -> tuple[float, float]:
    """Now, and when the machine booted. Only setting the clock moves the second: a suspend does not."""
    now = time.time()
    return now, now - time.clock_gettime(time.CLOCK_BOOTTIME)
