"""Where and when an ask fits on a pool's nodes.

A node's timeline holds only entitled work that is staying. Borrowers and runs that have been told to
stop are left out of it, so entitled work is planned as if they were gone, and they matter only at the
moment of a start.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from heapq import nsmallest
from itertools import chain, filterfalse, islice

from rota.model.computes import Effect
from rota.model.nodes import Node, Shape, Share
from rota.planner.slot_choices import SlotChoice, layout_of, ways
from rota.planner.snapshot import Ask, Holder
from rota.planner.timeline import Timeline, one_slot, pack

# Work with no time limit is planned as if it took this long. That puts whatever waits for it in
# order, at times which are no estimate.
ENDLESS = 1e12
_AFTER_ALL_LIMITS = ENDLESS / 2
_OVERDUE = 1e-3  # work past its time is expected to end at any moment


class NodeState:
    __slots__ = ("borrowers", "has_lent", "held", "idle", "layout", "lent", "node", "promised_to", "timeline")

    def __init__(self, node: Node, holdings: Sequence[tuple[Holder, Share]], now: float) -> None:
        self.node, self.layout = node, layout_of(node)
        self.held = set(chain.from_iterable([share.slots for _, share in holdings]))
        self.promised_to: list[tuple[int, Shape]] = []
        self.borrowers: list[tuple[Holder, int]] = []
        self.has_lent = False  # to a borrower that is still there, leaving or not
        releases: dict[float, int] = {}
        leaving, soon, kinds = 0, now + _OVERDUE, node.kind_number
        alike = len(node.usable) <= 1 and kinds.keys() >= self.held  # as on most nodes, so slots need only be counted
        first_kind = one_slot(0)
        for holder, share in holdings:
            amount = pack(share.millicpus, share.memory)
            if alike:
                amount += len(share.slots) * first_kind
            else:
                amount += sum([one_slot(kinds[uuid]) for uuid in share.slots if uuid in kinds])
            if holder.leaving:
                leaving += amount
                self.has_lent |= holder.ask.preemptible
            elif holder.ask.preemptible:
                self.borrowers.append((holder, amount))
                self.has_lent = True
            else:
                until = holder.since + ENDLESS if holder.until is None else holder.until
                until = until if until > soon else soon
                releases[until] = releases.get(until, 0) + amount
        self.timeline = Timeline(self.layout.capacity, len(node.usable), now, releases)
        self.lent = sum([amount for _, amount in self.borrowers])
        self.idle = self.timeline.room[0] - self.lent - leaving  # what nothing at all holds

    @property
    def shunned(self) -> bool:
        return bool(taints := self.node.taints) and any(each.effect is Effect.PREFER_NO_SCHEDULE for each in taints)

    @property
    def spare(self) -> int:
        """What is idle or about to be, and has not been claimed in this pass."""
        return self.timeline.room[0] - self.lent

    def ways(self, shape: Shape) -> tuple[SlotChoice, ...]:
        return ways(self.layout, shape.millicpus, shape.memory, shape.gpus.count, shape.gpus.model)

    def has_now(self, choices: Iterable[SlotChoice]) -> bool:
        fits, room = self.timeline.fits, self.timeline.room[0]
        for way in choices:  # noqa: SIM110 (a generator would double the cost of the planner's inner loop)
            if fits(way.need, room):
                return True
        return False

    def is_vacant(self, way: SlotChoice) -> bool:
        return self.timeline.fits(way.need, self.idle) and self.timeline.fits(way.need, self.spare)

    def occupy(self, shape: Shape, way: SlotChoice) -> Share:
        """Choose the very slots, lowest first."""
        slots: list[str] = []
        gpueq = Fraction(0)
        for (kind, uuids), count in zip(self.node.usable, way.counts, strict=True):
            if count:
                slots += islice(filterfalse(self.held.__contains__, uuids), count)
                gpueq += kind.gpueq * count
        self.held.update(slots)
        self.idle -= way.need
        return Share(self.node.name, shape.millicpus, shape.memory, tuple(slots), gpueq)


Option = tuple[NodeState, Sequence[SlotChoice]]
Seat = tuple[NodeState, SlotChoice]


class FreeCapacity:
    """A pool's nodes during one pass. Room only shrinks, so what did not fit need not be tried again.

    Nodes are always tried in the same order, smallest first. So the next pass makes the same promises on
    the same nodes, and a run that started in between cannot have moved them.
    """

    def __init__(self, nodes: Sequence[Node], holders: Iterable[Holder], now: float) -> None:
        self._now = now
        holdings: dict[str, list[tuple[Holder, Share]]] = {node.name: [] for node in nodes}
        for holder in holders:
            for share in holder.shares:
                if share.node in holdings:
                    holdings[share.node].append((holder, share))
        self.nodes = [NodeState(node, holdings[node.name], now) for node in nodes if not node.trouble]
        self.nodes.sort(key=lambda node: (node.shunned, node.layout.capacity))
        self.has_guests = any(node.idle != node.timeline.room[0] for node in self.nodes)  # borrowing, or leaving
        self._layouts = Counter([node.layout for node in self.nodes]).items()
        self._open: dict[tuple[int, int, str | None], list[NodeState]] = {}

    def could_hold(self, ask: Ask) -> bool:
        shape, gpus = ask.shape, ask.shape.gpus
        if ask.only or ask.avoid:
            return len(self._options(ask)) >= shape.nodes
        missing = shape.nodes
        for layout, count in self._layouts:
            if ways(layout, shape.millicpus, shape.memory, gpus.count, gpus.model):
                missing -= count
        return missing <= 0

    def could_start(self, ask: Ask) -> bool:
        """Now, and for its whole time, once borrowers are gone."""
        return any(islice(self.lasting(self.open_now(ask), self._now, ask.time), ask.shape.nodes - 1, None))

    def open_now(self, ask: Ask) -> Iterator[Option]:
        """The nodes that have room for it at this instant, whatever is promised later."""
        shape = ask.shape
        # Memory comes in too many sizes to be worth remembering.
        millicpus, gpus, model = key = shape.millicpus, shape.gpus.count, shape.gpus.model
        if (nodes := self._open.get(key)) is None:
            nodes = self._open[key] = self.nodes.copy()
        at = 0
        while at < len(nodes):
            node = nodes[at]
            if not node.has_now(ways(node.layout, millicpus, 0, gpus, model)):
                del nodes[at]
                continue
            at += 1
            if _allowed(ask, node) and node.has_now(choices := node.ways(shape)):
                yield node, choices

    def lasting(self, options: Iterable[Option], start: float, time: int | None) -> Iterator[Option]:
        """Those of `options` that have room from `start` for the whole time, with the ways that do."""
        end = start + (time or math.inf)
        for node, choices in options:
            if left := [way for way in choices if node.timeline.has(way.need, start, end)]:
                yield node, left

    def earliest(self, ask: Ask, after: float) -> tuple[float, list[Seat]]:
        """The first time at which enough nodes have room together. The pool must be able to hold it."""
        options, length, count = self._options(ask), ask.time or math.inf, ask.shape.nodes
        firsts = [-math.inf] * len(options)
        while True:
            for at, (node, choices) in enumerate(options):
                if firsts[at] < after:
                    firsts[at] = min([node.timeline.earliest(way.need, after, length) for way in choices])
            start = nsmallest(count, firsts)[-1]
            ready = (option for option, first in zip(options, firsts, strict=True) if first <= start)
            seats = [(node, left[0]) for node, left in islice(self.lasting(ready, start, ask.time), count)]
            if len(seats) == count:
                return start, seats
            after = start

    def start(self, seats: Sequence[Seat], ask: Ask) -> tuple[Share, ...]:
        for node, way in seats:
            if ask.preemptible:
                node.lent += way.need
            else:
                node.timeline.take(way.need, self._now, self._now + (ask.time or ENDLESS))
        return tuple([node.occupy(ask.shape, way) for node, way in seats])

    def promise(self, seats: Sequence[Seat], run_id: int, ask: Ask, start: float) -> None:
        for node, way in seats:
            node.timeline.take(way.need, start, start + (ask.time or ENDLESS))
            node.promised_to.append((run_id, ask.shape))
            if start >= ENDLESS:
                # Endless runs may end in any order, so it keeps the slots that are free from other endless runs.
                free = node.timeline.slots_at(_AFTER_ALL_LIMITS)
                node.timeline.take(pack(0, 0, list(map(min, way.counts, free))), _AFTER_ALL_LIMITS, ENDLESS)

    def _options(self, ask: Ask) -> list[Option]:
        """The nodes that could hold their part of it, once empty."""
        shape, gpus = ask.shape, ask.shape.gpus
        known = {each: ways(each, shape.millicpus, shape.memory, gpus.count, gpus.model) for each, _ in self._layouts}
        nodes = [node for node in self.nodes if _allowed(ask, node)] if ask.only or ask.avoid else self.nodes
        return [(node, choices) for node in nodes if (choices := known[node.layout])]


def vacant_seats(options: Iterable[Option], count: int) -> list[Seat]:
    """The first `count` of `options` where nothing has to leave first. Or none."""
    seats = []
    for node, choices in options:
        if way := next(filter(node.is_vacant, choices), None):
            seats.append((node, way))
            if len(seats) == count:
                return seats
    return []


def _allowed(ask: Ask, node: NodeState) -> bool:
    name = node.node.name
    return name not in ask.avoid and (not ask.only or name in ask.only)
