"""The loop that applies the planner. It sleeps until something changes, and changes coalesce."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rota.control.arrays import Arrays
from rota.control.attempts import Attempts
from rota.control.deferrals import Deferrals
from rota.control.live import LiveRuns
from rota.control.pools import Pools
from rota.control.queue import Claim, Queue, claim_for
from rota.control.routing import Router
from rota.control.standing import Standings
from rota.control.stopping import stop_attempt
from rota.control.terms import Terms
from rota.model.runs import Ending, Run
from rota.model.states import Awaited, State
from rota.policy.planner import plan
from rota.policy.reasons import Forecast, Forecasts
from rota.policy.snapshot import Ask, Entry, Group, Plan, Preemption, Snapshot, Start

_REFRESH = 30  # estimates, standings and balances drift with the clock alone
_PATIENCE = 0.5


class Scheduler:
    def __init__(
        self,
        live: LiveRuns,
        queue: Queue,
        pools: Pools,
        terms: Terms,
        standings: Standings,
        arrays: Arrays,
        attempts: Attempts,
        router: Router,
    ) -> None:
        self._live, self._queue, self._pools, self._terms = live, queue, pools, terms
        self._standings, self._arrays, self._attempts = standings, arrays, attempts
        self._deferrals, self._router = Deferrals(live), router
        self._wake = asyncio.Event()
        self._settled = asyncio.Event()  # set when the pass that covers the latest change is done
        self._rules = 0  # counts changes that could make a plan in progress unsafe
        self._asks: dict[Claim, Ask] = {}  # as the latest plan weighed them
        self._forecasts = Forecasts(Snapshot((), (), ()), Plan(), 0)
        live.observe(lambda *_: self.wake())

    def wake(self) -> None:
        if not self._wake.is_set():
            self._settled = asyncio.Event()
            self._wake.set()

    def rules_changed(self) -> None:
        self._rules += 1
        self.wake()

    async def settled(self) -> None:
        """Wait, briefly, until the plan has seen every change, so that reasons are current."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                await self._settled.wait()

    def forecast(self, run: Run) -> Forecast | None:
        ask = self._weighed(run.id)
        return self._forecasts.of(run.id, ask) if ask else None

    async def run(self) -> None:
        while True:
            self._deferrals.release(now := time.time())
            settled = self._settled
            self._wake.clear()
            if self._queue:
                await self._pass(now)
            settled.set()
            due = min(self._terms.next_change(now), self._deferrals.next_due)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(due - time.time(), _REFRESH)):
                    await self._wake.wait()

    async def foresee(self, run: Run) -> Forecast:
        """What would become of a run that is not in the queue, were it to join the end."""
        now, claim, groups = time.time(), claim_for(run), self._queue.groups()
        groups[claim] = (*groups.get(claim, ()), Entry((run.id, 0), run.id, now))
        snapshot, asks = self._snapshot(groups, now)
        planned = await asyncio.to_thread(plan, snapshot, now)
        if any(start.run_id == run.id for start in planned.starts):
            return Forecast("There is room for it now.", now)
        return Forecasts(snapshot, planned, now).of(run.id, asks[claim]) or Forecast("It would wait.")

    def _snapshot(self, groups: Mapping[Claim, Sequence[Entry]], now: float) -> tuple[Snapshot, dict[Claim, Ask]]:
        asks, caps = self._terms.weigh(groups, now)
        snapshot = Snapshot(
            [state.site for state in self._pools],
            list(self._queue.holders.values()),
            [Group(asks[claim], entries) for claim, entries in groups.items()],
            caps | self._queue.array_caps,
            self._standings.at(now),
        )
        return snapshot, asks

    async def _pass(self, now: float) -> None:
        rules = self._rules
        snapshot, asks = self._snapshot(self._queue.groups(), now)
        planned = await asyncio.to_thread(plan, snapshot, now)
        if rules != self._rules:
            return
        self._asks, self._forecasts = asks, Forecasts(snapshot, planned, now)
        for start in planned.starts:
            self._start(start)
        for preemption in planned.preemptions:
            self._preempt(preemption)
        self._router.reroute(self._awaited, now)

    def _awaited(self, run_id: int) -> Awaited | None:
        forecast = self.forecast(self._live[run_id])
        return forecast.awaited if forecast else None

    def _weighed(self, run_id: int) -> Ask | None:
        claim = self._queue.claim_of(run_id)
        return self._asks.get(claim) if claim else None

    def _start(self, start: Start) -> None:
        # Only this loop takes resources, so what was free is still free. But the run may have left
        # the queue since the snapshot, and running work may have spent its payer's money.
        if self._weighed(start.run_id) != start.ask:
            return
        run = self._live[start.run_id]
        if price := self._terms.price(run, start.shares, time.time()):
            if run.progress:
                run = self._arrays.make_task(run, run.progress.unmade.first)
            self._attempts.admit(run, start.shares, price)

    def _preempt(self, preemption: Preemption) -> None:
        victim = self._live.get(preemption.run_id)
        if victim and victim.attempt and not victim.attempt.stop and self._queue.claim_of(preemption.for_run):
            reason = f"Preempted, because run {preemption.for_run} needs what it had borrowed."
            stop_attempt(self._live, victim, Ending(State.PENDING, reason))
