"""Admission: decides who may use which pool, within which limits, and who pays."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from rota.model.errors import NotAllowed, NotFound, Refused, Unavailable
from rota.model.people import UNKNOWN_TEAM, Person
from rota.model.requests import Attachment, Grant, Request
from rota.model.runs import Run
from rota.model.words import format_credits
from rota.server.core.hooks import Candidate, Hooks
from rota.server.core.permissions import require_member
from rota.server.core.pool_state import PoolState
from rota.server.people.directory import Directory
from rota.server.pools.computes import Computes
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import cost, cost_so_far, highest_rate, more_for
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.quotas.policy import within_limits
from rota.server.quotas.pricing import Pricing
from rota.server.runs.submit.node_choice import grant_on, grant_rented


class Admission:
    def __init__(
        self,
        directory: Directory,
        limits: Limits,
        ledger: Ledger,
        pools: Pools,
        computes: Computes,
        pricing: Pricing,
        hooks: Hooks,
    ) -> None:
        self._hooks = hooks
        self._computes, self._pricing = computes, pricing
        self._directory, self._limits, self._ledger, self._pools = directory, limits, ledger, pools

    def grant(self, person: Person, request: Request, now: float) -> Grant:
        """Choose a pool and return the request's grant in it. Refuse a request that could never start."""
        pool = request.pool
        if request.spill:
            self.spilled(person, request, now)
        if pool is None and request.compute is not None:
            pool = self._computes.pool_of(self._computes[request.compute])
        for choose in self._hooks.choose_pool:
            if pool is None:
                pool = choose(request)
        try:
            if (state := self._pools.known_as(pool)).engine.abilities.rents and pool is None:
                raise Refused(f"Pool {state.pool.name} spends real money, so it is used only with --pool.")
            return self._grant_in(state, person, request, now)
        except (Refused, NotAllowed, Unavailable) as refusal:
            if not request.movable:
                raise
            if other := next(self.alternatives(person, request, now), None):
                return other
            if other := next(self._everywhere(person, request, now), None):  # it costs more, or needs shipping
                raise type(refusal)(f"{str(refusal).splitlines()[0]}\nIt fits with --pool {other.pool}.") from None
            raise

    def spilled(self, person: Person, request: Request, now: float) -> Grant:
        """Return the request's grant in the pool that it may spill to."""
        assert request.spill
        return self._grant_in(self._pools[request.spill.pool], person, request, now)

    def regrant(self, run: Run, request: Request, now: float) -> Grant:
        """Return a new grant for a run in its present pool, under the present rules."""
        return self._grant_in(self._pools[run.grant.pool], self.owner(run), request, now)

    def recheck(self, run: Run, now: float) -> Grant:
        """Validate a waiting run that is about to start, and return its grant with the time that it has left.

        Its owner, their teams or their limits may have changed since it was submitted. If its payer has lost its
        budget, another pays, or the run would escape its owner's.
        """
        person, grant = self.owner(run), run.grant
        self._team(person, replace(run.request, team=grant.team), self._pools[grant.pool])
        for validate in self._hooks.validate_start:
            validate(Candidate(person, run.request, grant.team, self._pools[grant.pool], grant.image))
        if grant.payer.kind != "user" and self._ledger.allowance(grant.payer, now) is None:
            grant = replace(grant, payer=self._ledger.payer(person, grant.team, grant.project, now))
        within = within_limits(run.request, replace(grant, time=run.request.time), person, self._limits.rules(now))
        return replace(grant, time=within.time and max(within.time - run.spent, 1))

    def alternatives(self, person: Person, request: Request, now: float) -> Iterator[Grant]:
        """Yield a grant in each pool that Rota may choose for the request by itself.

        Such a pool accepts it, can see its folder, rents no machines, and costs no more than the default pool.
        """
        prices = self._pools[None].pool.prices
        for granted in self._everywhere(person, request, now):
            state = self._pools[granted.pool]
            sees = (request.shipment or state.reaches(request.folder)) and not state.engine.abilities.rents
            at_default_prices = highest_rate(prices, granted.shape, state.inventory.nodes)
            if sees and self._pricing.highest_rate(granted.pool, granted.shape) <= at_default_prices:
                yield granted

    def _everywhere(self, person: Person, request: Request, now: float) -> Iterator[Grant]:
        """Yield a grant in each pool that would accept the request."""
        for state in self._pools:
            with suppress(Refused, NotAllowed, Unavailable):
                yield self._grant_in(state, person, request, now)

    def _grant_in(self, state: PoolState, person: Person, request: Request, now: float) -> Grant:
        image = None if request.build else request.image or state.pool.image
        if not image and state.engine.abilities.needs_image:
            raise Refused(
                f"Pool {state.pool.name} runs only images. Give one with --image.\n"
                f"An admin can set its default with `rota pool set {state.pool.name} image=IMAGE`."
            )
        if image and not state.engine.abilities.images:
            raise Refused(f"Pool {state.pool.name} cannot run images. Leave out --image, or choose another --pool.")
        if state.error and not (state.inventory.nodes or state.inventory.market):
            raise Unavailable(f"Pool {state.pool.name} is unreachable: {state.error}")
        if request.attachment is not Attachment.NONE and not state.engine.abilities.attaches:
            raise Refused(f"Pool {state.pool.name} cannot run work in the foreground. Use `rota submit`.")
        if person.uid is None:
            raise Refused(
                f"{person.name} has no Unix account to run as. An admin can `rota user set` --account or --uid."
            )
        team = self._team(person, request, state)
        for validate in (*self._hooks.validate_grant, *self._hooks.validate_start):
            validate(Candidate(person, request, team, state, image))
        payer = self._ledger.payer(person, team, request.project, now)
        compute = self._computes.for_job(request, state.pool.name)
        if market := state.inventory.market:
            request, granted = grant_rented(request, state.pool.name, market)
        else:
            request, granted = grant_on(compute, request, state.pool.name, state.nodes_for(request.pool))
        granted = replace(granted, team=team, project=request.project)
        granted = replace(within_limits(request, granted, person, self._limits.rules(now)), payer=payer, image=image)
        self._pricing.require_credits(request, granted, now)
        return granted

    def retimed(self, limits: Sequence[tuple[Run, int | None]], now: float) -> list[Run]:
        """Return runs of one payer, each with its new time limit and the credits held for that.

        If one limit is too long, all are refused. As with a price, the caller must take the holds before any `await`.
        """
        runs, more, rules = [], 0, self._limits.rules(now)
        for run, seconds in limits:
            request = replace(run.request, time=seconds and seconds + run.spent)
            allowed = within_limits(request, replace(run.grant, time=request.time), self.owner(run), rules).time
            run = replace(run, request=request, grant=replace(run.grant, time=allowed and max(allowed - run.spent, 1)))
            if attempt := run.attempt:
                held = cost(attempt.rate, seconds) if seconds else attempt.held
                more += max(held - max(attempt.held, cost_so_far(attempt, now)), 0)
                run = run.with_attempt(replace(attempt, held=held, retimed=True))
            else:
                self._pricing.require_credits(request, run.grant, now)
            runs.append(run)
        for payer in runs[0].grant.payers if more else ():
            if (left := self._ledger.available(payer, now)) is not None and more > left:
                raise Refused(
                    f"That costs up to {format_credits(more)} more, and {payer} has {format_credits(max(left, 0))} "
                    f"available.\nAsk for less time, or ask an admin for {more_for(payer)}."
                )
        return runs

    def owner(self, run: Run) -> Person:
        """Return a run's owner, or refuse if they are no longer a user."""
        if not (person := self._directory.people[run.owner]).active:
            raise NotFound(f"There is no user {run.user} any more, so the runs that were theirs cannot start.")
        return person

    def _team(self, person: Person, request: Request, state: PoolState) -> str | None:
        """Return the request's team: the one it names, its project's, or the person's first that may use the pool."""
        usual = state.pool.first_allowed(person.teams)
        team = None if request.team is None else self._directory.team(request.team).name
        if request.account and not team and self._directory.teams:
            try:
                team = self._directory.team_known_as(request.account, person).name
            except NotFound:
                if not state.engine.abilities.takes_sbatch_options:  # a real Slurm has accounts of its own
                    raise
        if request.project is not None and (owner := self._directory.project(request.project).team):
            if owner == UNKNOWN_TEAM:
                raise NotAllowed(
                    f"Project {request.project} is closed, because its record was damaged.\n"
                    f"An admin opens it with `rota project add {request.project}`, and its --team if it had one."
                )
            if team not in (None, owner):
                raise Refused(f"Project {request.project} is team {owner}'s, not team {team}'s. Leave out --team.")
            team = owner
        require_member(person, team or None)
        team = team or usual
        state.pool.require_open_to(team)
        return team
