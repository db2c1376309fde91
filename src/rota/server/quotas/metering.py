"""Meters running work: tops up holds, stops runs whose credits have run out, and repays overdrafts each month.

A priced run that states no time has a *rolling hold*, which is kept up to an hour ahead of what it has used.
"""

import asyncio
import heapq
import time
from contextlib import suppress
from dataclasses import replace

from rota.model.limits import Scope
from rota.model.notifications import Event
from rota.model.runs import Attempt, Ending, Run
from rota.model.states import State
from rota.model.words import format_duration
from rota.server.attempts.service import Attempts
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.quotas.credits import HOUR, cost, cost_so_far, more_for, rolling_hold
from rota.server.quotas.ledger import Ledger
from rota.server.runs.stopping import stop_attempt

_TOP_UP_EVERY = 600
_WARNING = 900  # how long before the money ends its owner is told
_REVIEW_EVERY = 60
_LEAST_STEP = 2  # seconds; a smaller clock step may be only a delay between reading the two clocks
_MAX_REPORT_DELAY = 60  # a start that is reported later than this is not moved


class Metering:
    def __init__(self, live: LiveRuns, ledger: Ledger, attempts: Attempts, hooks: Hooks) -> None:
        self._hooks = hooks
        self._live, self._ledger, self._attempts = live, ledger, attempts
        self._steps = ClockSteps(live)
        self._rolling: set[int] = set()  # the runs that have a rolling hold
        self._due: list[tuple[float, int]] = []  # a heap of runs to review before the next review of them all
        self._next_review = 0.0  # this and the times in `_due` are by the loop's clock
        self._wake = asyncio.Event()
        live.observe(self._on_change)

    def wake(self) -> None:
        """Review every run, since a budget may have changed."""
        self._next_review = 0
        self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            now, loop_time = self._steps.follow(), asyncio.get_running_loop().time()
            if loop_time >= self._next_review:
                self._next_review = loop_time + _REVIEW_EVERY
                self._ledger.repay_overdrafts(now)
                self._due = [(0, run_id) for run_id in sorted(self._rolling)]
            self._review_due(now, loop_time)
            with suppress(TimeoutError):
                async with asyncio.timeout_at((self._due[0][0] if self._due else self._next_review) + 0.01):
                    await self._wake.wait()

    def _review_due(self, now: float, loop_time: float) -> None:
        while self._due and self._due[0][0] <= loop_time:
            _, run_id = heapq.heappop(self._due)
            if run_id in self._rolling and (left := self._review(self._live[run_id], now)) is not None:
                pause = left - _WARNING if left > _WARNING else left
                if (due := loop_time + max(pause, 0.001)) < self._next_review:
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
            self._clear_warning(run.attempts[-1])

    def _review(self, run: Run, now: float) -> float | None:
        """Top up, warn or stop a run.

        Return for how many more seconds it is paid, or None if credits will not stop it.
        """
        balances = {scope: self._ledger.available(scope, now) for scope in run.grant.payers}
        budgets = {scope: balance for scope, balance in balances.items() if balance is not None}
        attempt = self._top_up(run, min(budgets.values(), default=None), now)
        if not budgets or (run.grant.time and attempt.held >= cost(attempt.rate, run.grant.time)):
            self._clear_warning(attempt)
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
            self._clear_warning(attempt)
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
            for warn in self._hooks.on_warning:
                warn(self._live[attempt.id.run], Event.CREDIT, advice)
        self._attempts.warnings[attempt.id.run] = warning

    def _clear_warning(self, attempt: Attempt) -> None:
        self._attempts.warnings.pop(attempt.id.run, None)


class ClockSteps:
    """Keeps a step of the wall clock from being charged as time that running work has used.

    It moves the start of each priced attempt with the clock, as its supervisor does when it ends.

    Only a start that was reported as it happened is known to go by this clock. For any other, the step may be what puts
    the clock right. Slurm's own jobs and rented machines keep their starts too, since those are the times by which
    Slurm's accounts and the leases know them.
    """

    def __init__(self, live: LiveRuns) -> None:
        self._live = live
        self._boots: dict[int, float] = {}  # by run: when the machine booted, by the clock that its start goes by
        self._agreed: float | None = None  # a boot time that all of `_boots` are known to be near
        live.observe(self._on_change)

    def follow(self) -> float:
        """Move the starts by any step of the clock, and return the time now."""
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
            if abs(now - attempt.started_at) < _MAX_REPORT_DELAY:
                self._boots[run.id] = boot
                if not self._agrees(boot):
                    self._agreed = None


def _clocks() -> tuple[float, float]:
    """Return the time now, and the time of boot. Only setting the clock moves the second: a suspend does not."""
    now = time.time()
    return now, now - time.clock_gettime(time.CLOCK_BOOTTIME)
