"""Prices a run, and checks that its payers can afford it."""

from collections.abc import Sequence

from rota.model.credits import Price
from rota.model.errors import Refused
from rota.model.limits import Scope
from rota.model.nodes import Shape, Share
from rota.model.requests import Grant, Request
from rota.model.runs import Run
from rota.model.words import format_credits
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import HOUR, cost, highest_rate, more_for, needed_to_start, rate_of
from rota.server.quotas.ledger import Ledger


class Pricing:
    def __init__(self, ledger: Ledger, pools: Pools) -> None:
        self._ledger, self._pools = ledger, pools

    def price(self, run: Run, shares: Sequence[Share], now: float) -> Price | None:
        """Return what an attempt would pay and hold, or None if its payers lack the credits.

        The caller must take the hold before any `await`, which makes the check and the taking one step.
        """
        state, stated = self._pools[run.grant.pool], run.request.time and run.grant.time
        if shares and state.pool.prices:
            rate = rate_of(state.pool.prices, shares, state.inventory.nodes)
        else:
            rate = self.highest_rate(run.grant.pool, run.grant.shape)
        if not rate:
            return Price(0, 0)
        balances = [left for payer in run.grant.payers if (left := self._ledger.available(payer, now)) is not None]
        if any(left < needed_to_start(rate, stated) for left in balances):
            return None
        if stated:
            return Price(rate, cost(rate, stated))
        first_hour = cost(rate, min(run.grant.time or HOUR, HOUR))
        return Price(rate, min([first_hour, *balances]))

    def highest_rate(self, pool: str, shape: Shape) -> int:
        state = self._pools[pool]
        if market := state.inventory.market:
            return market.highest_rate(shape)
        return highest_rate(state.pool.prices, shape, state.inventory.nodes) if state.pool.prices else 0

    def require_credits(self, request: Request, granted: Grant, now: float) -> None:
        """Refuse a run that its payers could never afford.

        Credits that other runs hold may come back, so a run that needs those waits and is not refused.
        """
        needed = needed_to_start(self.highest_rate(granted.pool, granted.shape), request.time)
        if not needed:
            return
        for payer in granted.payers:
            available, held, _ = self._ledger.balance(payer, now)
            if available is not None and needed > available + held:
                raise _unaffordable(payer, needed, available + held, request.time)


def _unaffordable(payer: Scope, needed: int, left: int, stated_time: int | None) -> Refused:
    need = f"This costs up to {format_credits(needed)}" if stated_time else "This is not free"
    admin = f"an admin for {more_for(payer)}."
    if left <= 0:
        has = f"is overdrawn by {format_credits(-left)}" if left else "has no credits left"
        return Refused(f"{need}, and {payer} {has}.\nAsk {admin}")
    has = f"has {format_credits(left)} left: {format_credits(needed - left)} too few"
    return Refused(f"{need}, and {payer} {has}.\nAsk for less time or fewer GPUs, or ask {admin}")
