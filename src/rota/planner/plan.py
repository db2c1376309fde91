"""The planner: a snapshot and the time go in; starts, preemptions, and why the rest wait, come out.

It takes each pool's entitled runs in order. A run starts if it has room for its whole time, or takes
that room back if only borrowers have it. If not, it is promised the earliest start that is left, and
later runs must fit around that promise. The backfill setting says only who gets a promise. Preemptible
runs come last, and borrow what is still idle.

Counts what each scope holds against its caps, through one pass.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from rota.model.limits import Scope
from rota.model.nodes import Shape, Share
from rota.model.pools import Backfill
from rota.planner.fit import ENDLESS, FreeCapacity, Option, Seat, vacant_seats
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

_Counts = dict[tuple[Scope, str], Amount]


class Tally:
    def __init__(self, caps: Mapping[Scope, Sequence[Cap]], holders: Iterable[Holder]) -> None:
        self._caps = caps
        self._held: _Counts = {}
        self._promised: _Counts = {}
        self._kept: _Counts = {}  # the part of what is promised that has a date
        self._first_kept: dict[tuple[Scope, str], int] = {}
        if caps:
            for holder in holders:
                self.hold(holder.ask)
            # A balance has its holds taken off already.
            self._held = {(scope, key): held for (scope, key), held in self._held.items() if key != "credits"}

    def held(self, cap: Cap) -> Amount:
        return self._held.get((cap.scope, cap.key), 0)

    def hold(self, ask: Ask) -> None:
        self._add(self._held, ask)

    def promise(self, ask: Ask, run_id: int, *, dated: bool) -> None:
        self._add(self._promised, ask)
        if dated:
            self._add(self._kept, ask)
            for cap, _ in self._loads(ask):
                self._first_kept.setdefault((cap.scope, cap.key), run_id)

    def forget_promises(self) -> None:
        """Pools have no order between them, so one pool's promises do not bind the next."""
        self._promised, self._kept, self._first_kept = {}, {}, {}

    def exceeded(self, ask: Ask, *, with_promises: bool = False) -> Cap | None:
        """The first cap that starting `ask` would break."""
        return self._broken(ask, self._promised if with_promises else {})

    def kept_for(self, ask: Ask) -> int | None:
        """For an ask within its caps: an earlier run that starting it would put over one, and so make late."""
        cap = self._broken(ask, self._kept)
        return self._first_kept[cap.scope, cap.key] if cap else None

    def _broken(self, ask: Ask, besides: _Counts) -> Cap | None:
        for cap, load in self._loads(ask) if ask.scopes else ():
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


_BUSY = Wait(Obstacle.BUSY)
_UNUSABLE = Wait(Obstacle.UNUSABLE)

_Placer = Callable[[Ask, Entry], Wait | None]


def plan(snapshot: Snapshot, now: float, *, starts_only: bool = False) -> Plan:
    """With `starts_only` the starts and preemptions are the same, but a waiting run may get no reason."""
    result = Plan()
    tally = Tally(snapshot.caps, snapshot.holders)
    for site in snapshot.sites:
        name = site.pool.name
        if groups := [group for group in snapshot.queue if group.ask.pool == name]:
            _PoolPass(site, snapshot, tally, result, now).run(groups, starts_only)
            tally.forget_promises()
    return result


class _PoolPass:
    def __init__(self, site: PoolSnapshot, snapshot: Snapshot, tally: Tally, result: Plan, now: float) -> None:
        self._site, self._tally, self._plan, self._now = site, tally, result, now
        name = site.pool.name
        self._room = FreeCapacity(site.nodes, [holder for holder in snapshot.holders if holder.ask.pool == name], now)
        self._ranking = ranking_for(site, snapshot, now)
        self._reclaimer: Preemptor | None = None
        self._promises_left = 0 if site.pool.backfill is Backfill.EASY else site.pool.depth
        self._promised_kinds: set[tuple[bool, str | None]] = set()
        self._not_before = now  # moves only without backfill
        self._first_waiting: int | None = None
        self._alone = False

    def run(self, groups: list[Group], starts_only: bool) -> None:
        self._alone = len(groups) == len(groups[0].entries) == groups[0].entries[0].copies == 1
        entitled = [group for group in groups if not group.ask.preemptible]
        borrowers = [group for group in groups if group.ask.preemptible]
        # Promises are most of a pass's cost, and matter only to those who could start after them.
        hasty = starts_only and self._promises_left > 0 and not (borrowers or self._site.places_work)
        self._serve(entitled, self._place, hasty)
        if self._reclaimer:
            self._plan.preemptions += self._reclaimer.preemptions()
        if borrowers:
            self._serve(borrowers, self._lend, hasty=False)

    def _serve(self, groups: Sequence[Group], place: _Placer, hasty: bool) -> None:
        line = MergedQueue(groups, self._ranking)
        for ask, entry in line:
            if hasty and not (self._not_before == self._now and line.has_hope(self._room.could_start)):
                return
            wait = self._take_turn(ask, entry, place)
            if wait is None or wait.planned:
                self._ranking.served(ask)
                if wait:
                    self._plan.waits.setdefault(entry.run_id, wait)
            else:
                self._plan.rest.append((ask, wait))
                line.skip_group()

    def _take_turn(self, ask: Ask, entry: Entry, place: _Placer) -> Wait | None:
        if self._site.trouble:
            return _UNUSABLE
        if ask.scopes and (cap := self._tally.exceeded(ask)):
            return Wait(Obstacle.CAPPED, cap=cap)
        if self._site.places_work:
            self._start(ask, entry, ())
            return None
        return place(ask, entry) if self._room.could_hold(ask) else _UNUSABLE

    def _place(self, ask: Ask, entry: Entry) -> Wait | None:
        room, now, count = self._room, self._now, ask.shape.nodes
        open_now = room.open_now(ask)
        first = list(islice(open_now, count))
        if len(first) < count:
            return self._promise(ask, entry, _BUSY)
        if (rival := self._tally.kept_for(ask)) is not None:
            return Wait(Obstacle.PROMISED, behind=rival)
        if self._not_before == now:
            options = room.lasting(chain(first, open_now), now, ask.time)
            if seats := vacant_seats(self._preferred(options), count):
                self._start(ask, entry, room.start(seats, ask))
                return None
            if room.has_guests and (wait := self._reclaim(ask, entry)):
                return wait
        return self._promise(ask, entry, Wait(Obstacle.PROMISED, behind=self._in_the_way(ask.shape, first)))

    def _lend(self, ask: Ask, entry: Entry) -> Wait | None:
        """Promises for later do not bind a borrower, which leaves when their time comes."""
        seats = vacant_seats(self._preferred(self._room.open_now(ask)), ask.shape.nodes)
        if not seats:
            return _BUSY
        if (rival := self._tally.kept_for(ask)) is not None:
            return Wait(Obstacle.PROMISED, behind=rival)
        self._start(ask, entry, self._room.start(seats, ask))
        return None

    def _preferred(self, options: Iterable[Option]) -> Iterable[Option]:
        """The fullest node keeps others whole, but only a run that waits alone can upset no promise by taking it."""
        return sorted(options, key=lambda option: (option[0].shunned, option[0].idle)) if self._alone else options

    def _start(self, ask: Ask, entry: Entry, shares: tuple[Share, ...]) -> None:
        self._plan.starts.append(Start(entry.run_id, ask, shares))
        self._tally.hold(ask)

    def _reclaim(self, ask: Ask, entry: Entry) -> Wait | None:
        """Claim room that only borrowers, or runs on their way out, keep it from."""
        room, now = self._room, self._now
        options = list(room.lasting(room.open_now(ask), now, ask.time))
        if len(options) < ask.shape.nodes:
            return None
        self._reclaimer = self._reclaimer or Preemptor(room.nodes, now)
        seats = self._reclaimer.clear(options, ask.shape.nodes, entry.run_id)
        self._record_promise(ask, entry, seats, now)
        borrowed = any(node.has_lent for node, _ in seats)
        return Wait(Obstacle.RECLAIMING if borrowed else Obstacle.BUSY, start=now, planned=True)

    def _promise(self, ask: Ask, entry: Entry, wait: Wait) -> Wait:
        # The first in line for each kind of GPU always gets one, so that a long queue for one
        # kind cannot let small runs starve a large one on another.
        gpus = ask.shape.gpus
        kind = (gpus.count > 0, gpus.model and gpus.model.lower())
        if self._promises_left <= 0 and kind in self._promised_kinds:
            return wait
        # Promises that a cap would not let their owner take up must keep nobody else out.
        if self._tally.exceeded(ask, with_promises=True):
            return wait
        start, seats = self._room.earliest(ask, self._not_before)
        self._record_promise(ask, entry, seats, start)
        self._promises_left -= 1
        self._promised_kinds.add(kind)
        if self._site.pool.backfill is Backfill.NONE:
            self._not_before = start
        return Wait(wait.obstacle, start if start < ENDLESS else None, planned=True, behind=wait.behind)

    def _record_promise(self, ask: Ask, entry: Entry, seats: Sequence[Seat], start: float) -> None:
        self._room.promise(seats, entry.run_id, ask, start)
        self._tally.promise(ask, entry.run_id, dated=start < ENDLESS)
        self._first_waiting = self._first_waiting or entry.run_id

    def _in_the_way(self, shape: Shape, open_now: list[Option]) -> int | None:
        """The run to name as the one that this would delay: one that wants GPUs too, if this does."""
        promised = next((node.promised_to for node, _ in open_now if node.promised_to), [])
        rivals = (run_id for run_id, other in promised if other.gpus.count or not shape.gpus.count)
        return next(rivals, self._first_waiting)
