"""Finds where and when a run fits on a pool's nodes.

A node's timeline holds only entitled work that is staying. Borrowers and runs that have been told to stop are left out
of it, so entitled work is planned as if they were gone, and they matter only at the moment of a start.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from heapq import nsmallest
from itertools import chain, filterfalse, islice

from rota.model.nodes import Node, Shape, Share
from rota.model.pools import Effect
from rota.planner.slot_choices import SlotChoice, best_linked, layout_of, slot_choices
from rota.planner.snapshot import Ask, Holder
from rota.planner.timeline import Timeline, one_slot, pack

# Work with no time limit is planned as if it took this long. That orders the runs that wait for it,
# but their planned times are not shown as estimates.
ENDLESS = 1e12
_AFTER_ALL_LIMITS = ENDLESS / 2
_OVERDUE = 1e-3  # work past its time is expected to end at any moment


class NodeState:
    """One node during one pass: its timeline, and what borrowers hold of it. Amounts are packed integers."""

    __slots__ = ("borrowers", "has_lent", "held", "idle", "layout", "lent", "node", "promised_to", "timeline")

    def __init__(self, node: Node, holdings: Sequence[tuple[Holder, Share]], now: float) -> None:
        self.node, self.layout = node, layout_of(node)
        self.held = set(chain.from_iterable([share.slots for _, share in holdings]))
        self.promised_to: list[tuple[int, Shape]] = []
        self.borrowers: list[tuple[Holder, int]] = []
        self.has_lent = False  # whether a borrower is on the node, even one that is leaving
        releases: dict[float, int] = {}
        leaving, soon, kinds = 0, now + _OVERDUE, node.kind_number
        # Most nodes have one kind of slot, and there the slots need only be counted.
        one_kind = len(node.usable) <= 1 and kinds.keys() >= self.held
        first_kind = one_slot(0)
        for holder, share in holdings:
            amount = pack(share.millicpus, share.memory)
            if one_kind:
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
        self.idle = self.timeline.free[0] - self.lent - leaving  # what nothing at all holds

    @property
    def prefer_no_schedule(self) -> bool:
        return bool(taints := self.node.taints) and any(each.effect is Effect.PREFER_NO_SCHEDULE for each in taints)

    @property
    def spare(self) -> int:
        """The amount that is idle or about to be, and that no run has claimed in this pass."""
        return self.timeline.free[0] - self.lent

    def choices_for(self, shape: Shape) -> tuple[SlotChoice, ...]:
        return slot_choices(self.layout, shape.millicpus, shape.memory, shape.gpus.count, shape.gpus.model)

    def has_now(self, choices: Iterable[SlotChoice]) -> bool:
        """Return whether any of the choices fits now, once borrowers and stopping runs are gone."""
        fits, free = self.timeline.fits, self.timeline.free[0]
        for choice in choices:  # noqa: SIM110 (a generator would double the cost of the planner's inner loop)
            if fits(choice.need, free):
                return True
        return False

    def is_vacant(self, choice: SlotChoice) -> bool:
        """Return whether the choice fits without any run having to leave first."""
        return self.timeline.fits(choice.need, self.idle) and self.timeline.fits(choice.need, self.spare)

    def occupy(self, shape: Shape, choice: SlotChoice) -> Share:
        """Pick the actual slots for a choice, the best linked or else the lowest, and mark them as held."""
        slots: list[str] = []
        gpueq = Fraction(0)
        for (kind, uuids), count in zip(self.node.usable, choice.counts, strict=True):
            if count:
                free = filterfalse(self.held.__contains__, uuids)
                slots += best_linked(list(free), count, groups) if (groups := self.node.groups) else islice(free, count)
                gpueq += kind.gpueq * count
        self.held.update(slots)
        self.idle -= choice.need
        return Share(self.node.name, shape.millicpus, shape.memory, tuple(slots), gpueq)


Candidate = tuple[NodeState, Sequence[SlotChoice]]  # a node, and the slot choices that a run could use on it
Placement = tuple[NodeState, SlotChoice]  # a node, and the slot choice that was made


class FreeCapacity:
    """What a pool's nodes have free during one pass.

    Free capacity only shrinks during a pass, so a node that a run did not fit need not be tried again.

    Nodes are always tried in the same order, smallest first. So the next pass makes the same promises on the same
    nodes, and a run that started in between cannot have moved them.
    """

    def __init__(self, nodes: Sequence[Node], holders: Iterable[Holder], now: float) -> None:
        self._now = now
        holdings: dict[str, list[tuple[Holder, Share]]] = {node.name: [] for node in nodes}
        for holder in holders:
            for share in holder.shares:
                if share.node in holdings:
                    holdings[share.node].append((holder, share))
        self.nodes = [NodeState(node, holdings[node.name], now) for node in nodes if not node.trouble]
        self.nodes.sort(key=lambda node: (node.prefer_no_schedule, node.layout.capacity))
        self.has_borrowed_or_leaving = any(node.idle != node.timeline.free[0] for node in self.nodes)
        self._layouts = Counter([node.layout for node in self.nodes]).items()
        self._open: dict[tuple[int, int, str | None], list[NodeState]] = {}

    def could_hold(self, ask: Ask) -> bool:
        """Return whether the run would fit if the pool were empty."""
        shape, gpus = ask.shape, ask.shape.gpus
        if ask.only or ask.avoid:
            return len(self._candidates(ask)) >= shape.nodes
        missing = shape.nodes
        for layout, count in self._layouts:
            if slot_choices(layout, shape.millicpus, shape.memory, gpus.count, gpus.model):
                missing -= count
        return missing <= 0

    def could_start(self, ask: Ask) -> bool:
        """Return whether the run fits from now for its whole time, once borrowers are gone."""
        return any(islice(self.lasting(self.open_now(ask), self._now, ask.time), ask.shape.nodes - 1, None))

    def open_now(self, ask: Ask) -> Iterator[Candidate]:
        """Yield the nodes that the run fits at this instant, ignoring promises for later."""
        shape = ask.shape
        # The cache's key leaves out memory, which is asked for in too many sizes.
        millicpus, gpus, model = key = shape.millicpus, shape.gpus.count, shape.gpus.model
        if (nodes := self._open.get(key)) is None:
            nodes = self._open[key] = self.nodes.copy()
        at = 0
        while at < len(nodes):
            node = nodes[at]
            if not node.has_now(slot_choices(node.layout, millicpus, 0, gpus, model)):
                del nodes[at]
                continue
            at += 1
            if _allowed(ask, node) and node.has_now(choices := node.choices_for(shape)):
                yield node, choices

    def lasting(self, candidates: Iterable[Candidate], start: float, time: int | None) -> Iterator[Candidate]:
        """Yield the candidates that stay free from `start` for `time`, each with the slot choices that do."""
        end = start + (time or math.inf)
        for node, choices in candidates:
            if left := [choice for choice in choices if node.timeline.has(choice.need, start, end)]:
                yield node, left

    def earliest(self, ask: Ask, after: float) -> tuple[float, list[Placement]]:
        """Return the first time at which enough nodes are free together, and those nodes. `could_hold` must be true."""
        candidates, length, count = self._candidates(ask), ask.time or math.inf, ask.shape.nodes
        firsts = [-math.inf] * len(candidates)
        while True:
            for at, (node, choices) in enumerate(candidates):
                if firsts[at] < after:
                    firsts[at] = min([node.timeline.earliest(choice.need, after, length) for choice in choices])
            start = nsmallest(count, firsts)[-1]
            ready = (candidate for candidate, first in zip(candidates, firsts, strict=True) if first <= start)
            placements = [(node, left[0]) for node, left in islice(self.lasting(ready, start, ask.time), count)]
            if len(placements) == count:
                return start, placements
            after = start

    def start(self, placements: Sequence[Placement], ask: Ask) -> tuple[Share, ...]:
        """Take the placements from now on, and return the run's share of each node."""
        for node, choice in placements:
            if ask.preemptible:
                node.lent += choice.need
            else:
                node.timeline.take(choice.need, self._now, self._now + (ask.time or ENDLESS))
        return tuple([node.occupy(ask.shape, choice) for node, choice in placements])

    def promise(self, placements: Sequence[Placement], run_id: int, ask: Ask, start: float) -> None:
        """Reserve the placements for a run from `start`."""
        for node, choice in placements:
            node.timeline.take(choice.need, start, start + (ask.time or ENDLESS))
            node.promised_to.append((run_id, ask.shape))
            if start >= ENDLESS:
                # Runs with no time limit may end in any order, so keep other such runs off the slots that are free.
                free_slots = node.timeline.slots_at(_AFTER_ALL_LIMITS)
                node.timeline.take(pack(0, 0, list(map(min, choice.counts, free_slots))), _AFTER_ALL_LIMITS, ENDLESS)

    def _candidates(self, ask: Ask) -> list[Candidate]:
        """Return the nodes that could hold their part of the run if they were empty."""
        shape, gpus = ask.shape, ask.shape.gpus
        known = {
            each: slot_choices(each, shape.millicpus, shape.memory, gpus.count, gpus.model) for each, _ in self._layouts
        }
        nodes = [node for node in self.nodes if _allowed(ask, node)] if ask.only or ask.avoid else self.nodes
        return [(node, choices) for node in nodes if (choices := known[node.layout])]


def vacant_placements(candidates: Iterable[Candidate], count: int) -> list[Placement]:
    """Return placements on the first `count` candidates where no run has to leave first, or [] if there are fewer."""
    placements = []
    for node, choices in candidates:
        if choice := next(filter(node.is_vacant, choices), None):
            placements.append((node, choice))
            if len(placements) == count:
                return placements
    return []


def _allowed(ask: Ask, node: NodeState) -> bool:
    name = node.node.name
    return name not in ask.avoid and (not ask.only or name in ask.only)
