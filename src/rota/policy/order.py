"""The order in which a pool's waiting runs get their turn."""

from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import Protocol

from rota.policy.snapshot import Ask, Entry, Group, Site, Snapshot

Key = tuple[float, ...]


class Ranking(Protocol):
    """Lowest key first. A start may raise keys, but never lowers one."""

    def key(self, ask: Ask, entry: Entry) -> Key: ...

    def started(self, ask: Ask) -> None: ...


class Arrival:
    def key(self, ask: Ask, entry: Entry) -> Key:
        return entry.rank

    def started(self, ask: Ask) -> None:
        pass


def ranking_for(site: Site, snapshot: Snapshot, now: float) -> Ranking:
    return Arrival()


class Line:
    """Merges groups into one queue, lazily, so that a group which cannot start costs one look."""

    def __init__(self, groups: Sequence[Group], ranking: Ranking) -> None:
        self._groups = groups
        self._ranking = ranking
        self._skipped = False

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
                    continue
            heappush(heap, (key(ask, entries[at]), group, at, copy))

    def skip_group(self) -> None:
        """Leave out the rest of the latest entry's group."""
        self._skipped = True
