"""Grants credits and sets limits, and works out what the admin should know about who pays afterwards."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rota.model.credits import parse_credits
from rota.model.errors import BadInput
from rota.model.limits import DEFAULT, TOTAL, Scope
from rota.model.people import Principal
from rota.model.words import format_credits
from rota.server.people.directory import Directory
from rota.server.quotas.ledger import ALLOWANCE, Ledger
from rota.server.quotas.limits import Limits, Term
from rota.server.quotas.reports import Reports, Statement


class Granted(NamedTuple):
    """The result of a grant."""

    statement: Statement
    summary: str
    warnings: list[str]


class Budgets:
    def __init__(self, directory: Directory, limits: Limits, ledger: Ledger, reports: Reports) -> None:
        self._directory, self._limits, self._ledger, self._reports = directory, limits, ledger, reports

    async def grant(self, principal: Principal, scope: Scope, typed: str, note: str, key: str | None) -> Granted:
        """Grant an amount of credits, as it was typed. A negative amount takes some back."""
        if scope == DEFAULT:
            raise BadInput("Name the user, team or project that the credits are for.")
        amount, back = parse_credits(typed.removeprefix("-")), typed.startswith("-")
        await self._ledger.grant(principal, scope, -amount if back else amount, note, key)
        statement = self._reports.statement(scope)
        available = statement.balance.available
        left = "no limit" if available is None else f"{format_credits(available)} available"
        summary = f"{'Taken back' if back else 'Granted'}. That leaves {scope} with {left}."
        return Granted(statement, summary, [*self._who_pays(scope), *self._grant_warnings(statement)])

    async def set_limits(
        self, principal: Principal, scope: Scope, typed: Mapping[str, str], lasts: int | None, only: Term | None
    ) -> list[str]:
        """Change limits as `Limits.change` does, and return warnings."""
        await self._limits.change(principal, scope, typed, lasts, only)
        budget_key = ALLOWANCE if scope.kind == "user" else TOTAL + ALLOWANCE
        return list(self._who_pays(scope)) if budget_key in typed else []

    def _who_pays(self, scope: Scope) -> Iterator[str]:
        if scope.kind == "user" and self._directory.person(scope.name, past=True).active:
            yield from self._reports.statement(scope).warnings
        if scope.kind == "team" and self._ledger.allowance(scope, time.time()) is not None:
            yield f"Team {scope.name} now pays for its members' runs, so their own {ALLOWANCE} do not limit those."

    def _grant_warnings(self, statement: Statement) -> Iterator[str]:
        scope, available = statement.payer, statement.balance.available
        if available is None:
            return
        if not statement.allowance and available > 0:
            yield "With no monthly allowance, priced work stops when that is spent."
        elif not statement.allowance:
            key = ALLOWANCE if scope.kind == "user" else TOTAL + ALLOWANCE
            yield f"No priced work can start for {scope}. Setting the limit {key} to `none` lifts this budget."
        if scope.kind == "project" and not self._directory.project(scope.name).team:
            yield f"Project {scope.name} belongs to no team, so every user can spend this."
