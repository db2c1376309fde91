"""The arithmetic of credits: rates, costs, holds and balances. Amounts are in millionths, and rates are hourly."""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fractions import Fraction
from typing import NamedTuple

from rota.model.credits import Prices
from rota.model.gpus import GpuRequest, SlotKind
from rota.model.limits import Scope
from rota.model.nodes import Node, Shape, Share
from rota.model.runs import Attempt, Cause
from rota.model.units import CORE, GIB, whole_cores

HOUR = 3600
HOURS_A_MONTH = 730  # a twelfth of a year


def rate_of(prices: Prices, shares: Sequence[Share], nodes: Sequence[Node]) -> int:
    """Return an instance's price for an hour."""
    names = {share.node for share in shares}
    kinds = {slot.uuid: slot.kind for node in nodes if node.name in names for slot in node.slots}
    gpus = sum(_slot_rate(prices, kinds[uuid]) for share in shares for uuid in share.slots)
    return round(gpus + sum(_host_rate(prices, share) for share in shares))


def placed_rate(prices: Prices, shape: Shape, shares: Sequence[Share], nodes: Sequence[Node], most: int) -> int:
    """Return the rate of an attempt that was admitted at `most`, once its engine has said where it runs.

    It costs more only if it was given more than its shape, as a Slurm site's own defaults may do.
    """
    known = {slot.uuid for node in nodes for slot in node.slots}
    identified = all(len(known.intersection(share.slots)) == len(share.slots) >= share.gpueq for share in shares)
    if not identified or (shape.gpus.count and not any(share.slots for share in shares)):
        return most
    cores = whole_cores(shape.millicpus) * CORE
    larger = len(shares) > shape.nodes or any(
        share.millicpus > cores or share.memory > shape.memory or len(share.slots) > shape.gpus.count
        for share in shares
    )
    return rate_of(prices, shares, nodes) if larger else min(most, rate_of(prices, shares, nodes))


def highest_rate(prices: Prices, shape: Shape, nodes: Sequence[Node]) -> int:
    """Return the most that an instance of this shape could cost, before it is known which slots it gets."""
    count = shape.gpus.count
    rates = (sorted(_slot_rate(prices, slot.kind) for slot in node.slots_for(shape.gpus)) for node in nodes)
    gpus = max((sum(each[-count:]) for each in rates), default=0) if count else 0
    return round((gpus + _host_rate(prices, shape)) * shape.nodes)


def _host_rate(prices: Prices, size: Shape | Share) -> Fraction:
    return Fraction(prices.cpu * size.millicpus, CORE) + Fraction(prices.memory * size.memory, GIB)


def _slot_rate(prices: Prices, kind: SlotKind) -> Fraction:
    model = _priced_as(prices, kind)
    return (prices.models[model] if model else prices.gpu) * kind.gpueq


def _priced_as(prices: Prices, kind: SlotKind) -> str | None:
    """Return the model whose price applies to a slot.

    A MIG profile goes before its card, and a longer name before a shorter.
    """
    for named in (kind, SlotKind(kind.model)):
        if models := [model for model in prices.models if GpuRequest(1, model).accepts(named)]:
            return max(models, key=len)
    return None


def storage_rate(prices: Prices, size: int) -> int:
    """Return a volume's price for an hour."""
    return round(Fraction(prices.volume * size, GIB * HOURS_A_MONTH))


def unused_models(prices: Prices, nodes: Sequence[Node]) -> list[str]:
    """Return the priced models that match no slot, and so may be misspelt."""
    used = {_priced_as(prices, kind) for kind in {slot.kind for node in nodes for slot in node.slots}}
    return [model for model in prices.models if model not in used]


def cost(rate: int, seconds: float) -> int:
    return round(rate * max(seconds, 0) / HOUR)


def needed_to_start(rate: int, stated_time: int | None) -> int:
    """Return the balance that a run needs to start: the cost of all its stated time.

    Work that states no time starts on any balance, and stops when that runs out.
    """
    return cost(rate, stated_time) if stated_time else min(rate, max(cost(rate, 1), 1))


def charged_until(attempt: Attempt, now: float) -> float:
    """Return the time up to which an attempt is charged.

    A loss may be found long after it happened, so a lost attempt pays no more than it held, unless it rented machines.
    """
    if not attempt.outcome:
        return now
    found_late = attempt.outcome.cause in (Cause.LOST, Cause.UNKNOWN)
    if found_late and attempt.rate and attempt.started_at and not attempt.billed_from:
        return min(attempt.outcome.at, attempt.started_at + attempt.held * HOUR / attempt.rate)
    return attempt.outcome.at - (0 if attempt.billed_from else attempt.outcome.held_up)


def cost_so_far(attempt: Attempt, now: float) -> int:
    since = attempt.charged_from
    return 0 if since is None else cost(attempt.rate, charged_until(attempt, now) - since)


def rolling_hold(attempt: Attempt, time_limit: int | None, now: float) -> int:
    """Return the hold wanted for a run that states no time: its cost up to an hour from now, or to `max_runtime`."""
    ahead = cost_so_far(attempt, now) + attempt.rate
    return min(ahead, cost(attempt.rate, time_limit)) if time_limit else ahead


def more_for(payer: Scope) -> str:
    """Return the words for what an admin can give a payer that is short of credits."""
    return {"pool": "a larger budget", "member": "a larger allowance"}.get(payer.kind, "a grant")


class MonthPart(NamedTuple):
    """The part of an interval that falls in one month, and its cost."""

    month: str
    end: float
    seconds: float
    cost: int


def month_of(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m}"


def next_month(time: float) -> float:
    day = datetime.fromtimestamp(time, UTC)
    return datetime(day.year + day.month // 12, day.month % 12 + 1, 1, tzinfo=UTC).timestamp()


def by_month(rate: int, start: float, end: float) -> Iterator[MonthPart]:
    """Split an interval at the ends of months. The parts' costs add up to the whole cost exactly."""
    since, end = start, max(start, end)
    while True:
        until = min(next_month(since), end)
        yield MonthPart(month_of(since), until, until - since, cost(rate, until - start) - cost(rate, since - start))
        if until == end:
            return
        since = until


class Balance(NamedTuple):
    available: int | None  # None if there is no budget
    held: int
    spent: int  # this month


@dataclass
class Books:
    """One payer's ledger lines, added up."""

    granted: int = 0  # less what was taken back
    grants_left: int = 0  # negative when overdrawn
    from_allowance: Counter[str] = field(default_factory=Counter)  # by month
    charged: Counter[str] = field(default_factory=Counter)

    def enter(self, month: str, granted: int, from_allowance: int, from_grants: int) -> None:
        self.granted += granted
        self.grants_left += granted - from_grants
        self.from_allowance[month] += from_allowance
        self.charged[month] += from_allowance + from_grants

    def allowance_left(self, allowance: int, month: str) -> int:
        return max(allowance - self.from_allowance[month], 0)

    def split(self, allowance: int | None, month: str, amount: int) -> tuple[int, int]:
        """Return how much of a charge the month's allowance pays, and how much grants pay."""
        if allowance is None:
            return amount, 0
        from_allowance = min(self.allowance_left(allowance, month), amount)
        return from_allowance, amount - from_allowance

    def repayable(self, allowance: int, month: str) -> int:
        """Return how much of an overdraft the month's allowance can pay."""
        return min(self.allowance_left(allowance, month), max(-self.grants_left, 0))


class Holds:
    """The credits that one payer's live attempts hold.

    They are running totals, so a balance needs no walk over the attempts.
    """

    def __init__(self) -> None:
        self._attempts: dict[int, Attempt] = {}  # by run
        self._held = 0
        self._paid_until: list[tuple[float, int]] = []  # when each run's hold is used up, in order
        self._as_of = 0.0
        self._earlier = Counter[str]()  # what they ran up in each month before that of `_as_of`

    def put(self, attempt: Attempt) -> None:
        """Add a priced attempt, in place of its run's earlier entry."""
        self.discard(attempt.id.run)
        self._attempts[attempt.id.run] = attempt
        self._held += attempt.held
        insort(self._paid_until, _paid_until(attempt))
        self._earlier.update(_earlier_costs(attempt, self._as_of))

    def discard(self, run_id: int) -> None:
        if attempt := self._attempts.pop(run_id, None):
            self._held -= attempt.held
            del self._paid_until[bisect_left(self._paid_until, _paid_until(attempt))]
            self._earlier.subtract(_earlier_costs(attempt, self._as_of))

    def balance(self, books: Books, allowance: int | None, now: float) -> Balance:
        """Return the payer's balance. What was run up in earlier months goes to those months' allowances first."""
        month = month_of(now)
        held = self._held + self._overrun(now)
        if allowance is None:
            return Balance(None, held, books.charged[month])
        if month != month_of(self._as_of):
            self._as_of, self._earlier = now, Counter()
            for attempt in self._attempts.values():
                self._earlier.update(_earlier_costs(attempt, now))
        held -= sum(min(amount, books.allowance_left(allowance, past)) for past, amount in self._earlier.items())
        return Balance(books.allowance_left(allowance, month) + books.grants_left - held, held, books.charged[month])

    def _overrun(self, now: float) -> int:
        """Return what attempts have used beyond their holds."""
        used_up = self._paid_until[: bisect_left(self._paid_until, (now + 1, 0))]
        attempts = (self._attempts[run_id] for _, run_id in used_up)
        return sum(max(cost_so_far(attempt, now) - attempt.held, 0) for attempt in attempts)


def _paid_until(attempt: Attempt) -> tuple[float, int]:
    since = math.inf if attempt.charged_from is None else attempt.charged_from
    return since + attempt.held * HOUR / attempt.rate, attempt.id.run


def _earlier_costs(attempt: Attempt, now: float) -> dict[str, int]:
    if attempt.charged_from is None or attempt.charged_from >= now:
        return {}
    month = month_of(now)
    return {part.month: part.cost for part in by_month(attempt.rate, attempt.charged_from, now) if part.month != month}
