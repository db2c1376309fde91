"""Keeps the holds of runs that state no time an hour ahead, and stops them when the money ends."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from rota.control.attempts import Attempts
from rota.control.ledger import Ledger
from rota.control.live import LiveRuns
from rota.control.stopping import stop_attempt
from rota.model.runs import Attempt, AttemptId, Ending, Run
from rota.model.states import State
from rota.model.words import format_duration
from rota.policy.credits import HOUR, cost, cost_so_far

_TOP_UP_EVERY = 600
_WARNING = 900  # how long before the money ends its owner is told
_LOOK_EVERY = 60


class Metering:
    def __init__(self, live: LiveRuns, ledger: Ledger, attempts: Attempts) -> None:
        self._live, self._ledger, self._attempts = live, ledger, attempts
        self._rolling: set[int] = set()
        self._warned: set[AttemptId] = set()
        self._wake = asyncio.Event()
        live.observe(self._on_change)

    def wake(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            now = time.time()
            lefts = [self._review(self._live[run_id], now) for run_id in sorted(self._rolling)]
            pauses = [left - _WARNING if left > _WARNING else left for left in lefts if left is not None]
            with suppress(TimeoutError):
                async with asyncio.timeout(min([_LOOK_EVERY, *pauses]) + 0.01):
                    await self._wake.wait()

    def _on_change(self, _: Run | None, run: Run) -> None:
        attempt = run.attempt
        if attempt and attempt.rate and attempt.started_at and not attempt.stop and not run.request.time:
            if run.id not in self._rolling:
                self._rolling.add(run.id)
                self.wake()
        elif run.id in self._rolling:
            self._rolling.discard(run.id)
            self._warned.discard(run.attempts[-1].id)
            self._attempts.warnings.pop(run.id, None)

    def _review(self, run: Run, now: float) -> float | None:
        """For how many more seconds the run is paid. None if money will not stop it."""
        attempt = run.attempts[-1]
        balances = {scope: self._ledger.available(scope, now) for scope in run.grant.payers}
        budgets = {scope: balance for scope, balance in balances.items() if balance is not None}
        self._attempts.warnings.pop(run.id, None)
        if not budgets:
            return None
        poorest = min(budgets, key=budgets.__getitem__)
        attempt = self._top_up(run, attempt, budgets[poorest], now)
        left = (attempt.held - cost_so_far(attempt, now)) * HOUR / attempt.rate
        if left <= 0:
            reason = f"The credits of {poorest} ran out. `rota credits` shows them, and an admin can grant more."
            stop_attempt(self._live, self._live[run.id], Ending(State.OUT_OF_CREDITS, reason))
            return None
        if left <= _WARNING and not _ends_within(run, attempt, now + left):
            self._warn(attempt, f"The credits of {poorest} end in {format_duration(left, 1)}, and this run with them.")
        return left

    def _top_up(self, run: Run, attempt: Attempt, available: int, now: float) -> Attempt:
        used = cost_so_far(attempt, now)
        if attempt.held - used > cost(attempt.rate, HOUR - _TOP_UP_EVERY) or available <= 0:
            return attempt
        attempt = replace(attempt, held=min(max(attempt.held, used) + available, used + attempt.rate))
        self._live.update(run.with_attempt(attempt))
        return attempt

    def _warn(self, attempt: Attempt, warning: str) -> None:
        self._attempts.warnings[attempt.id.run] = warning
        if attempt.id not in self._warned:
            self._warned.add(attempt.id)
            self._attempts.notify(attempt.id, warning)


def _ends_within(run: Run, attempt: Attempt, until: float) -> bool:
    """Whether max_runtime will end it first."""
    return bool(run.grant.time and attempt.started_at and attempt.started_at + run.grant.time <= until)
