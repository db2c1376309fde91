"""The order in which a pool's waiting runs get their turn."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import Protocol

from rota.model.pools import Order
from rota.policy.history import decayed, rate
from rota.policy.snapshot import Ask, Entry, Group, Holder, Site, Snapshot, Standing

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

    def served(self, ask: Ask) -> None: ...


class Arrival:
    def key(self, ask: Ask, entry: Entry) -> Key:
        return entry.rank

    def served(self, ask: Ask) -> None:
        pass


class FairShare:
    """By priority, then the team that has used least for its weight, then likewise the user within it."""

    def __init__(self, standing: Standing, holders: Iterable[Holder], now: float) -> None:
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

    def served(self, ask: Ask) -> None:
        use = rate(ask) * _ADVANCE * self._standing.scale
        self._by_user[ask.team, ask.user] += use
        self._by_team[ask.team] += use


class Responsive:
    """The least expected use first. What has waited too long goes ahead of all that, in arrival order."""

    def __init__(self, standing: Standing, now: float) -> None:
        self._recent, self._overdue = standing.recent, now - PATIENCE

    def key(self, ask: Ask, entry: Entry) -> Key:
        if entry.since <= self._overdue:
            return -1, *entry.rank
        recent, limit = self._recent.get(ask.user), ask.time
        seconds = min(sum(recent) / len(recent), limit or math.inf) if recent else limit or _FIRST_GUESS
        return rate(ask) * seconds, *entry.rank

    def served(self, ask: Ask) -> None:
        pass


def ranking_for(site: Site, snapshot: Snapshot, now: float) -> Ranking:
    match site.pool.order:
        case Order.FIFO:
            return Arrival()
        case Order.FAIRSHARE:
            return FairShare(snapshot.standing, snapshot.holders, now)
        case Order.RESPONSIVE:
            return Responsive(snapshot.standing, now)


class Line:
    """Merges groups into one queue, lazily, so that a group which cannot start costs one look."""

    def __init__(self, groups: Sequence[Group], ranking: Ranking) -> None:
        self._groups = groups
        self._ranking = ranking
        self._skipped = False
        self._hopeful = dict(enumerate(groups))

    def __iter__(self) -> Iterator[tuple[Ask, Entry]]:
        key = self._ranking.key
        heap = [(key(ask, entries[0]), group, 0, 0) for group, (ask, entries) in enumerate(self._groups)]
        heapify(heap)
        while heap:
            old_key, group, at, copy = heappop(heap)
            ask, entries = self._groups[group]
            if key(ask, entries[at]) == old_key:
                self._skipped = False
                yield ask, entries[at]
                at, copy = (at, copy + 1) if copy + 1 < entries[at].copies else (at + 1, 0)
                if self._skipped or at == len(entries):
                    self._hopeful.pop(group, None)
                    continue
            heappush(heap, (key(ask, entries[at]), group, at, copy))

    def has_hope(self, could_start: Callable[[Ask], bool]) -> bool:
        """Whether any that is still in line could start. One that could not is never asked about again."""
        while self._hopeful and not could_start(next(reversed(self._hopeful.values())).ask):
            self._hopeful.popitem()
        return bool(self._hopeful)

    def skip_group(self) -> None:
        """Leave out the rest of the latest entry's group."""
        self._skipped = True
