"""Removes ended runs' logs and metrics, when their owner or an admin asks."""

import asyncio
import os
import time
from pathlib import Path

from rota.control.arrays import Arrays
from rota.control.audit import Audit
from rota.control.directory import Directory
from rota.control.permissions import require_owner, require_self
from rota.model.dependencies import RunRef
from rota.model.errors import Refused, Unavailable
from rota.model.people import Principal
from rota.model.words import format_duration
from rota.storage import logs
from rota.storage.logs import Removed
from rota.store.owners import ended_runs
from rota.store.store import Store

_TIME_TO_RELEASE = 5


class LogRemoval:
    def __init__(self, home: Path, store: Store, arrays: Arrays, directory: Directory, audit: Audit) -> None:
        self._home, self._store, self._arrays, self._directory, self._audit = home, store, arrays, directory, audit
        self._turn = asyncio.Lock()  # so that removals take one of the shared threads at most

    async def of_run(self, principal: Principal, ref: RunRef) -> Removed:
        """An array's id means each of its tasks that has ended."""
        require_owner(principal, self._arrays.find(RunRef(ref.id)), "remove the log of")
        run = self._arrays.find(ref)
        if run.request.array:
            return await self._remove(principal, run.label, await self._ended(run.owner, run.id, None))
        if not run.state.ended:
            raise Refused(f"Run {run.label} has not ended, and is still writing its log. Wait, or end it first.")
        until = time.monotonic() + _TIME_TO_RELEASE  # its log is archived a moment after it has ended
        while run.attempts and os.access(f"{self._home}/spool/{run.attempts[-1].id}", os.F_OK):
            if time.monotonic() > until:
                break
            await asyncio.sleep(0.05)
        return await self._remove(principal, run.label, {run.id})

    async def of_person(self, principal: Principal, user: str | None, older_than: int | None) -> Removed:
        """Those of all their runs that have ended, or that ended more than that many seconds ago."""
        require_self(principal, user, "remove someone else's logs")
        person = principal.person if user is None else self._directory.person(user, past=True)
        runs = await self._ended(person.id, None, None if older_than is None else time.time() - older_than)
        age = "" if older_than is None else f", older than {format_duration(older_than)}"
        return await self._remove(principal, f"all of {person.name}'s{age}", runs)

    async def _ended(self, owner: int, array: int | None, before: float | None) -> set[int]:
        await self._store.journal.commit_if_possible()
        return await asyncio.to_thread(ended_runs, self._store.database, owner, array, before)

    async def _remove(self, principal: Principal, target: str, runs: set[int]) -> Removed:
        try:
            async with self._turn:
                removed = await asyncio.to_thread(logs.remove, self._home, runs)
        except OSError as error:
            raise Unavailable(f"{error.filename} could not be removed or written: {error.strerror}.") from None
        await self._audit.record(principal, "logs remove", target, removed._asdict())
        return removed
