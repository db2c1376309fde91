"""The console's usage page: limits and credits beside what is in use, and spending over time."""

import time
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum
from typing import NamedTuple

from starlette.responses import Response

from rota.model.credits import CREDIT, Usage
from rota.model.limits import key_of
from rota.server.core.store.history import DAY
from rota.server.http.console.charts import ColumnChart, column_chart
from rota.server.http.console.rendering import COLOURS
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.quotas.credits import HOUR
from rota.server.quotas.reports import Reports
from rota.server.runs.search import DAYS_KEPT, Browsing, Spending

routes = Routes()

_SERIES = 6  # the rest share one colour


class By(StrEnum):
    USER = "user"
    TEAM = "team"
    PROJECT = "project"


class Period(StrEnum):
    MONTH = "30"
    QUARTER = "91"
    YEAR = str(DAYS_KEPT)


class Row(NamedTuple):
    name: str | None
    usage: Usage
    colour: str


@routes.get("/usage")
async def usage(request: PageRequest) -> Response:
    core, query = request.core, request.query
    by, period, user = query.choice("by", By.USER), query.choice("days", Period.MONTH), query["user"] or None
    limits = core[Reports].limits(request.principal, user)
    today = int(time.time() // DAY)
    days = range(today - int(period) + 1, today + 1, 1 if period is Period.MONTH else 7)
    spending = await core[Browsing].spending(request.principal, by, days, user)
    rows = _rows(spending, request.console.templates.colour if by is By.USER else lambda _: 0)
    priced = any(row.usage.cost for row in rows)
    return request.page(
        "usage.html",
        limits=[(limit, used, key_of(limit.key)) for limit, used in limits],
        statements=core[Reports].budgets(request.principal, user),
        rows=rows,
        series=_SERIES,
        priced=priced,
        chart=_chart(spending, rows, days, priced),
        asked={"by": by, "days": period, "user": user},
    )


def _rows(spending: Spending, colour: Callable[[str], int]) -> list[Row]:
    """Return a row for each spender, largest first.

    A person has the colour that they have elsewhere, unless a larger spender has taken it.
    """
    parts: defaultdict[str | None, list[Usage]] = defaultdict(list)
    for column in spending:
        for name, used in column.items():
            parts[name].append(used)
    totals = {name: Usage.total(each) for name, each in parts.items()}
    rows: list[Row] = []
    for name, used in sorted(totals.items(), key=lambda item: (-item[1].cost, -item[1].gpu_seconds)):
        first = colour(name or "")
        taken = {row.colour for row in rows[:_SERIES]}
        free = next(each for n in range(COLOURS) if (each := f"c{(first + n) % COLOURS}") not in taken)
        rows.append(Row(name, used, free if name and len(rows) < _SERIES else "rest"))
    return rows


def _chart(spending: Spending, rows: list[Row], days: range, priced: bool) -> ColumnChart:
    """Chart the credits spent, or where nothing has a price, the GPU hours."""
    series = {row.name: min(at, _SERIES) for at, row in enumerate(rows)}
    stacks = {}
    for day, column in zip(days, spending, strict=True):
        date = datetime.fromtimestamp(day * DAY, UTC)
        stack = stacks[f"{date.day} {date:%b}"] = [0.0] * (_SERIES + 1)
        for name, used in column.items():
            stack[series[name]] += used.cost / CREDIT if priced else used.gpu_seconds / HOUR
    return column_chart(stacks)
