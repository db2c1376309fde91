"""Takes room back from preemptible work: from as few runs as it can, and then those that lose least."""

import math
from collections.abc import Sequence
from itertools import combinations
from operator import attrgetter
from typing import NamedTuple

from rota.planner.fit import NodeState, Option, Seat
from rota.planner.history import rate
from rota.planner.slot_choices import SlotChoice
from rota.planner.snapshot import Holder, Preemption

_MAX_SETS = 2000  # how many sets of one size are worth comparing; enough for any among 13 borrowers on a node


class _Loan(NamedTuple):
    """What a borrower has of one node."""

    run_id: int
    amount: int
    loss: float  # the work that preempting it throws away, on all its nodes


class _Offer(NamedTuple):
    cost: tuple[int, float, bool, int]
    seat: Seat
    loans: Sequence[_Loan]


class Preemptor:
    def __init__(self, nodes: Sequence[NodeState], now: float) -> None:
        self._loans = {node: [_loan(holder, amount, now) for holder, amount in node.borrowers] for node in nodes}
        self._places: dict[int, list[tuple[NodeState, _Loan]]] = {}
        for node, loans in self._loans.items():
            for loan in loans:
                self._places.setdefault(loan.run_id, []).append((node, loan))
        self._victims: dict[int, int] = {}  # for whom each leaves
        self._offers: dict[tuple[Seat, int, int], _Offer] = {}

    def clear(self, options: Sequence[Option], count: int, for_run: int) -> list[Seat]:
        """Make `count` of `options` spare. Each must have room once all its borrowers are gone."""
        left, seats = dict(options), []
        for _ in range(count):
            offers = (self._offer(node, way) for node, choices in left.items() for way in choices)
            best = min(offers, key=attrgetter("cost"))
            for loan in best.loans:
                self._evict(loan.run_id, for_run)
            seats.append(best.seat)
            del left[best.seat[0]]
        return seats

    def preemptions(self) -> list[Preemption]:
        """Ends the reclaiming. A victim whose room a later and larger one has made needless is spared."""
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

    def _offer(self, node: NodeState, way: SlotChoice) -> _Offer:
        key = (node, way), node.spare, node.lent
        if (offer := self._offers.get(key)) is None:
            loans = _fewest(node, way.need, self._loans[node])
            # The tightest of equals leaves larger gaps to the runs that they were cleared for.
            cost = len(loans), _loss(loans), not node.is_vacant(way), node.spare
            offer = self._offers[key] = _Offer(cost, (node, way), loans)
        return offer


def _loan(holder: Holder, amount: int, now: float) -> _Loan:
    return _Loan(holder.run_id, amount, rate(holder.ask) * max(now - holder.since, 0))


def _loss(loans: Sequence[_Loan]) -> float:
    return sum(loan.loss for loan in loans)


def _fewest(node: NodeState, need: int, loans: Sequence[_Loan]) -> Sequence[_Loan]:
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
