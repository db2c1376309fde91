"""The terms on which work is taken and started: who may use what, within which limits, paid by whom."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from rota.control.computes import Computes
from rota.control.directory import Directory
from rota.control.ledger import Ledger
from rota.control.limits import Limits
from rota.control.pools import Pools, PoolState
from rota.control.queue import Claim
from rota.model.computes import NodeChoice
from rota.model.credits import Price
from rota.model.errors import NotAllowed, NotFound, Refused, Unavailable
from rota.model.limits import HELD_KEYS, Scope
from rota.model.nodes import Shape, Share
from rota.model.people import Person
from rota.model.requests import Attachment, Grant, Request
from rota.model.runs import Run
from rota.model.words import format_credits, listed
from rota.policy.choices import barred_nodes, grant_on
from rota.policy.credits import HOUR, cost, cost_so_far, highest_rate, more_for, needed_to_start, next_month, rate_of
from rota.policy.limits import within_limits
from rota.policy.snapshot import Ask, Cap


class Terms:
    def __init__(self, directory: Directory, limits: Limits, ledger: Ledger, pools: Pools, computes: Computes) -> None:
        self._computes = computes
        self._directory, self._limits, self._ledger, self._pools = directory, limits, ledger, pools

    def grant(self, person: Person, request: Request, now: float) -> Grant:
        """Refuses what could never start as things stand."""
        pool = request.pool
        if pool is None and request.compute is not None:
            pool = self._computes.pool_of(self._computes[request.compute])
        try:
            return self._grant_in(self._pools.known_as(pool), person, request, now)
        except (Refused, NotAllowed, Unavailable):
            if request.movable and (other := next(self.alternatives(person, request, now), None)):
                return other
            raise

    def regrant(self, run: Run, request: Request, now: float) -> Grant:
        """In the pool that it has, under today's rules."""
        return self._grant_in(self._pools[run.grant.pool], self.owner(run), request, now)

    def alternatives(self, person: Person, request: Request, now: float) -> Iterator[Grant]:
        """In each pool that would take it, sees its folder, and costs no more than the default one."""
        default = self._pools[None].pool
        for state in self._pools:
            if not (request.shipment or state.reaches(request.folder)):
                continue
            with suppress(Refused, NotAllowed, Unavailable):
                granted = self._grant_in(state, person, request, now)
                at_default_prices = highest_rate(default.prices, granted.shape, state.inventory.nodes)
                if self.highest_rate(granted.pool, granted.shape) <= at_default_prices:
                    yield granted

    def _grant_in(self, state: PoolState, person: Person, request: Request, now: float) -> Grant:
        image = request.image or state.pool.image
        if image and not state.engine.abilities.images:
            raise Refused(f"Pool {state.pool.name} cannot run images. Leave out --image, or choose another --pool.")
        if state.trouble and not state.inventory.nodes:
            raise Unavailable(f"Pool {state.pool.name} is unreachable: {state.trouble}")
        if request.attachment is not Attachment.NONE and not state.engine.abilities.attaches:
            raise Refused(f"Pool {state.pool.name} cannot run work in the foreground. Use `rota submit`.")
        if person.uid is None:
            raise Refused(
                f"{person.name} has no Unix account to run as. An admin can `rota user set` --account or --uid."
            )
        team = self._team(person, request, state)
        payer = self._ledger.payer(person, team, request.project, now)
        compute = self._computes.for_job(request, state.pool.name)
        request, granted = grant_on(compute, request, state.pool.name, state.inventory.nodes)
        granted = replace(granted, team=team, project=request.project)
        granted = replace(within_limits(request, granted, person, self._limits.rules(now)), payer=payer, image=image)
        self._require_credits(request, granted, now)
        return granted

    def retimed(self, limits: Sequence[tuple[Run, int | None]], now: float) -> list[Run]:
        """Each of one payer's runs with its new time limit, and the hold for that. Refuses all if one is too long.

        As with `price`, whoever calls this takes the holds before any `await`.
        """
        runs, more, rules = [], 0, self._limits.rules(now)
        for run, seconds in limits:
            request = replace(run.request, time=seconds)
            allowed = within_limits(request, replace(run.grant, time=seconds), self.owner(run), rules).time
            run = replace(run, request=request, grant=replace(run.grant, time=allowed))
            if attempt := run.attempt:
                held = cost(attempt.rate, seconds) if seconds else attempt.held
                more += max(held - max(attempt.held, cost_so_far(attempt, now)), 0)
                run = run.with_attempt(replace(attempt, held=held, retimed=True))
            else:
                self._require_credits(request, run.grant, now)
            runs.append(run)
        for payer in runs[0].grant.payers if more else ():
            if (left := self._ledger.available(payer, now)) is not None and more > left:
                raise Refused(
                    f"That costs up to {format_credits(more)} more, and {payer} has {format_credits(max(left, 0))} "
                    f"available.\nAsk for less time, or ask an admin for {more_for(payer)}."
                )
        return runs

    def owner(self, run: Run) -> Person:
        """Refuses if they are no longer a user."""
        return self._directory.person(run.user)

    def next_change(self, now: float) -> float:
        """When limits or balances next change by the clock alone."""
        return min(self._limits.next_expiry(now) or math.inf, next_month(now))

    def weigh(self, claims: Iterable[Claim], now: float) -> tuple[dict[Claim, Ask], dict[Scope, list[Cap]]]:
        """For the planner: each claim with what can change while it waits, and the caps that they are under."""
        asks, rates = {}, dict[tuple[str, Shape], int]()
        barred: dict[tuple[str, NodeChoice], frozenset[str]] = {}
        for claim in claims:
            ask = claim.ask
            if (ask.pool, ask.shape) not in rates:
                rates[ask.pool, ask.shape] = self.highest_rate(ask.pool, ask.shape)
            needed, priority = needed_to_start(rates[ask.pool, ask.shape], claim.stated_time), self._priority(ask)
            if (ask.pool, claim.choice) not in barred:
                barred[ask.pool, claim.choice] = barred_nodes(claim.choice, self._pools[ask.pool].inventory.nodes)
            avoid = barred[ask.pool, claim.choice]
            plain = not (needed or priority or avoid)
            asks[claim] = ask if plain else replace(ask, credits=needed, priority=priority, avoid=avoid)
        caps = self._held_caps({(claim.ask.user, claim.ask.team, claim.project) for claim in asks}, now)
        for payer in {payer for claim, ask in asks.items() if ask.credits for payer in claim.payers}:
            if (available := self._ledger.available(payer, now)) is not None:
                caps[payer.budget] = [Cap(payer.budget, "credits", available)]
        return asks, caps

    def price(self, run: Run, shares: Sequence[Share], now: float) -> Price | None:
        """What an attempt would pay and hold. None if there is not the money.

        Whoever calls this takes the hold before any `await`, which makes the check and the taking one step.
        """
        state, stated = self._pools[run.grant.pool], run.request.time
        if shares and state.pool.prices:
            rate = rate_of(state.pool.prices, shares, state.inventory.nodes)
        else:
            rate = self.highest_rate(run.grant.pool, run.grant.shape)
        if not rate:
            return Price(0, 0)
        lefts = [left for payer in run.grant.payers if (left := self._ledger.available(payer, now)) is not None]
        if any(left < needed_to_start(rate, stated) for left in lefts):
            return None
        return Price(
            rate, cost(rate, stated) if stated else min([cost(rate, min(run.grant.time or HOUR, HOUR)), *lefts])
        )

    def _team(self, person: Person, request: Request, state: PoolState) -> str | None:
        """The team that it names or its project has, or else the first of the person's that may use the pool."""
        open_to = state.pool.teams
        team = None if request.team is None else self._directory.team(request.team).name
        if request.account and not team and self._directory.teams:
            # A real Slurm has accounts of its own.
            with suppress(*[NotFound] if state.engine.abilities.is_slurm else []):
                team = self._directory.team_known_as(request.account, person).name
        if request.project is not None and (owner := self._directory.project(request.project).team):
            if team not in (None, owner):
                raise Refused(f"Project {request.project} is team {owner}'s, not team {team}'s. Leave out --team.")
            team = owner
        if team and team not in person.teams:
            raise NotAllowed(f"You are not in team {team}. An admin can add you with `rota user set`.")
        team = team or next((each for each in person.teams if each in open_to or not open_to), None)
        if open_to and team not in open_to:
            raise NotAllowed(f"Pool {state.pool.name} is open only to these teams: {listed(open_to)}. Ask an admin.")
        return team

    def _require_credits(self, request: Request, granted: Grant, now: float) -> None:
        """What other runs hold may come back, so a run that needs that waits for it and is not refused."""
        needed = needed_to_start(self.highest_rate(granted.pool, granted.shape), request.time)
        for payer in granted.payers if needed else ():
            available, held, _ = self._ledger.balance(payer, now)
            if available is not None and needed > available + held:
                raise _unaffordable(payer, needed, available + held, request.time)

    def highest_rate(self, pool: str, shape: Shape) -> int:
        state = self._pools[pool]
        return highest_rate(state.pool.prices, shape, state.inventory.nodes) if state.pool.prices else 0

    def _priority(self, ask: Ask) -> int:
        team = self._directory.teams.get(ask.team) if ask.team else None
        return self._directory.person(ask.user, past=True).priority + (team.priority if team else 0)

    def _held_caps(self, owners: Iterable[tuple[str, str | None, str | None]], now: float) -> dict[Scope, list[Cap]]:
        rules, caps = self._limits.rules(now), dict[Scope, list[Cap]]()
        found = (
            Cap(limit.scope, key, limit.value)
            for user, team, project in owners
            for key in HELD_KEYS
            for limit in rules.on_run(self._directory.person(user, past=True), team, project, key)
            if limit.value is not None
        )
        for cap in dict.fromkeys(found):
            caps.setdefault(cap.scope, []).append(cap)
        return caps


def _unaffordable(payer: Scope, needed: int, left: int, stated_time: int | None) -> Refused:
    need = f"This costs up to {format_credits(needed)}" if stated_time else "This is not free"
    admin = f"an admin for {more_for(payer)}."
    if left <= 0:
        has = f"is overdrawn by {format_credits(-left)}" if left else "has no credits left"
        return Refused(f"{need}, and {payer} {has}.\nAsk {admin}")
    has = f"has {format_credits(left)} left: {format_credits(needed - left)} too few"
    return Refused(f"{need}, and {payer} {has}.\nAsk for less time or fewer GPUs, or ask {admin}")
