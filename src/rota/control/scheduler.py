"""The loop that applies the planner. It sleeps until something changes, and changes coalesce."""

import asyncio
import time
from contextlib import suppress

from rota.control.arrays import Arrays
from rota.control.attempts import Attempts
from rota.control.live import LiveRuns
from rota.control.pools import Pools
from rota.control.queue import Queue
from rota.model.runs import Run
from rota.policy.planner import plan
from rota.policy.reasons import Forecast, Forecasts
from rota.policy.snapshot import Plan, Snapshot

_REFRESH = 30  # estimates drift with the clock alone
_PATIENCE = 0.5


class Scheduler:
    def __init__(self, live: LiveRuns, queue: Queue, pools: Pools, arrays: Arrays, attempts: Attempts) -> None:
        self._live, self._queue, self._pools = live, queue, pools
        self._arrays, self._attempts = arrays, attempts
        self._wake = asyncio.Event()
        self._settled = asyncio.Event()  # set when the pass that covers the latest change is done
        self._rules = 0  # counts changes that could make a plan in progress unsafe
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
        ask = self._queue.ask_of(run.id)
        return self._forecasts.of(run.id, ask) if ask else None

    async def run(self) -> None:
        while True:
            settled = self._settled
            self._wake.clear()
            if self._queue:
                await self._pass()
            settled.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_REFRESH):
                    await self._wake.wait()

    async def _pass(self) -> None:
        snapshot, rules, now = self._snapshot(), self._rules, time.time()
        planned = await asyncio.to_thread(plan, snapshot, now)
        if rules != self._rules:
            return
        self._forecasts = Forecasts(snapshot, planned, now)
        # Only this loop takes resources, so what was free is still free. But a run may have left the queue.
        for start in planned.starts:
            if self._queue.ask_of(start.run_id) == start.ask:
                run = self._live[start.run_id]
                if run.progress:
                    run = self._arrays.make_task(run, run.progress.unmade.first)
                self._attempts.admit(run, start.shares)

    def _snapshot(self) -> Snapshot:
        queue = self._queue
        sites = [state.site for state in self._pools]
        return Snapshot(sites, list(queue.holders.values()), queue.groups(), dict(queue.array_caps))
