"""Removes a run's container when the run ends. Until then the container outlives each attempt."""

import asyncio
import logging
from contextlib import suppress

from rota.engines.protocol import Rejected, RunsContainers, Unreachable
from rota.model.errors import Unavailable
from rota.model.runs import Run
from rota.server.attempts.service import Spawn
from rota.server.core.live import LiveRuns
from rota.server.core.store.journal import Journal
from rota.server.pools.registry import Pools

log = logging.getLogger(__name__)

_SWEEP_EVERY = 600


class Containers:
    def __init__(self, live: LiveRuns, pools: Pools, journal: Journal, spawn: Spawn) -> None:
        self._live, self._pools, self._journal, self._spawn = live, pools, journal, spawn
        live.observe(self._on_change)

    async def keep_sweeping(self) -> None:
        """Periodically remove the containers that were missed while the server or the daemon was down."""
        while True:
            for engine in self._engines():
                with suppress(Unreachable, Rejected):
                    for run_id in await engine.kept():
                        await self._discard(engine, run_id)
            await asyncio.sleep(_SWEEP_EVERY)

    def _engines(self) -> list[RunsContainers]:
        engines = (state.engine for state in self._pools)
        return [engine for engine in engines if isinstance(engine, RunsContainers) and engine.abilities.images]

    def _on_change(self, before: Run | None, run: Run) -> None:
        if run.grant.image and run.attempts and run.state.ended and before and not before.state.ended:
            for engine in self._engines():
                self._spawn(self._discard(engine, run.id))

    async def _discard(self, engine: RunsContainers, run_id: int) -> None:
        await self._journal.commit_eventually()
        try:
            # A container with no recorded attempt belongs to a run that a restore forgot. An admin must remove it.
            if (run := self._live.find(run_id)) and run.attempts and run.state.ended:
                await engine.discard(run_id)
        except (Unreachable, Rejected, Unavailable) as error:
            log.warning("The container of run %s is left for later: %s", run_id, error)
