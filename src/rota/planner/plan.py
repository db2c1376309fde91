"""The planner: a snapshot and the time go in; starts, preemptions, and why the rest wait, come out.

It takes each pool's entitled runs in order. A run starts if it fits for its whole time, or preempts borrowers if only
they keep it from fitting. If not, it is promised the earliest start that is left, and later runs must fit around that
promise. The backfill setting says only which runs get a promise. Preemptible runs come last, and borrow what is still
idle.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from rota.model.limits import Scope
from rota.model.nodes import Shape, Share
from rota.model.pools import Backfill
from rota.planner.fit import ENDLESS, Candidate, FreeCapacity, Placement, vacant_placements
from rota.planner.order import MergedQueue, ranking_for
from rota.planner.preemption import Preemptor
from rota.planner.snapshot import (
    Amount,
    Ask,
    Cap,
    Entry,
    Group,
    Holder,
    Obstacle,
    Plan,
    PoolSnapshot,
    Snapshot,
    Start,
    Wait,
)

_BUSY = Wait(Obstacle.BUSY)
_UNUSABLE = Wait(Obstacle.UNUSABLE)
_Placer = Callable[[Ask, Entry], Wait | None]
_Counts = dict[tuple[Scope, str], Amount]


def plan(snapshot: Snapshot, now: float, *, starts_only: bool = False) -> Plan:
    """Decide which waiting runs start now, which borrowers are preempted, and why the others wait.

    With `starts_only` the starts and preemptions are the same, but a waiting run may get no reason.
    """
    result = Plan()
    counter = CapCounter(snapshot.caps, snapshot.holders)
    for pool_snapshot in snapshot.pools:
        name = pool_snapshot.pool.name
        if groups := [group for group in snapshot.queue if group.ask.pool == name]:
            _PoolPass(pool_snapshot, snapshot, counter, result, now).run(groups, starts_only)
            counter.forget_promises()
    return result


class CapCounter:
    """Counts what each scope holds and has been promised against its caps, through one pass."""

    def __init__(self, caps: Mapping[Scope, Sequence[Cap]], holders: Iterable[Holder]) -> None:
        self._caps = caps
        self._held: _Counts = {}
        self._promised: _Counts = {}
        self._dated: _Counts = {}  # the part of what is promised that has a start time
        self._first_dated: dict[tuple[Scope, str], int] = {}
        if caps:
            for holder in holders:
                self.hold(holder.ask)
            # A cap on credits already has the holders' part taken off.
            self._held = {(scope, key): held for (scope, key), held in self._held.items() if key != "credits"}

    def held(self, cap: Cap) -> Amount:
        return self._held.get((cap.scope, cap.key), 0)

    def hold(self, ask: Ask) -> None:
        self._add(self._held, ask)

    def promise(self, ask: Ask, run_id: int, *, dated: bool) -> None:
        self._add(self._promised, ask)
        if dated:
            self._add(self._dated, ask)
            for cap, _ in self._loads(ask):
                self._first_dated.setdefault((cap.scope, cap.key), run_id)

    def forget_promises(self) -> None:
        """Drop all promises before the next pool is planned: pools have no order, so one's do not bind another."""
        self._promised, self._dated, self._first_dated = {}, {}, {}

    def exceeded(self, ask: Ask, *, with_promises: bool = False) -> Cap | None:
        """Return the first cap that starting `ask` would exceed."""
        return self._first_exceeded(ask, self._promised if with_promises else {})

    def would_delay(self, ask: Ask) -> int | None:
        """Return the id of an earlier run whose promised start would exceed a cap if `ask` started now.

        `ask` itself must be within its caps.
        """
        cap = self._first_exceeded(ask, self._dated)
        return self._first_dated[cap.scope, cap.key] if cap else None

    def _first_exceeded(self, ask: Ask, besides: _Counts) -> Cap | None:
        if not ask.scopes:
            return None
        for cap, load in self._loads(ask):
            if self.held(cap) + besides.get((cap.scope, cap.key), 0) + load > cap.limit:
                return cap
        return None

    def _add(self, counts: _Counts, ask: Ask) -> None:
        for key, load in {(cap.scope, cap.key): load for cap, load in self._loads(ask)}.items():
            counts[key] = counts.get(key, 0) + load

    def _loads(self, ask: Ask) -> Iterator[tuple[Cap, Amount]]:
        for scope in ask.scopes:
            for cap in self._caps.get(scope, ()):
                if load := ask.load(cap.key):
                    yield cap, load


class _PoolPass:
    """One pass over one pool's queue. The methods that place a run return None if it starts, or else why it waits."""

    def __init__(
        self, pool_snapshot: PoolSnapshot, snapshot: Snapshot, counter: CapCounter, result: Plan, now: float
    ) -> None:
        self._pool_snapshot, self._counter, self._plan, self._now = pool_snapshot, counter, result, now
        name = pool_snapshot.pool.name
        holders = [holder for holder in snapshot.holders if holder.ask.pool == name]
        self._capacity = FreeCapacity(pool_snapshot.nodes, holders, now)
        self._ranking = ranking_for(pool_snapshot, snapshot, now)
        self._preemptor: Preemptor | None = None
        self._promises_left = 0 if pool_snapshot.pool.backfill is Backfill.EASY else pool_snapshot.pool.depth
        self._promised_kinds: set[tuple[bool, str | None]] = set()
        self._not_before = now  # moves only without backfill
        self._first_waiting: int | None = None
        self._only_one_waits = False
        self._has_closed_gpus = pool_snapshot.places_work and any(
            slot.trouble for node in pool_snapshot.nodes for slot in node.slots
        )

    def run(self, groups: list[Group], starts_only: bool) -> None:
        entries = groups[0].entries
        self._only_one_waits = len(groups) == 1 and len(entries) == 1 and entries[0].copies == 1
        entitled = [group for group in groups if not group.ask.preemptible]
        borrowers = [group for group in groups if group.ask.preemptible]
        # Promises are most of a pass's cost, and affect starts only while some later run could still start.
        stop_early = starts_only and self._promises_left > 0 and not (borrowers or self._pool_snapshot.places_work)
        self._serve(entitled, self._place_entitled, stop_early)
        if self._preemptor:
            self._plan.preemptions += self._preemptor.preemptions()
        if borrowers:
            self._serve(borrowers, self._place_borrower, stop_early=False)

    def _serve(self, groups: Sequence[Group], place: _Placer, stop_early: bool) -> None:
        """Give each run its turn. With `stop_early`, stop as soon as none of the rest could start."""
        queue = MergedQueue(groups, self._ranking)
        for ask, entry in queue:
            if stop_early and not (self._not_before == self._now and queue.any_could_start(self._capacity.could_start)):
                return
            wait = self._take_turn(ask, entry, place)
            if wait is None or wait.planned:
                self._ranking.served(ask)
                if wait:
                    self._plan.waits.setdefault(entry.run_id, wait)
            else:
                self._plan.rest.append((ask, wait))
                queue.skip_group()

    def _take_turn(self, ask: Ask, entry: Entry, place: _Placer) -> Wait | None:
        if self._pool_snapshot.error:
            return _UNUSABLE
        if ask.scopes and (cap := self._counter.exceeded(ask)):
            return Wait(Obstacle.CAPPED, cap=cap)
        if self._pool_snapshot.places_work:
            if ask.shape.gpus.count and self._lacks_working_gpus(ask):
                return _UNUSABLE
            self._start(ask, entry, ())
            return None
        return place(ask, entry) if self._capacity.could_hold(ask) else _UNUSABLE

    def _lacks_working_gpus(self, ask: Ask) -> bool:
        """Return whether an engine that places work itself could only put this run on GPUs that are closed."""
        if self._pool_snapshot.gpu_error:
            return True
        return bool(self._has_closed_gpus or ask.gpu_fault) and not self._capacity.could_hold(ask)

    def _place_entitled(self, ask: Ask, entry: Entry) -> Wait | None:
        capacity, now, count = self._capacity, self._now, ask.shape.nodes
        open_now = capacity.open_now(ask)
        first = list(islice(open_now, count))
        if len(first) < count:
            return self._promise(ask, entry, _BUSY)
        if (delayed := self._counter.would_delay(ask)) is not None:
            return Wait(Obstacle.PROMISED, behind=delayed)
        if self._not_before == now:
            candidates = capacity.lasting(chain(first, open_now), now, ask.time)
            if placements := vacant_placements(self._preferred(candidates), count):
                self._start(ask, entry, capacity.start(placements, ask))
                return None
            if capacity.has_borrowed_or_leaving and (wait := self._preempt_for(ask, entry)):
                return wait
        return self._promise(ask, entry, Wait(Obstacle.PROMISED, behind=self._run_delayed_by(ask.shape, first)))

    def _place_borrower(self, ask: Ask, entry: Entry) -> Wait | None:
        """Start a preemptible run on idle resources.

        Promises for later do not bind it: it leaves when they fall due.
        """
        placements = vacant_placements(self._preferred(self._capacity.open_now(ask)), ask.shape.nodes)
        if not placements:
            return _BUSY
        if (delayed := self._counter.would_delay(ask)) is not None:
            return Wait(Obstacle.PROMISED, behind=delayed)
        self._start(ask, entry, self._capacity.start(placements, ask))
        return None

    def _preferred(self, candidates: Iterable[Candidate]) -> Iterable[Candidate]:
        """Put the fullest nodes first, to keep the others whole, if only one run waits.

        With more runs waiting, a change of order could upset a promise.
        """
        if not self._only_one_waits:
            return candidates
        return sorted(candidates, key=lambda candidate: (candidate[0].prefer_no_schedule, candidate[0].idle))

    def _start(self, ask: Ask, entry: Entry, shares: tuple[Share, ...]) -> None:
        self._plan.starts.append(Start(entry.run_id, ask, shares))
        self._counter.hold(ask)

    def _preempt_for(self, ask: Ask, entry: Entry) -> Wait | None:
        """Claim resources that only borrowers or stopping runs hold. Return None if those are not enough."""
        capacity, now = self._capacity, self._now
        candidates = list(capacity.lasting(capacity.open_now(ask), now, ask.time))
        if len(candidates) < ask.shape.nodes:
            return None
        self._preemptor = self._preemptor or Preemptor(capacity.nodes, now)
        placements = self._preemptor.clear(candidates, ask.shape.nodes, entry.run_id)
        self._record_promise(ask, entry, placements, now)
        borrowed = any(node.has_lent for node, _ in placements)
        return Wait(Obstacle.PREEMPTING if borrowed else Obstacle.BUSY, start=now, planned=True)

    def _promise(self, ask: Ask, entry: Entry, wait: Wait) -> Wait:
        """Promise the run its earliest start if the backfill setting allows, and return its wait."""
        # The first in line for each kind of GPU always gets one, so that a long queue for one
        # kind cannot let small runs starve a large one on another.
        gpus = ask.shape.gpus
        kind = (gpus.count > 0, gpus.model and gpus.model.lower())
        if self._promises_left <= 0 and kind in self._promised_kinds:
            return wait
        # A promise that its owner's cap would not let them use must not block other runs.
        if self._counter.exceeded(ask, with_promises=True):
            return wait
        start, placements = self._capacity.earliest(ask, self._not_before)
        self._record_promise(ask, entry, placements, start)
        self._promises_left -= 1
        self._promised_kinds.add(kind)
        if self._pool_snapshot.pool.backfill is Backfill.NONE:
            self._not_before = start
        return Wait(wait.obstacle, start if start < ENDLESS else None, planned=True, behind=wait.behind)

    def _record_promise(self, ask: Ask, entry: Entry, placements: Sequence[Placement], start: float) -> None:
        self._capacity.promise(placements, entry.run_id, ask, start)
        self._counter.promise(ask, entry.run_id, dated=start < ENDLESS)
        self._first_waiting = self._first_waiting or entry.run_id

    def _run_delayed_by(self, shape: Shape, open_now: list[Candidate]) -> int | None:
        """Return the id of the run to name as the one that this shape would delay: one that wants GPUs, if it does."""
        promised = next((node.promised_to for node, _ in open_now if node.promised_to), [])
        delayed = (run_id for run_id, other in promised if other.gpus.count or not shape.gpus.count)
        return next(delayed, self._first_waiting)
