"""What time does to money: rolling holds move ahead, runs stop when it ends, and new months repay overdrafts."""

import asyncio
import heapq
from contextlib import suppress
from dataclasses import replace

from rota.control.attempts import Attempts
from rota.control.clock_steps import ClockSteps
from rota.control.ledger import Ledger
from rota.control.live import LiveRuns
from rota.control.notifications import Notifications
from rota.control.stopping import stop_attempt
from rota.model.limits import Scope
from rota.model.notifications import Event
from rota.model.runs import Attempt, Ending, Run
from rota.model.states import State
from rota.model.words import format_duration
from rota.policy.credits import HOUR, cost, cost_so_far, more_for, rolling_hold

_TOP_UP_EVERY = 600
_WARNING = 900  # how long before the money ends its owner is told
_LOOK_EVERY = 60


class Metering:
    def __init__(self, live: LiveRuns, ledger: Ledger, attempts: Attempts, notifications: Notifications) -> None:
        self._notifications = notifications
        self._live, self._ledger, self._attempts = live, ledger, attempts
        self._steps = ClockSteps(live)
        self._rolling: set[int] = set()
        self._due: list[tuple[float, int]] = []  # a heap of runs to review before the next look at them all
        self._next_look = 0.0  # both are by the loop's clock
        self._wake = asyncio.Event()
        live.observe(self._on_change)

    def wake(self) -> None:
        """Review every run, since a budget may have changed."""
        self._next_look = 0
        self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            now, ticks = self._steps.follow(), asyncio.get_running_loop().time()
            if ticks >= self._next_look:
                self._next_look = ticks + _LOOK_EVERY
                self._ledger.repay_overdrafts(now)
                self._due = [(0, run_id) for run_id in sorted(self._rolling)]
            self._review_due(now, ticks)
            with suppress(TimeoutError):
                async with asyncio.timeout_at((self._due[0][0] if self._due else self._next_look) + 0.01):
                    await self._wake.wait()

    def _review_due(self, now: float, ticks: float) -> None:
        while self._due and self._due[0][0] <= ticks:
            _, run_id = heapq.heappop(self._due)
            if run_id in self._rolling and (left := self._review(self._live[run_id], now)) is not None:
                pause = left - _WARNING if left > _WARNING else left
                if (due := ticks + max(pause, 0.001)) < self._next_look:
                    heapq.heappush(self._due, (due, run_id))

    def _on_change(self, _: Run | None, run: Run) -> None:
        attempt = run.attempt
        if attempt and attempt.rate and attempt.charged_from and not attempt.stop and not run.request.time:
            if run.id not in self._rolling:
                self._rolling.add(run.id)
                heapq.heappush(self._due, (0, run.id))
                self._wake.set()
        elif run.id in self._rolling:
            self._rolling.discard(run.id)
            self._reassure(run.attempts[-1])

    def _review(self, run: Run, now: float) -> float | None:
        """For how many more seconds the run is paid. None if money will not stop it."""
        balances = {scope: self._ledger.available(scope, now) for scope in run.grant.payers}
        budgets = {scope: balance for scope, balance in balances.items() if balance is not None}
        attempt = self._top_up(run, min(budgets.values(), default=None), now)
        if not budgets or (run.grant.time and attempt.held >= cost(attempt.rate, run.grant.time)):
            self._reassure(attempt)
            return None
        poorest = min(budgets, key=budgets.__getitem__)
        left = (attempt.held - cost_so_far(attempt, now)) * HOUR / attempt.rate
        if left <= 0:
            reason = f"The credits of {poorest} ran out. Ask an admin for {more_for(poorest)}."
            stop_attempt(self._live, self._live[run.id], Ending(State.OUT_OF_CREDITS, reason))
            return None
        if left <= _WARNING:
            self._warn(attempt, poorest, left)
        else:
            self._reassure(attempt)
        return left

    def _top_up(self, run: Run, available: int | None, now: float) -> Attempt:
        attempt = run.attempts[-1]
        used, wanted = cost_so_far(attempt, now), rolling_hold(attempt, run.grant.time, now)
        held = wanted if available is None else min(wanted, max(attempt.held, used) + available)
        if held > attempt.held and attempt.held - used <= cost(attempt.rate, HOUR - _TOP_UP_EVERY):
            attempt = replace(attempt, held=held)
            self._live.update(run.with_attempt(attempt))
        return attempt

    def _warn(self, attempt: Attempt, payer: Scope, left: float) -> None:
        warning = f"The credits of {payer} end in {format_duration(left, 2)}, and this run with them."
        if attempt.id.run not in self._attempts.warnings:
            advice = f"{warning} Ask an admin for {more_for(payer)}."
            self._attempts.notify(attempt.id, advice)
            self._notifications.warn(self._live[attempt.id.run], Event.CREDIT, advice)
        self._attempts.warnings[attempt.id.run] = warning

    def _reassure(self, attempt: Attempt) -> None:
        self._attempts.warnings.pop(attempt.id.run, None)
