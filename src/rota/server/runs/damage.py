"""Sets damaged records aside, and fails the runs that cannot go on without them."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rota.model.checks import Check, Health
from rota.model.people import UNKNOWN_TEAM, Person
from rota.model.runs import Cause, Run
from rota.model.states import State
from rota.model.words import listed
from rota.server.attempts.service import Attempts
from rota.server.core.live import LiveRuns
from rota.server.core.store.collection import Collection
from rota.server.core.store.records import DamagedCopy
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.runs.arrays import Arrays
from rota.server.runs.stopping import fail
from rota.storage import quarantine

log = logging.getLogger(__name__)

_LOOK_EVERY = 60


class Damage:
    """Moves the damaged records that the store has found to the quarantine folder."""

    def __init__(
        self,
        home: Path,
        store: Store,
        live: LiveRuns,
        arrays: Arrays,
        attempts: Attempts,
        directory: Directory,
        pools: Pools,
    ) -> None:
        self._home, self._store, self._live, self._arrays = home, store, live, arrays
        self._attempts, self._directory, self._pools = attempts, directory, pools
        self._uncopied: Collection[str, DamagedCopy] = Collection(store, DamagedCopy)

    def restore(self) -> None:
        """Deal with what was found damaged as the server started. Call it before anything is scheduled."""
        self.set_aside()
        for run_id in [run.id for run in self._live if self._missing(run)]:
            if run := self._live.get(run_id):
                reason = f"The record of {self._missing(run)} was damaged. `rota doctor` names it."
                if run.attempt:  # its engine is told to stop it as soon as it reports work that no run owns
                    self._attempts.end(run.attempt.id, Cause.UNKNOWN, reason)
                else:
                    fail(self._live, self._arrays, run, reason)

    async def run(self) -> None:
        """Keep setting aside the records of ended runs, whose damage shows only when someone reads them."""
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            self.set_aside()

    def set_aside(self) -> None:
        """Copy each damaged record to the quarantine folder, and replace or remove its row."""
        found, journal = self._store.database.damaged, self._store.journal
        for copy in list(self._uncopied.values()):
            if self._write(copy):
                self._uncopied.discard(copy.id)
        while found:
            (kind, key), damaged = found.popitem()
            copy = DamagedCopy(os.urandom(8).hex(), f"{kind}-{key}".replace('"', ""), str(damaged.document))
            if not self._write(copy):
                self._uncopied.put(copy)  # in the same commit as the change to its row
            placeholder = damaged.placeholder
            if isinstance(placeholder, Run) and not placeholder.state.ended:
                self._live.update(replace(placeholder, state=State.FAILED, hold=None, ended_at=time.time()))
            elif isinstance(placeholder, Person):  # the server's own account has been given a sound record already
                journal.put(self._directory.people.get(placeholder.id, placeholder))
            elif placeholder:
                journal.put(placeholder)
            else:
                journal.remove_row(kind, key)

    def checks(self) -> Iterator[Check]:
        """Yield what an admin has yet to do about damaged records."""
        if names := sorted(copy.name for copy in self._uncopied.values()):
            detail = f"These are damaged, and wait in the database to be set aside: {listed(names, 20)}."
            yield Check("Damaged records", Health.ERROR, detail, f"Make {self._home / quarantine.FOLDER} writable.")
        if names := sorted(each.name for each in self._directory.people.values() if each.damaged):
            detail = f"The record of {listed(names, 20)} was damaged, so they have no access."
            hint = "Run `rota user add NAME --restore`, with the --team, --admin, --account or --uid that they had."
            yield Check("Damaged users", Health.WARNING, detail, hint)
        closed = "It is closed, because its record was damaged."
        for name in (each.name for each in self._directory.projects.values() if each.team == UNKNOWN_TEAM):
            yield Check(f"Project {name}", Health.ERROR, closed, f"Run `rota project add {name} [--team TEAM]`.")
        for name in (state.pool.name for state in self._pools if UNKNOWN_TEAM in state.pool.teams):
            hint = f"Run `rota pool set {name} teams=TEAM,...` or `teams=none`, with its other settings."
            yield Check(f"Pool {name} access", Health.ERROR, closed, hint)

    def _write(self, copy: DamagedCopy) -> bool:
        try:
            quarantine.write(self._home, copy.name, copy.document.encode())
        except OSError as error:
            log.error("The damaged record %s cannot be set aside yet: %s", copy.name, error.strerror)
            return False
        return True

    def _missing(self, run: Run) -> str | None:
        """Name the record that a run needs and no longer has, or return None."""
        if run.grant.pool not in self._pools:
            return f"its pool, {run.grant.pool},"
        if run.owner not in self._directory.people or not self._directory.find(run.user):
            return "its owner"
        if run.task and not run.attempt and not ((array := self._live.find(run.task.id)) and array.progress):
            return f"its array, {run.task.id},"
        return None
