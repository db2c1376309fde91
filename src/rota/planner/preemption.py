"""Chooses which preemptible runs to stop: as few as possible, and then those that lose the least work."""

import math
from collections.abc import Sequence
from itertools import combinations
from operator import attrgetter
from typing import NamedTuple

from rota.planner.fit import Candidate, NodeState, Placement
from rota.planner.history import rate
from rota.planner.slot_choices import SlotChoice
from rota.planner.snapshot import Holder, Preemption

_MAX_SETS = 2000  # how many sets of one size are worth comparing; enough for any among 13 borrowers on a node


class _Loan(NamedTuple):
    """What a borrower has of one node."""

    run_id: int
    amount: int
    loss: float  # the work that preempting it throws away, on all its nodes


class _Eviction(NamedTuple):
    """The borrowers that must leave for one placement, and what that costs."""

    cost: tuple[int, float, bool, int]
    placement: Placement
    loans: Sequence[_Loan]


class Preemptor:
    """Chooses the victims of one pass over one pool."""

    def __init__(self, nodes: Sequence[NodeState], now: float) -> None:
        self._loans = {node: [_loan(holder, amount, now) for holder, amount in node.borrowers] for node in nodes}
        self._places: dict[int, list[tuple[NodeState, _Loan]]] = {}
        for node, loans in self._loans.items():
            for loan in loans:
                self._places.setdefault(loan.run_id, []).append((node, loan))
        self._victims: dict[int, int] = {}  # each victim's id, and the id of the run that it is preempted for
        self._evictions: dict[tuple[Placement, int, int], _Eviction] = {}

    def clear(self, candidates: Sequence[Candidate], count: int, for_run: int) -> list[Placement]:
        """Evict borrowers until `count` of the candidates are free. Each must fit once all its borrowers are gone."""
        left, placements = dict(candidates), []
        for _ in range(count):
            evictions = (self._eviction(node, choice) for node, choices in left.items() for choice in choices)
            best = min(evictions, key=attrgetter("cost"))
            for loan in best.loans:
                self._evict(loan.run_id, for_run)
            placements.append(best.placement)
            del left[best.placement[0]]
        return placements

    def preemptions(self) -> list[Preemption]:
        """Return the pass's preemptions, at its end. A victim is spared if a later and larger one has freed enough."""
        for run_id in sorted(self._victims, key=lambda run_id: -self._places[run_id][0][1].loss):
            places = self._places[run_id]
            if all(node.timeline.fits(loan.amount, node.spare) for node, loan in places):
                del self._victims[run_id]
                for node, loan in places:
                    node.lent += loan.amount
        return [Preemption(*pair) for pair in self._victims.items()]

    def _evict(self, run_id: int, for_run: int) -> None:
        self._victims[run_id] = for_run
        for node, loan in self._places[run_id]:
            self._loans[node].remove(loan)
            node.lent -= loan.amount

    def _eviction(self, node: NodeState, choice: SlotChoice) -> _Eviction:
        key = (node, choice), node.spare, node.lent
        if (eviction := self._evictions.get(key)) is None:
            loans = _fewest_victims(node, choice.need, self._loans[node])
            # Ties go to the fullest node, which leaves larger gaps to the runs that they were cleared for.
            cost = len(loans), _loss(loans), not node.is_vacant(choice), node.spare
            eviction = self._evictions[key] = _Eviction(cost, (node, choice), loans)
        return eviction


def _loan(holder: Holder, amount: int, now: float) -> _Loan:
    return _Loan(holder.run_id, amount, rate(holder.ask) * max(now - holder.since, 0))


def _loss(loans: Sequence[_Loan]) -> float:
    return sum(loan.loss for loan in loans)


def _fewest_victims(node: NodeState, need: int, loans: Sequence[_Loan]) -> Sequence[_Loan]:
    """Return the smallest set of loans that frees `need`, and of those the one that loses the least work."""
    fits, spare = node.timeline.fits, node.spare

    def enough(chosen: Sequence[_Loan]) -> bool:
        return fits(need, spare + sum([loan.amount for loan in chosen]))

    for size in range(len(loans) + 1):
        if math.comb(len(loans), size) > _MAX_SETS:
            break
        if sets := list(filter(enough, combinations(loans, size))):
            return min(sets, key=_loss)
    # Too many to compare: start from all of them, and spare whoever can be, smallest first.
    chosen = list(loans)
    for loan in sorted(loans, key=lambda loan: (loan.amount, -loan.loss)):
        if enough(others := [other for other in chosen if other is not loan]):
            chosen = others
    return chosen
