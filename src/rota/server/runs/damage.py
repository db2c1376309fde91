"""Sets damaged records aside, and fails the runs that cannot go on without them."""

import asyncio
import logging
import time
from dataclasses import replace
from pathlib import Path

from rota.model.runs import Cause, Run
from rota.model.states import State
from rota.server.attempts.service import Attempts
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.runs.arrays import Arrays
from rota.server.runs.stopping import fail
from rota.storage import quarantine

log = logging.getLogger(__name__)

_LOOK_EVERY = 60


class Damage:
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
        while found:
            (kind, key), damaged = found.popitem()
            try:
                quarantine.write(self._home, f"{kind}-{key}".replace('"', ""), str(damaged.document).encode())
            except OSError as error:
                log.error("The damaged record of %s %s cannot be set aside: %s", kind, key, error.strerror)
            placeholder = damaged.placeholder
            if isinstance(placeholder, Run) and not placeholder.state.ended:
                self._live.update(replace(placeholder, state=State.FAILED, hold=None, ended_at=time.time()))
            elif placeholder:
                journal.put(placeholder)
            else:
                journal.remove_row(kind, key)

    def _missing(self, run: Run) -> str | None:
        if run.grant.pool not in self._pools:
            return f"its pool, {run.grant.pool},"
        if run.owner not in self._directory.people or not self._directory.find(run.user):
            return "its owner"
        if run.task and not run.attempt and not ((array := self._live.find(run.task.id)) and array.progress):
            return f"its array, {run.task.id},"
        return None
