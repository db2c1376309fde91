"""The planner: a snapshot and the time go in; starts, and why the rest wait, come out.

It takes each pool's waiting runs in order. A run starts if it has room for its whole time. If not,
it is promised the earliest start that is left, and later runs must fit around that promise. The
backfill setting says only who gets a promise.
"""

from rota.model.nodes import Shape, Share
from rota.model.pools import Backfill
from rota.policy.caps import Tally
from rota.policy.fit import ENDLESS, Option, Room
from rota.policy.order import Line, ranking_for
from rota.policy.snapshot import Ask, Entry, Group, Obstacle, Plan, Site, Snapshot, Start, Wait

_UNUSABLE = Wait(Obstacle.UNUSABLE)


def plan(snapshot: Snapshot, now: float) -> Plan:
    result = Plan()
    tally = Tally(snapshot.caps, snapshot.holders)
    for site in snapshot.sites:
        if groups := [group for group in snapshot.queue if group.ask.pool == site.pool.name]:
            _PoolPass(site, snapshot, tally, result, now).run(groups)
    return result


class _PoolPass:
    def __init__(self, site: Site, snapshot: Snapshot, tally: Tally, result: Plan, now: float) -> None:
        self._site, self._tally, self._plan, self._now = site, tally, result, now
        holders = [holder for holder in snapshot.holders if holder.ask.pool == site.pool.name]
        self._room = Room(site.nodes, holders, now)
        self._ranking = ranking_for(site, snapshot, now)
        self._promises_left = 0 if site.pool.backfill is Backfill.EASY else site.pool.depth
        self._promised_kinds: set[tuple[bool, str | None]] = set()
        self._not_before = now  # moves only without backfill
        self._first_waiting: int | None = None

    def run(self, groups: list[Group]) -> None:
        line = Line(groups, self._ranking)
        for ask, entry in line:
            wait = self._take_turn(ask, entry)
            if wait and wait.planned:
                self._plan.waits.setdefault(entry.run_id, wait)
            elif wait:
                self._plan.rest.append((ask, wait))
                line.skip_group()

    def _take_turn(self, ask: Ask, entry: Entry) -> Wait | None:
        shape, room = ask.shape, self._room
        if self._site.trouble:
            return _UNUSABLE
        if cap := self._tally.exceeded(ask):
            return Wait(Obstacle.CAPPED, cap=cap)
        if self._site.places_work:
            self._start(ask, entry, ())
            return None
        if len(room.options(shape)) < shape.nodes:
            return _UNUSABLE
        open_now = room.open_now(shape)
        if len(open_now) < shape.nodes:
            return self._promise(ask, entry, Wait(Obstacle.BUSY))
        if self._not_before == self._now and (seats := room.seats(open_now, shape.nodes, self._now, ask.time)):
            self._start(ask, entry, room.start(seats, shape, ask.time))
            return None
        return self._promise(ask, entry, Wait(Obstacle.PROMISED, behind=self._in_the_way(shape, open_now)))

    def _start(self, ask: Ask, entry: Entry, shares: tuple[Share, ...]) -> None:
        self._plan.starts.append(Start(entry.run_id, ask, shares))
        self._tally.hold(ask)
        self._ranking.started(ask)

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
        start, seats = self._room.earliest(ask.shape, ask.time, self._not_before)
        self._room.promise(seats, entry.run_id, ask.shape, start, ask.time)
        self._tally.promise(ask)
        self._promises_left -= 1
        self._promised_kinds.add(kind)
        self._first_waiting = self._first_waiting or entry.run_id
        if self._site.pool.backfill is Backfill.NONE:
            self._not_before = start
        return wait._replace(start=start if start < ENDLESS else None, planned=True)

    def _in_the_way(self, shape: Shape, open_now: list[Option]) -> int | None:
        """The run to name as the one that this would delay: one that wants GPUs too, if this does."""
        promised = next((node.promised_to for node, _ in open_now if node.promised_to), [])
        rivals = (run_id for run_id, other in promised if other.gpus.count or not shape.gpus.count)
        return next(rivals, self._first_waiting)
