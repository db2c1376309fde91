"""The credits that one payer's live attempts hold, kept as running totals so that a balance needs no walk over them."""

import math
from bisect import bisect_left, insort
from collections import Counter

from rota.model.runs import Attempt
from rota.policy.credits import HOUR, Balance, Books, by_month, cost_so_far, month_of


class Holds:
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
