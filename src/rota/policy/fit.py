"""Where and when a shape fits on a pool's nodes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from heapq import nsmallest
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from rota.model.nodes import Node, Shape, Share
from rota.policy.snapshot import Holder
from rota.policy.timeline import Timeline, one_slot, pack

# Work with no time limit is planned as if it took this long. That puts whatever waits for it in
# order, at times which are no estimate.
ENDLESS = 1e12
_OVERDUE = 1e-3  # work past its time is expected to end at any moment
_MAX_WAYS = 64


class Way(NamedTuple):
    """One mix of a node's slot kinds that makes up a shape."""

    need: int
    counts: tuple[int, ...]


class NodeState:
    __slots__ = ("held", "node", "promised_to", "timeline")

    def __init__(self, node: Node, holdings: Iterable[tuple[Share, float]], now: float) -> None:
        self.node = node
        self.held: set[str] = set()
        self.promised_to: list[tuple[int, Shape]] = []
        releases: dict[float, int] = {}
        for share, until in holdings:
            self.held.update(share.slots)
            releases[until] = releases.get(until, 0) + self.amount(share)
        capacity = pack(node.millicpus, node.memory, [len(uuids) for _, uuids in node.usable])
        self.timeline = Timeline(capacity, len(node.usable), now, releases)

    def amount(self, share: Share) -> int:
        amount, kinds = pack(share.millicpus, share.memory), self.node.kind_number
        for uuid in share.slots:
            if uuid in kinds:
                amount += one_slot(kinds[uuid])
        return amount

    def ways(self, shape: Shape) -> tuple[Way, ...]:
        node, gpus = self.node, shape.gpus
        if shape.millicpus > node.millicpus or shape.memory > node.memory:
            return ()
        stock = tuple(len(uuids) if gpus.accepts(kind) else 0 for kind, uuids in node.usable)
        return _ways(shape.millicpus, shape.memory, gpus.count, stock)

    def share(self, shape: Shape, way: Way) -> Share:
        """Choose the very slots, lowest first."""
        slots: list[str] = []
        gpueq = Fraction(0)
        for (kind, uuids), count in zip(self.node.usable, way.counts, strict=True):
            slots += islice((uuid for uuid in uuids if uuid not in self.held), count)
            gpueq += kind.gpueq * count
        self.held.update(slots)
        return Share(self.node.name, shape.millicpus, shape.memory, tuple(slots), gpueq)


@lru_cache(maxsize=4096)
def _ways(millicpus: int, memory: int, gpus: int, stock: tuple[int, ...]) -> tuple[Way, ...]:
    """Slots of one kind come before mixes, since a mix runs at the pace of its slowest card."""
    pure = [tuple(gpus * (at == kind) for at in range(len(stock))) for kind in range(len(stock))]
    mixes = [mix for mix in pure if all(map(int.__le__, mix, stock))]
    mixes += islice(_mixes(gpus, stock), _MAX_WAYS)
    return tuple(Way(pack(millicpus, memory, mix), mix) for mix in dict.fromkeys(mixes))


def _mixes(count: int, stock: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if not stock:
        if not count:
            yield ()
        return
    for first in range(min(count, stock[0]), max(count - sum(stock[1:]), 0) - 1, -1):
        for rest in _mixes(count - first, stock[1:]):
            yield (first, *rest)


Option = tuple[NodeState, tuple[Way, ...]]
Seat = tuple[NodeState, Way]


class Room:
    """A pool's nodes during one pass. Room only shrinks, so what did not fit need not be tried again."""

    def __init__(self, nodes: Sequence[Node], holders: Iterable[Holder], now: float) -> None:
        self._now = now
        holdings: dict[str, list[tuple[Share, float]]] = {node.name: [] for node in nodes}
        soon = now + _OVERDUE
        for holder in holders:
            until = ENDLESS if holder.until is None else max(holder.until, soon)
            for share in holder.shares:
                if share.node in holdings:
                    holdings[share.node].append((share, until))
        self.nodes = [NodeState(node, holdings[node.name], now) for node in nodes if not node.trouble]
        self._options: dict[Shape, list[Option]] = {}
        self._open: dict[Shape, list[Option]] = {}

    def options(self, shape: Shape) -> list[Option]:
        """The nodes that could hold their part of `shape`, once empty."""
        if (found := self._options.get(shape)) is None:
            found = self._options[shape] = [(node, ways) for node in self.nodes if (ways := node.ways(shape))]
        return found

    def open_now(self, shape: Shape) -> list[Option]:
        """The nodes that have room for it at this instant, whatever is promised later."""
        options = self._open[shape] if shape in self._open else self.options(shape)
        found = self._open[shape] = [
            (node, ways) for node, ways in options if any(node.timeline.has_now(way.need) for way in ways)
        ]
        return found

    def seats(self, options: Iterable[Option], count: int, start: float, time: int | None) -> list[Seat]:
        """The `count` fullest nodes that have room from `start`, which keeps whole nodes free. Or none."""
        end = start + (time or math.inf)
        found = []
        for node, ways in options:
            if way := next((way for way in ways if node.timeline.has(way.need, start, end)), None):
                found.append((node.timeline.room[0], (node, way)))
        return [seat for _, seat in nsmallest(count, found, key=itemgetter(0))] if len(found) >= count else []

    def earliest(self, shape: Shape, time: int | None, after: float) -> tuple[float, list[Seat]]:
        """The first time at which enough nodes have room together. `options` must have enough."""
        options, length = self.options(shape), time or math.inf
        while True:
            starts = [min([node.timeline.earliest(way.need, after, length) for way in ways]) for node, ways in options]
            start = nsmallest(shape.nodes, starts)[-1]
            ready = [option for option, first in zip(options, starts, strict=True) if first <= start]
            if seats := self.seats(ready, shape.nodes, start, time):
                return start, seats
            after = start

    def start(self, seats: Sequence[Seat], shape: Shape, time: int | None) -> tuple[Share, ...]:
        for node, way in seats:
            node.timeline.take(way.need, self._now, self._now + time if time else ENDLESS)
        return tuple(node.share(shape, way) for node, way in seats)

    def promise(self, seats: Sequence[Seat], run_id: int, shape: Shape, start: float, time: int | None) -> None:
        for node, way in seats:
            node.timeline.take(way.need, start, start + (time or ENDLESS))
            node.promised_to.append((run_id, shape))
