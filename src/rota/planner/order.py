"""The order in which a pool's waiting runs get their turn."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import Protocol

from rota.model.pools import QueueOrder
from rota.planner.history import decayed, rate
from rota.planner.snapshot import Ask, Entry, FairShareInputs, Group, Holder, PoolSnapshot, Snapshot

Key = tuple[float, ...]


# Tuned on KTH-SP2 and checked on Philly: see docs/simulator.md.
PATIENCE = 2 * 86400  # how long the responsive order may pass a run over
_FIRST_GUESS = 3600  # the run time expected of someone with no history, for a run with no time limit

# Running work counts as if it had already had this much more time. That is what lets a start move its
# owner back in line at once.
_ADVANCE = 3600


class Ranking(Protocol):
    """Lowest key first. Serving a run, with a start or a promise, may raise keys, but never lowers one."""

    def key(self, ask: Ask, entry: Entry) -> Key: ...

    def own_key(self, ask: Ask, entry: Entry) -> Key:
        """Orders the runs of one user in one team as `key` does, and never changes."""

    def served(self, ask: Ask) -> None: ...


class Arrival:
    def key(self, ask: Ask, entry: Entry) -> Key:
        return entry.rank

    own_key = key

    def served(self, ask: Ask) -> None:
        pass


class FairShare:
    """By priority, then the team that has used least for its weight, then likewise the user within it."""

    def __init__(self, standing: FairShareInputs, holders: Iterable[Holder], now: float) -> None:
        self._standing = standing
        self._by_user = defaultdict(float, standing.used)
        # Shares only compare, so new use can be scaled up rather than everyone's old use down.
        for holder in holders:
            seconds = decayed(now - holder.since, standing.half_life) + _ADVANCE
            self._by_user[holder.ask.team, holder.ask.user] += rate(holder.ask) * seconds * standing.scale
        self._by_team: dict[str | None, float] = defaultdict(float)
        for (team, _), used in self._by_user.items():
            self._by_team[team] += used

    def key(self, ask: Ask, entry: Entry) -> Key:
        team, standing = ask.team, self._standing
        own = self._by_user[team, ask.user] / standing.user_weights.get(ask.user, 1)
        # Someone with no team competes as a team of one.
        shared = own if team is None else self._by_team[team] / standing.team_weights.get(team, 1)
        return -ask.priority, shared, own, *entry.rank

    def own_key(self, ask: Ask, entry: Entry) -> Key:
        return -ask.priority, *entry.rank

    def served(self, ask: Ask) -> None:
        use = rate(ask) * _ADVANCE * self._standing.scale
        self._by_user[ask.team, ask.user] += use
        self._by_team[ask.team] += use


class Responsive:
    """The least expected use first. What has waited too long goes ahead of all that, in arrival order."""

    def __init__(self, standing: FairShareInputs, now: float) -> None:
        self._recent, self._overdue = standing.recent, now - PATIENCE

    def key(self, ask: Ask, entry: Entry) -> Key:
        if entry.since <= self._overdue:
            return -1, *entry.rank
        recent, limit = self._recent.get(ask.user), ask.time
        seconds = min(sum(recent) / len(recent), limit or math.inf) if recent else limit or _FIRST_GUESS
        return rate(ask) * seconds, *entry.rank

    own_key = key

    def served(self, ask: Ask) -> None:
        pass


def ranking_for(site: PoolSnapshot, snapshot: Snapshot, now: float) -> Ranking:
    match site.pool.order:
        case QueueOrder.FIFO:
            return Arrival()
        case QueueOrder.FAIRSHARE:
            return FairShare(snapshot.standing, snapshot.holders, now)
        case QueueOrder.RESPONSIVE:
            return Responsive(snapshot.standing, now)


class MergedQueue:
    """Merges groups into one queue, lazily, so that a group which cannot start costs one look."""

    def __init__(self, groups: Sequence[Group], ranking: Ranking) -> None:
        self._groups = groups
        self._ranking = ranking
        self._skipped = False
        self._hopeful = dict(enumerate(groups))

    def __iter__(self) -> Iterator[tuple[Ask, Entry]]:
        """Only each owner's next run competes, since serving one may raise the keys of all that their team has."""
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
        """Of one owner."""
        key = self._ranking.own_key
        heap = [(key(self._groups[group].ask, self._groups[group].entries[0]), group, 0, 0) for group in groups]
        heapify(heap)
        while heap:
            _, group, at, copy = heappop(heap)
            ask, entries = self._groups[group]
            yield group, ask, entries[at]
            at, copy = (at, copy + 1) if copy + 1 < entries[at].copies else (at + 1, 0)
            if self._skipped or at == len(entries):
                self._hopeful.pop(group, None)
            else:
                heappush(heap, (key(ask, entries[at]), group, at, copy))

    def has_hope(self, could_start: Callable[[Ask], bool]) -> bool:
        """Whether any that is still in line could start. One that could not is never asked about again."""
        while self._hopeful and not could_start(next(reversed(self._hopeful.values())).ask):
            self._hopeful.popitem()
        return bool(self._hopeful)

    def skip_group(self) -> None:
        """Leave out the rest of the latest entry's group."""
        self._skipped = True
