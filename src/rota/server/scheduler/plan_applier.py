"""Carries out a plan's starts and preemptions, against the runs as they are now."""

import logging
import time
from dataclasses import replace

from rota.model.errors import RotaError, Unavailable
from rota.model.runs import Ending, Hold
from rota.model.states import State
from rota.planner.snapshot import Preemption, Start
from rota.server.attempts.service import Attempts
from rota.server.core.live import LiveRuns
from rota.server.core.tasks import unexpected
from rota.server.quotas.pricing import Pricing
from rota.server.runs.arrays import Arrays
from rota.server.runs.stopping import fail, stop_attempt
from rota.server.runs.submit.admission import Admission

log = logging.getLogger(__name__)


class PlanApplier:
    def __init__(
        self, live: LiveRuns, admission: Admission, pricing: Pricing, arrays: Arrays, attempts: Attempts
    ) -> None:
        self._live, self._admission, self._pricing = live, admission, pricing
        self._arrays, self._attempts = arrays, attempts

    def start(self, start: Start) -> None:
        """Admit a run that the planner chose. An unexpected error fails that run alone."""
        try:
            self._start(start)
        except Unavailable:
            raise
        except Exception as error:
            self.fail(start.run_id, error)

    def fail(self, run_id: int, error: Exception) -> None:
        """Fail a run that cannot be planned or admitted, so that it does not keep the others waiting."""
        log.error("Run %s could not be scheduled", run_id, exc_info=error)
        if run := self._live.get(run_id):
            fail(self._live, self._arrays, run, unexpected(error))

    def _start(self, start: Start) -> None:
        """Check the rules and the credits again, and admit the run.

        Only the scheduler takes resources, so what was free is still free. Credits may have been spent.
        """
        run, now = self._live[start.run_id], time.time()
        try:
            granted = self._admission.recheck(run, now)
        except RotaError as refusal:
            self._live.update(replace(run, hold=Hold.RULES, reason=str(refusal).splitlines()[0]))
            return
        if granted != run.grant:  # it was planned for another length of time
            self._live.update(replace(run, grant=granted))
        elif price := self._pricing.price(run, start.shares, now):
            if run.progress:
                run = self._arrays.make_task(run, run.progress.unmade.first)
            self._attempts.admit(run, start.shares, price)

    def preempt(self, preemption: Preemption) -> None:
        victim = self._live.get(preemption.run_id)
        if victim and victim.attempt and not victim.attempt.stop:
            reason = f"Preempted, because run {preemption.for_run} needs what it had borrowed."
            stop_attempt(self._live, victim, Ending(State.PENDING, reason))
