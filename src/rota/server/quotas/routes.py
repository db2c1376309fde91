"""Routes about limits, credits and usage."""

import re
from fractions import Fraction
from typing import Annotated, Literal

from fastapi import Query
from pydantic import Field

from rota.model.errors import BadInput, quoted
from rota.model.limits import DEFAULT, Scope, key_of
from rota.model.units import parse_span
from rota.server.http.context import Call, Line, Name, Typed, Whose
from rota.server.http.replies import Json, money, number, optional_timestamp
from rota.server.http.routing import api_router
from rota.server.quotas.budgets import Budgets
from rota.server.quotas.credits import HOUR
from rota.server.quotas.limits import Limits, Term
from rota.server.quotas.policy import Limit
from rota.server.quotas.reports import Reports, Statement
from rota.wire.common import WarningsView
from rota.wire.quotas import CreditsView, GrantView, LimitView, UsageView

router = api_router("quotas")


class LimitChange(Whose):
    """A change to limits. With no user, team or project, it changes the defaults."""

    settings: Typed
    lasts: Annotated[Line | None, Field(description="A duration, after which the earlier settings return.")] = None
    only: Annotated[Term | None, Field(description="Change only this kind of limit, and leave the other.")] = None


class NewGrant(Whose):
    amount: Annotated[Line, Field(description="Credits. A negative amount takes some back.")]
    note: Line = ""
    key: Annotated[Line | None, Field(description="The same grant with the same key is made only once.")] = None


class CreditsQuery(Whose):
    pool: Name | None = None

    def scope(self) -> Scope | None:
        named = super().scope()
        if named and self.pool:
            raise BadInput("A pool's budget is for everyone, so name no user, team or project with it.")
        return Scope("pool", self.pool) if self.pool else named


class UsageQuery(Whose):
    pool: Name | None = None
    by: list[Literal["user", "team", "project", "month", "pool"]] = ["user"]  # noqa: RUF012
    month: Annotated[Line | None, Field(examples=["2026-09"])] = None


@router.get("/limits", response_model=list[LimitView])
async def show_limits(call: Call, user: Name | None = None) -> Json:
    """List each limit on a person, where it comes from, and how much of it is in use."""
    return Json([_limit_view(limit, used) for limit, used in call.core[Reports].limits(call.principal, user)])


@router.get("/limits/all", response_model=list[LimitView])
async def list_limits(call: Call) -> Json:
    """List every limit that has been set."""
    return Json([_limit_view(limit, None) for limit in call.core[Limits].everything(call.principal)])


@router.patch("/limits", response_model=WarningsView)
async def set_limits(call: Call, change: LimitChange) -> Json:
    lasts = None if change.lasts is None else parse_span(change.lasts)
    scope = change.scope() or DEFAULT
    warnings = await call.core[Budgets].set_limits(call.principal, scope, change.settings, lasts, change.only)
    return Json(WarningsView(warnings=warnings))


@router.get("/credits", response_model=CreditsView)
async def show_credits(call: Call, whose: Annotated[CreditsQuery, Query()]) -> Json:
    """Return a credit balance: by default, that of whoever pays for the caller's runs."""
    return Json(_credits_view(call.core[Reports].credits(call.principal, whose.scope())))


@router.post("/credits/grants", status_code=201, response_model=GrantView)
async def grant_credits(call: Call, grant: NewGrant) -> Json:
    done = await call.core[Budgets].grant(call.principal, grant.scope() or DEFAULT, grant.amount, grant.note, grant.key)
    return Json({**_credits_view(done.statement), "summary": done.summary, "warnings": done.warnings}, 201)


@router.get("/usage", response_model=list[UsageView])
async def show_usage(call: Call, query: Annotated[UsageQuery, Query()]) -> Json:
    """Report usage and cost, running work included. Idle hours are null where no GPU gave a reading."""
    if query.month is not None and not re.fullmatch("[0-9]{4}-(0[1-9]|1[0-2])", query.month):
        raise BadInput(f"{quoted(query.month)} is not a month. Write it like 2026-09.")
    by = list(dict.fromkeys(query.by))
    totals = await call.core[Reports].usage(call.principal, by, query.model_dump(exclude={"by"}, exclude_none=True))
    rows = [
        {
            **dict(zip(by, key, strict=True)),
            "gpu_hours": usage.gpu_seconds / HOUR,
            "idle_gpu_hours": None if usage.idle_gpu_seconds is None else usage.idle_gpu_seconds / HOUR,
            "cpu_hours": usage.cpu_seconds / HOUR,
            "cost": money(usage.cost),
        }
        for key, usage in sorted(totals.items(), key=lambda item: [name or "" for name in item[0]])
    ]
    return Json(rows)


def _limit_view(limit: Limit, used: Fraction | None) -> LimitView:
    key = key_of(limit.key)
    say, unit = key.say, key.kind.api_unit
    return {
        "key": limit.key,
        "limit": None if limit.value is None else number(limit.value / unit),
        "used": None if used is None else number(used / unit),
        "limit_text": limit.amount,
        "used_text": None if used is None else say(used),
        "applies_to": str(limit.scope),
        "source": " ".join(limit.source).strip() if limit.source else None,
        "until": optional_timestamp(limit.until),
    }


def _credits_view(statement: Statement) -> CreditsView:
    available, held, spent = statement.balance
    return {
        "payer": str(statement.payer),
        "available": None if available is None else money(available),
        "held": money(held),
        "spent": money(spent),
        "monthly": None if statement.allowance is None else money(statement.allowance),
        "grants": money(statement.grants_left),
        "instead": str(statement.instead) if statement.instead else None,
        "warnings": statement.warnings,
    }
