"""Reports on people's limits, credits and usage."""

import time
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from rota.model.credits import LedgerLine, Usage
from rota.model.limits import HELD_KEYS, TOTAL, Scope
from rota.model.people import Person, Principal
from rota.server.attempts.gpu_use import GpuUseTracker
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_admin, require_self
from rota.server.core.store.history import Spender
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import Balance
from rota.server.quotas.ledger import Ledger, lines_of
from rota.server.quotas.limits import Limits
from rota.server.quotas.policy import Limit
from rota.server.scheduler.queue import Queue


class Statement(NamedTuple):
    """One payer's balance, allowance and grants."""

    payer: Scope
    balance: Balance
    allowance: int | None
    grants_left: int
    instead: Scope | None  # for a user, the team that pays for their runs in their place

    @property
    def warnings(self) -> list[str]:
        if not self.instead:
            return []
        return [f"The runs of {self.payer} are paid by {self.instead}, which has a budget and so comes first."]


class Reports:
    def __init__(
        self,
        store: Store,
        live: LiveRuns,
        queue: Queue,
        directory: Directory,
        pools: Pools,
        limits: Limits,
        ledger: Ledger,
        gpu_use: GpuUseTracker,
        hooks: Hooks,
    ) -> None:
        self._hooks = hooks
        self._store, self._live, self._queue, self._directory = store, live, queue, directory
        self._pools, self._limits, self._ledger, self._gpu_use = pools, limits, ledger, gpu_use

    def limits(self, principal: Principal, user: str | None) -> list[tuple[Limit, Fraction | None]]:
        """Return each limit on a person, with what is in use against it."""
        require_self(principal, user, "see someone else's limits")
        person = self._directory.person(user or principal.person.name)
        return [(limit, self._in_use(limit)) for limit in self._limits.of(person)]

    def credits(self, principal: Principal, scope: Scope | None) -> Statement:
        """Return a scope's statement.

        With no scope, it is that of whoever pays for the caller's runs that name no team or project. For a project that
        gives each member an allowance, it is the caller's own.
        """
        now, person = time.time(), principal.person
        if scope is None:
            scope = self._usual_payer(person, now)
        elif not self._belongs_to(person, self._directory.require(scope)):
            require_admin(principal, f"see the credits of {scope}")
        elif scope.kind == "project":
            scope = self._payer_in_project(person, scope.name, now)
        return self.statement(scope)

    def budgets(self, principal: Principal, user: str | None) -> list[Statement]:
        """Return a statement for each budget that could pay for a person's runs or cap them.

        Their own comes first, unless it has no budget and a team pays in its place.
        """
        require_self(principal, user, "see someone else's credits")
        now, person = time.time(), self._directory.person(user or principal.person.name)
        pools = (state.pool for state in self._pools)
        shared = [
            *(Scope("team", name) for name in person.teams),
            *(self._payer_in_project(person, each.name, now) for each in self._directory.projects_open_to(person)),
            *(Scope("pool", each.name) for each in pools if not each.teams or set(each.teams) & set(person.teams)),
        ]
        own, others = self.statement(Scope("user", person.name)), self._with_budgets(shared)
        return others if own.instead and own.allowance is None else [own, *others]

    def all_budgets(self, principal: Principal) -> list[Statement]:
        """Return a statement for everything that has a budget: pools, teams, projects, users and projects' members."""
        require_admin(principal, "see everyone's credits")
        now, directory = time.time(), self._directory
        members = [
            self._payer_in_project(person, project.name, now)
            for person in directory.listed()
            for project in directory.projects_open_to(person)
            if person.active
        ]
        pools = [Scope("pool", state.pool.name) for state in self._pools]
        return self._with_budgets([*pools, *directory.scopes(), *(each for each in members if each.kind == "member")])

    def statement(self, scope: Scope) -> Statement:
        """Return a scope's statement, with no check of who is asking."""
        now, ledger = time.time(), self._ledger
        usual = self._usual_payer(self._directory.person(scope.name), now) if scope.kind == "user" else scope
        balance, allowance = ledger.balance(scope, now), ledger.allowance(scope, now)
        return Statement(scope, balance, allowance, ledger.grants_left(scope), None if usual == scope else usual)

    async def usage(
        self, principal: Principal, by: Sequence[str], only: dict[str, str]
    ) -> dict[tuple[str | None, ...], Usage]:
        """Return usage grouped by columns of the ledger, with that of running work. A user sees only their own."""
        require_self(principal, only.get("user"), "see someone else's usage")
        if not principal.admin:
            only["user"] = principal.person.name
        # The ledger and running work are both read as of this instant, so an attempt that ends meanwhile counts once.
        now, last_line = time.time(), self._ledger.last_id
        lines = self.running_lines(now)
        await self._store.journal.commit_if_possible()
        keys = {column: self._directory.key(column, name) for column, name in only.items()}
        totals = {
            tuple(key and self._directory.label(column, key) for column, key in zip(by, row, strict=True)): used
            for row, used in (await self._store.usage(by, keys, last_line)).items()
        }
        for line in lines:
            if all(getattr(line, column) == value for column, value in only.items()):
                key = tuple(getattr(line, column) for column in by)
                totals[key] = totals.get(key, Usage()) + Usage.of(line)
        # A team that has been removed keeps its history, so only a name with none can be a mistake.
        if not totals:
            for column, name in only.items():
                self._require_known(Scope(column, name))
        return totals

    def labelled(self, spender: Spender) -> Spender:
        """Put names in place of the ledger's keys."""
        keys = zip(Spender._fields, spender, strict=True)
        return Spender(*(key and self._directory.label(kind, key) for kind, key in keys))

    def running_lines(self, now: float) -> list[LedgerLine]:
        """Return the lines that live attempts would be charged if they ended now."""
        runs = [self._live[run_id] for run_id in self._queue.holders]
        return [line for run in runs for line in lines_of(run, self._gpu_use.counted(run.attempts[-1]), now)]

    def _require_known(self, scope: Scope) -> None:
        if scope.kind == "pool":
            _ = self._pools[scope.name]
        self._directory.require(scope)

    def _usual_payer(self, person: Person, now: float) -> Scope:
        return self._ledger.payer(person, next(iter(person.teams), None), None, now)

    def _payer_in_project(self, person: Person, project: str, now: float) -> Scope:
        """Return a person's own scope within a project if that pays for their runs, and else the project's."""
        payer = self._ledger.payer(person, None, project, now)
        return payer if payer.kind == "member" else Scope("project", project)

    def _with_budgets(self, scopes: Sequence[Scope]) -> list[Statement]:
        now = time.time()
        return [self.statement(scope) for scope in scopes if self._ledger.allowance(scope, now) is not None]

    def _in_use(self, limit: Limit) -> Fraction | None:
        key = limit.key.removeprefix(TOTAL)
        if key in HELD_KEYS:
            asks = (holder.ask for holder in self._queue.holders.values())
            return Fraction(sum(ask.load(key) for ask in asks if limit.scope in ask.scopes))
        if key == "monthly_credits":
            balance = self._ledger.balance(limit.scope, time.time())
            return Fraction(balance.spent + balance.held)
        amounts = (in_use(key, limit.scope) for in_use in self._hooks.limit_in_use)
        return next((amount for amount in amounts if amount is not None), None)

    def _belongs_to(self, person: Person, scope: Scope) -> bool:
        if scope.kind == "project":
            return self._directory.project(scope.name).team in (None, *person.teams)
        return scope.kind == "pool" or scope.name in (person.teams if scope.kind == "team" else [person.name])
