"""Looks through history as the console does: runs from the newest, and spending day by day."""

import asyncio
import sys
import time
from collections import defaultdict

from rota.control.ledger import Ledger
from rota.control.live import LiveRuns
from rota.control.permissions import require_self
from rota.control.reports import Reports
from rota.model.credits import Usage
from rota.model.people import Principal
from rota.model.runs import Run
from rota.store import browsing
from rota.store.browsing import DAY, Spender, Wanted
from rota.store.store import Store


class Browsing:
    def __init__(self, store: Store, live: LiveRuns, ledger: Ledger, reports: Reports) -> None:
        self._store, self._live, self._ledger, self._reports = store, live, ledger, reports
        # The ledger only grows, so each of its lines is added up once.
        self._days: defaultdict[int, defaultdict[Spender, Usage]] = defaultdict(lambda: defaultdict(Usage))
        self._first_day, self._last_line = sys.maxsize, 0
        self._adding = asyncio.Lock()

    async def runs(self, wanted: Wanted, before: int | None, limit: int) -> list[Run]:
        await self._store.journal.commit_if_possible()
        return await browsing.newest_runs(self._store.database, wanted, before, limit, self._live.get)

    async def ended_since(self, pool: str, since: float, limit: int) -> list[Run]:
        await self._store.journal.commit_if_possible()
        return await browsing.ended_since(self._store.database, pool, since, limit)

    async def spending(
        self, principal: Principal, by: str, first_day: int, user: str | None
    ) -> dict[tuple[int, str | None], Usage]:
        """By day, and by `user`, `team` or `project`. A charge falls on the day it is made; running work on today.

        Only an admin sees more than their own.
        """
        require_self(principal, user, "see someone else's usage")
        user = user if principal.admin else principal.person.name
        async with self._adding:
            now, last_line = time.time(), self._ledger.last_id
            running = self._reports.running_lines(now)
            await self._add_up(first_day, last_line)
        spent = [(day, *each) for day, sums in self._days.items() if day >= first_day for each in sums.items()]
        spent += [(int(now // DAY), Spender(line.user, line.team, line.project), Usage.of(line)) for line in running]
        totals: dict[tuple[int, str | None], Usage] = {}
        for day, spender, used in spent:
            if user in (None, spender.user):
                key = day, getattr(spender, by)
                totals[key] = totals[key] + used if key in totals else used
        return totals

    async def _add_up(self, first_day: int, last_line: int) -> None:
        if first_day < self._first_day:
            self._days.clear()
            self._first_day, self._last_line = first_day, 0
        if last_line > self._last_line:
            await self._store.journal.commit()
            charges = await browsing.daily_charges(self._store.database, self._first_day, self._last_line, last_line)
            for day, spender, used in charges:
                self._days[day][spender] += used
            self._last_line = last_line
