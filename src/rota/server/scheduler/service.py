"""The loop that runs the planner. It sleeps until something changes, and changes coalesce.

Finding why each run waits is most of a pass's cost. So for a short while after a full pass, passes find only starts. A
full one always follows, and comes at once when someone asks for reasons.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from rota.model.errors import Unavailable
from rota.model.runs import Run
from rota.model.states import Awaited
from rota.model.words import format_moment
from rota.planner.plan import plan
from rota.planner.reasons import Forecast, Forecasts
from rota.planner.snapshot import Ask, Entry, Group, Plan, Snapshot
from rota.server.core.live import LiveRuns
from rota.server.pools.registry import Pools
from rota.server.scheduler.deferrals import Deferrals
from rota.server.scheduler.fair_share import FairShareUsage
from rota.server.scheduler.plan_applier import PlanApplier
from rota.server.scheduler.queue import Claim, Queue, claim_for
from rota.server.scheduler.routing import Router
from rota.server.scheduler.snapshot_builder import SnapshotBuilder

_REFRESH = 30  # estimates, fair-share usage and balances drift with the clock alone
_REASONS_TIMEOUT = 0.5  # the longest that a caller waits for fresh reasons
_MAX_DELAY = 0.5  # the longest that a full pass is put off
_STARTS_ONLY_FACTOR = 30  # passes find only starts for this many times the last full one, up to _MAX_DELAY


class StartEstimates:
    """The forecasts of one plan, looked up by run."""

    def __init__(self, asks: Mapping[Claim, Ask], forecasts: Forecasts) -> None:
        """Hold a plan with what it was made from.

        `asks` has the ask that the plan was given for each claim.
        """
        self._asks, self._forecasts = asks, forecasts
        # Keyed by a claim's identity, since hashing one for each run would be most of a long listing.
        self._shared: dict[int, tuple[Claim, Forecast | None]] = {}

    def of(self, run_id: int, claim: Claim) -> Forecast | None:
        """Return a run's forecast, or None if the plan did not see its claim."""
        if self._forecasts.singles_out(run_id):
            return self._forecast(run_id, claim)
        if id(claim) not in self._shared:
            self._shared[id(claim)] = claim, self._forecast(run_id, claim)
        return self._shared[id(claim)][1]

    @property
    def turns(self) -> Mapping[int, int]:
        return self._forecasts.turns

    def _forecast(self, run_id: int, claim: Claim) -> Forecast | None:
        ask = self._asks.get(claim)
        return self._forecasts.of(run_id, ask) if ask else None


class Scheduler:
    def __init__(
        self,
        live: LiveRuns,
        queue: Queue,
        pools: Pools,
        snapshot_builder: SnapshotBuilder,
        fair_share: FairShareUsage,
        plan_applier: PlanApplier,
        router: Router,
    ) -> None:
        self._live, self._queue, self._pools, self._snapshot_builder = live, queue, pools, snapshot_builder
        self._fair_share, self._plan_applier = fair_share, plan_applier
        self._thread = ThreadPoolExecutor(1, "planner")  # its own, so that no hung look-up can stop scheduling
        self._deferrals, self._router = Deferrals(live), router
        self._wake = asyncio.Event()
        self._settled = asyncio.Event()  # set when the pass that covers the latest change is done
        self._rules_version = 0  # counts changes that could make a plan in progress unsafe
        self._estimates = StartEstimates({}, Forecasts(Snapshot((), (), ()), Plan(), 0))
        self._later: asyncio.TimerHandle | None = None  # set while a full pass is owed
        self._starts_only_until = 0.0
        self._reasons_wanted = False
        self._discarded = False  # the last plan was discarded, because the rules changed while it was made
        live.observe(self._on_change)

    def _on_change(self, before: Run | None, run: Run) -> None:
        """Wake the loop, but later for a new run behind its equals: it cannot start, so a burst is planned for once."""
        if before or not self._queue.is_behind_an_equal(run.id):
            self.wake()
        else:
            self._wake_later()

    def _wake_later(self) -> None:
        if not self._later:
            self._later = asyncio.get_running_loop().call_later(_MAX_DELAY, self.wake)

    def wake(self) -> None:
        if self._later:
            self._later.cancel()
            self._later = None
        if not self._wake.is_set():
            self._settled = asyncio.Event()
            self._wake.set()

    def rules_changed(self) -> None:
        self._rules_version += 1
        self._starts_only_until = 0
        self.wake()

    async def settled(self) -> None:
        """Wait, briefly, until the plan has seen every change, so that reasons are current."""
        if self._later or self._wake.is_set():
            self._reasons_wanted = True
            self.wake()
        with suppress(TimeoutError):
            async with asyncio.timeout(_REASONS_TIMEOUT):
                await self._settled.wait()

    def forecast(self, run: Run) -> Forecast | None:
        claim = self._queue.claim_of(run.id)
        return self._estimates.of(run.id, claim) if claim else None

    @property
    def turns(self) -> Mapping[int, int]:
        """The places of the first waiting runs in their pools' order, by run id."""
        return self._estimates.turns

    async def run(self) -> None:
        while True:
            self._deferrals.release(now := time.time())
            settled = self._settled
            self._wake.clear()
            starts_only = _loop_time() < self._starts_only_until and not self._reasons_wanted
            self._reasons_wanted = False
            if self._queue:
                try:
                    await self._pass(now, starts_only)
                except Unavailable:
                    raise
                except Exception:
                    if not self._fail_unplannable(now):
                        raise
            self._router.recall(now)
            self._router.spills.review(self._awaited, now)
            settled.set()
            due = min(
                self._snapshot_builder.next_change(now), self._deferrals.next_due, self._router.spills.next_due(now)
            )
            with suppress(TimeoutError):
                async with asyncio.timeout(min(due - time.time(), _REFRESH)):
                    await self._wake.wait()

    async def estimate(self, run: Run) -> Forecast:
        """Forecast what would become of a run that has not been submitted, if it were now."""
        if run.request.hold:
            return Forecast("It would be held until it is released.", awaited=Awaited.OWNER)
        if run.awaiting:
            return Forecast("It would first wait for the runs that it depends on.", awaited=Awaited.DEPENDENCY)
        forecast = await self._estimate_at_the_back(run)
        if (begin := run.request.begin) and forecast.start and begin > forecast.start:
            return Forecast(f"It may not begin until {format_moment(begin)}.", begin, Awaited.BEGIN)
        return forecast

    async def _estimate_at_the_back(self, run: Run) -> Forecast:
        now, claim, groups = time.time(), claim_for(run), self._queue.groups()
        groups[claim] = (*groups.get(claim, ()), Entry((run.id, 0), run.id, now))
        snapshot, asks = self._snapshot(groups, now)
        planned = await asyncio.to_thread(plan, snapshot, now)
        if any(start.run_id == run.id for start in planned.starts):
            return Forecast("There is room for it now.", now)
        return Forecasts(snapshot, planned, now).of(run.id, asks[claim]) or Forecast("It would wait.")

    def _snapshot(self, groups: Mapping[Claim, Sequence[Entry]], now: float) -> tuple[Snapshot, dict[Claim, Ask]]:
        asks, caps = self._snapshot_builder.asks_and_caps(groups, now)
        snapshot = Snapshot(
            [state.snapshot for state in self._pools],
            list(self._queue.holders.values()),
            [Group(asks[claim], entries) for claim, entries in groups.items()],
            caps | self._queue.array_caps,
            self._fair_share.at(now),
        )
        return snapshot, asks

    async def _pass(self, now: float, starts_only: bool) -> None:
        rules, began, starts_only = self._rules_version, _loop_time(), starts_only or self._discarded
        if starts_only:
            self._wake_later()
        snapshot, asks = self._snapshot(self._queue.groups(), now)
        planning = partial(plan, snapshot, now, starts_only=starts_only)
        if self._discarded:
            # Plan on the loop, where nothing can change meanwhile, so that a stream of changes cannot stop all starts.
            planned = planning()
        else:
            planned = await asyncio.get_running_loop().run_in_executor(self._thread, planning)
        self._discarded = rules != self._rules_version
        if self._discarded:
            return
        if not starts_only:
            self._estimates = StartEstimates(asks, Forecasts(snapshot, planned, now))
            self._starts_only_until = _loop_time() + min(_STARTS_ONLY_FACTOR * (_loop_time() - began), _MAX_DELAY)
        for start in planned.starts:
            # Since the snapshot, the run may have left the queue or been changed.
            if (claim := self._queue.claim_of(start.run_id)) and asks.get(claim) == start.ask:
                self._plan_applier.start(start)
        for preemption in planned.preemptions:
            if self._queue.claim_of(preemption.for_run):
                self._plan_applier.preempt(preemption)
        if not starts_only:
            self._router.reroute(self._awaited, now)

    def _fail_unplannable(self, now: float) -> bool:
        """After an error in a pass, fail the runs that cause one even when planned alone. Tell whether any did."""
        plan(self._snapshot({}, now)[0], now)  # if this raises, no waiting run is to blame
        found = False
        for claim, entries in self._queue.groups().items():
            try:
                plan(self._snapshot({claim: entries[:1]}, now)[0], now)
            except Exception as error:
                found = True
                for entry in entries:
                    self._plan_applier.fail(entry.run_id, error)
        return found

    def _awaited(self, run_id: int) -> Awaited | None:
        forecast = self.forecast(self._live[run_id])
        return forecast.awaited if forecast else None


def _loop_time() -> float:
    return asyncio.get_running_loop().time()
