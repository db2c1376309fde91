"""Searches runs, live and ended alike, and adds up spending day by day for the console."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from rota.model.credits import Usage
from rota.model.errors import NotFound, Unavailable
from rota.model.people import Principal
from rota.model.pools import ANY_NAME
from rota.model.runs import Run, Search
from rota.model.states import State
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_self
from rota.server.core.store import history
from rota.server.core.store.history import DAY, Spender, Wanted
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.reports import Reports
from rota.server.runs.explanations import Explanations

DAYS_KEPT = 364
_ARRAYS_KEPT = 5000  # ended arrays whose costs are cached
_DAYS_AT_ONCE = 30  # read ahead in one step, which is the most that a page waits for

Spending = list[dict[str | None, Usage]]


class Listing(NamedTuple):
    """Live runs, with the head of the queue apart."""

    others: list[Run]  # oldest first
    next_up: list[Run]  # in the order in which they should start
    left_out: int  # how many more are pending


class Searches:
    """The API's search of runs, and its listing of the queue."""

    def __init__(
        self, store: Store, live: LiveRuns, directory: Directory, pools: Pools, explanations: Explanations
    ) -> None:
        self._store, self._live, self._directory, self._pools = store, live, directory, pools
        self._explanations = explanations

    def queue(self, owner: int | None, most: int) -> Listing:
        """Return the live runs, with only the `most` waiting ones that should start first.

        An array waits for as long as it has a task to start, and is listed for as long as one runs.
        """
        runs = [run for run in self._live if owner in (None, run.owner)]
        waiting = [run for run in runs if run.state is State.PENDING or run.unadmitted]
        first = self._explanations.in_start_order(waiting, most)
        shown = {run.id for run in first}
        others = [run for run in runs if run.state is not State.PENDING and run.id not in shown]
        return Listing(others, first, len(runs) - len(others) - len(first))

    async def page(self, search: Search, after: int, limit: int) -> list[Run]:
        """Return a page of matching runs, oldest first. The runs of a removed pool or team are still found."""
        search, owners = self._resolved(search)
        await self._store.journal.commit_if_possible()
        return await self._store.search(search, owners, after, limit, self._live.get)

    def live(self, search: Search) -> list[Run]:
        """Return the live runs that match a search's users, names, pools and teams."""
        search, owners = self._resolved(search)
        runs = list(self._live)
        if users := set(owners):
            runs = [run for run in runs if run.owner in users]
        if names := set(search.names):
            runs = [run for run in runs if run.request.name in names]
        if pools := set(search.pools):
            runs = [run for run in runs if run.grant.pool in pools]
        if teams := set(search.teams):
            runs = [run for run in runs if (run.grant.team or run.request.account) in teams]
        return runs

    def _resolved(self, search: Search) -> tuple[Search, list[int]]:
        """Return the search with its aliases resolved, and the ids of its users."""
        owners = [self._directory.person(name, past=True).id for name in search.users]
        pools = list(search.pools)
        for name in search.pools:
            with suppress(NotFound):
                pools.append(self._pools.known_as(name).pool.name)
        teams = [team for name in search.teams for team in self._teams(name)]
        return replace(search, pools=pools, teams=teams), owners

    def _teams(self, name: str) -> list[str]:
        teams = self._directory.teams
        if name in teams:
            return [name]
        aliased = ([team.name for team in teams.values() if alias in team.aliases] for alias in (name, ANY_NAME))
        return next(filter(None, aliased), [name])


class Browsing:
    """The console's queries of history: runs from the newest, and spending by day."""

    def __init__(self, store: Store, live: LiveRuns, ledger: Ledger, reports: Reports) -> None:
        self._store, self._live, self._ledger, self._reports = store, live, ledger, reports
        # The ledger only grows, so each of its lines is added up once.
        self._days: dict[int, dict[Spender, Usage]] = {}
        self._first_day: int | None = None
        self._last_line = 0
        self._adding = asyncio.Lock()
        self._ended_arrays: dict[tuple[int, float | None], int] = {}  # their costs, by id and time of ending

    async def runs(self, wanted: Wanted, before: int | None, limit: int) -> list[Run]:
        await self._store.journal.commit_if_possible()
        return await history.newest_runs(self._store.database, wanted, before, limit, self._live.get)

    async def ended_since(self, pool: str, since: float, limit: int) -> list[Run]:
        await self._store.journal.commit_if_possible()
        return await history.ended_since(self._store.database, pool, since, limit)

    async def array_costs(self, arrays: Sequence[Run]) -> dict[int, int]:
        """Return by id what each array's tasks have been charged, or would be if they ended now."""
        known = self._ended_arrays
        costs = {run.id: known[run.id, run.ended_at] for run in arrays if (run.id, run.ended_at) in known}
        if not (unknown := {run.id: 0 for run in arrays if run.id not in costs}):
            return costs
        for line in self._reports.running_lines(time.time()):
            if line.run and (task := self._live[line.run].task) and task.id in unknown:
                unknown[task.id] += line.charged
        last_line = self._ledger.last_id
        await self._store.journal.commit_if_possible()
        for array, charged in await history.charged_to_tasks(self._store.database, list(unknown), last_line):
            unknown[array] += charged
        if len(known) > _ARRAYS_KEPT:
            known.clear()
        known |= {(run.id, run.ended_at): unknown[run.id] for run in arrays if run.ended_at and run.id in unknown}
        return costs | unknown

    async def spending(self, principal: Principal, by: str, days: range, user: str | None) -> Spending:
        """Return the spending in each step of `days`, grouped by `user`, `team` or `project`.

        The days must lie within the latest DAYS_KEPT. A charge falls on the day it is made, and running work on today.
        Only an admin sees more than their own.
        """
        require_self(principal, user, "see someone else's usage")
        user = user if principal.admin else principal.person.name
        async with self._adding:
            now = time.time()
            running = self._reports.running_lines(now)
            await self._add_up(days.start, now)
        under_way = [(Spender(line.user, line.team, line.project), Usage.of(line)) for line in running]
        columns: list[defaultdict[str | None, list[Usage]]] = [defaultdict(list) for _ in days]
        labelled = cache(self._reports.labelled)
        past = [(day, zip(map(labelled, sums), sums.values(), strict=True)) for day, sums in self._days.items()]
        for day, spent in (*past, (int(now // DAY), under_way)):
            if days.start <= day < days.stop:
                column = columns[(day - days.start) // days.step]
                for spender, used in spent:
                    if user in (None, spender.user):
                        column[getattr(spender, by)].append(used)
        return [{name: Usage.total(parts) for name, parts in column.items()} for column in columns]

    async def read_ahead(self) -> None:
        """Add up the past year's spending before anyone waits for it."""
        now = time.time()
        with suppress(Unavailable):
            for back in range(_DAYS_AT_ONCE, DAYS_KEPT + _DAYS_AT_ONCE, _DAYS_AT_ONCE):
                async with self._adding:
                    await self._add_up(int(now // DAY) - back, now)

    async def _add_up(self, first_day: int, now: float) -> None:
        """Add the new ledger lines to the daily sums, and then any days from `first_day` that are still missing."""
        database, last_line, oldest = self._store.database, self._ledger.last_id, int(now // DAY) - DAYS_KEPT
        if last_line != self._last_line:
            await self._store.journal.commit()
            if self._first_day is not None:
                self._add(await history.daily_charges(database, self._first_day, self._last_line, last_line))
            self._last_line = last_line
        first_day = max(first_day, oldest)
        if self._first_day is None or first_day < self._first_day:
            self._add(await history.daily_charges(database, first_day, 0, last_line, self._first_day))
            self._first_day = first_day
        self._days = {day: sums for day, sums in self._days.items() if day >= oldest}

    def _add(self, charges: Iterable[tuple[int, Spender, Usage]]) -> None:
        for day, spender, used in charges:
            sums = self._days.setdefault(day, {})
            sums[spender] = sums[spender] + used if spender in sums else used
