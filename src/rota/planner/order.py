"""The order in which a pool's waiting runs get their turn."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import Protocol

from rota.model.pools import QueueOrder
from rota.planner.history import decayed, rate
from rota.planner.snapshot import Ask, Entry, FairShareInputs, Group, Holder, PoolSnapshot, Snapshot

SortKey = tuple[float, ...]


# Tuned on KTH-SP2 and checked on Philly: see docs/admin/simulator.md.
MAX_PASSED_OVER = 2 * 86400  # how long the responsive order may pass a run over
_FIRST_GUESS = 3600  # the run time expected of someone with no history, for a run with no time limit

# Running work is counted as if it had already run this many seconds longer, so that a start moves its
# owner back in the queue at once.
_ADVANCE = 3600


class Ranking(Protocol):
    """A queue order: the run with the lowest key goes first.

    Serving a run, with a start or a promise, may raise keys, but never lowers one.
    """

    def key(self, ask: Ask, entry: Entry) -> SortKey: ...

    def own_key(self, ask: Ask, entry: Entry) -> SortKey:
        """Return a key that never changes, and that orders the runs of one user in one team as `key` does."""

    def served(self, ask: Ask) -> None: ...


class Arrival:
    """First in, first out."""

    def key(self, ask: Ask, entry: Entry) -> SortKey:
        return entry.rank

    own_key = key

    def served(self, ask: Ask) -> None:
        pass


class FairShare:
    """Orders by priority, then by the team that has used least for its weight, then likewise by user."""

    def __init__(self, inputs: FairShareInputs, holders: Iterable[Holder], now: float) -> None:
        self._inputs = inputs
        self._by_user = defaultdict(float, inputs.used)
        # Usage is only ever compared, so new usage is scaled up instead of decaying everyone's old usage.
        for holder in holders:
            seconds = decayed(now - holder.since, inputs.half_life) + _ADVANCE
            self._by_user[holder.ask.team, holder.ask.user] += rate(holder.ask) * seconds * inputs.scale
        self._by_team: dict[str | None, float] = defaultdict(float)
        for (team, _), used in self._by_user.items():
            self._by_team[team] += used

    def key(self, ask: Ask, entry: Entry) -> SortKey:
        team, inputs = ask.team, self._inputs
        own = self._by_user[team, ask.user] / inputs.user_weights.get(ask.user, 1)
        # Someone with no team competes as a team of one.
        shared = own if team is None else self._by_team[team] / inputs.team_weights.get(team, 1)
        return -ask.priority, shared, own, *entry.rank

    def own_key(self, ask: Ask, entry: Entry) -> SortKey:
        return -ask.priority, *entry.rank

    def served(self, ask: Ask) -> None:
        use = rate(ask) * _ADVANCE * self._inputs.scale
        self._by_user[ask.team, ask.user] += use
        self._by_team[ask.team] += use


class Responsive:
    """Orders by expected usage, least first.

    Runs that have waited too long go ahead of all others, in arrival order.
    """

    def __init__(self, inputs: FairShareInputs, now: float) -> None:
        self._recent, self._overdue = inputs.recent, now - MAX_PASSED_OVER

    def key(self, ask: Ask, entry: Entry) -> SortKey:
        if entry.since <= self._overdue:
            return -1, *entry.rank
        recent, limit = self._recent.get(ask.user), ask.time
        seconds = min(sum(recent) / len(recent), limit or math.inf) if recent else limit or _FIRST_GUESS
        return rate(ask) * seconds, *entry.rank

    own_key = key

    def served(self, ask: Ask) -> None:
        pass


def ranking_for(pool_snapshot: PoolSnapshot, snapshot: Snapshot, now: float) -> Ranking:
    match pool_snapshot.pool.order:
        case QueueOrder.FIFO:
            return Arrival()
        case QueueOrder.FAIRSHARE:
            return FairShare(snapshot.fair_share, snapshot.holders, now)
        case QueueOrder.RESPONSIVE:
            return Responsive(snapshot.fair_share, now)


class MergedQueue:
    """Merges groups into one queue lazily, so that a group which cannot start is examined only once."""

    def __init__(self, groups: Sequence[Group], ranking: Ranking) -> None:
        self._groups = groups
        self._ranking = ranking
        self._skipped = False
        self._undecided = dict(enumerate(groups))

    def __iter__(self) -> Iterator[tuple[Ask, Entry]]:
        """Yield the waiting runs in order.

        Only each owner's next run is in the heap, since serving one run may raise the keys of all its team's runs.
        """
        owned: defaultdict[tuple[str | None, str], list[int]] = defaultdict(list)
        for group, (ask, _) in enumerate(self._groups):
            owned[ask.team, ask.user].append(group)
        key, heap = self._ranking.key, []
        for turns in map(self._turns, owned.values()):
            group, ask, entry = next(turns)
            heap.append((key(ask, entry), group, ask, entry, turns))
        heapify(heap)
        while heap:
            old_key, group, ask, entry, turns = heappop(heap)
            if key(ask, entry) == old_key:
                self._skipped = False
                yield ask, entry
                if not (turn := next(turns, None)):
                    continue
                group, ask, entry = turn
            heappush(heap, (key(ask, entry), group, ask, entry, turns))

    def _turns(self, groups: Iterable[int]) -> Iterator[tuple[int, Ask, Entry]]:
        """Yield one owner's runs in order, each with the number of its group."""
        key = self._ranking.own_key
        heap = [(key(self._groups[group].ask, self._groups[group].entries[0]), group, 0, 0) for group in groups]
        heapify(heap)
        while heap:
            _, group, at, copy = heappop(heap)
            ask, entries = self._groups[group]
            yield group, ask, entries[at]
            at, copy = (at, copy + 1) if copy + 1 < entries[at].copies else (at + 1, 0)
            if self._skipped or at == len(entries):
                self._undecided.pop(group, None)
            else:
                heappush(heap, (key(ask, entries[at]), group, at, copy))

    def any_could_start(self, could_start: Callable[[Ask], bool]) -> bool:
        """Return whether any group that is still queued could start. A group that could not is never tested again."""
        while self._undecided and not could_start(next(reversed(self._undecided.values())).ask):
            self._undecided.popitem()
        return bool(self._undecided)

    def skip_group(self) -> None:
        """Leave out the rest of the latest entry's group."""
        self._skipped = True
