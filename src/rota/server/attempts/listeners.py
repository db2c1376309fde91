"""Reads the reports of each pool's engine, and reconciles the runs with the engine after every reconnection."""

import asyncio
import logging
from contextlib import aclosing

from rota.engines.protocol import Report, Unreachable
from rota.model.nodes import Inventory
from rota.model.runs import Attempt, Cause
from rota.node.spool import boot_id
from rota.server.attempts.service import Attempts, Spawn
from rota.server.core.live import LiveRuns
from rota.server.core.pool_state import PoolState
from rota.server.core.tasks import contained, keep_running
from rota.server.pools.registry import Pools

log = logging.getLogger(__name__)

_PATIENCE = 2  # seconds for which start-up waits for the pools' first answers


class Listeners:
    """Runs one listener for each pool. Each takes an open engine, and closes it when it stops."""

    def __init__(self, pools: Pools, live: LiveRuns, attempts: Attempts, spawn: Spawn) -> None:
        self._pools, self._live, self._attempts, self._spawn = pools, live, attempts, spawn
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def start_all(self) -> None:
        """Start every listener, and wait briefly for each pool to answer or fail. A slow one delays no other."""
        for state in self._pools:
            self.start(state)
        await self._pools.wait_until_tried({state.pool.name for state in self._pools}, _PATIENCE)

    def start(self, state: PoolState) -> None:
        listener = _Listener(state, self._pools, self._live, self._attempts)
        self._tasks[state.pool.name] = self._spawn(keep_running(listener.run))

    async def stop(self, state: PoolState) -> None:
        if task := self._tasks.pop(state.pool.name, None):
            task.cancel()
            await asyncio.wait([task])
        await state.engine.close()

    async def stop_all(self) -> None:
        await asyncio.gather(*map(self.stop, self._pools))


class _Listener:
    def __init__(self, state: PoolState, pools: Pools, live: LiveRuns, attempts: Attempts) -> None:
        self._state, self._pools, self._live, self._attempts = state, pools, live, attempts

    async def run(self) -> None:
        state = self._state
        while True:
            try:
                await self._reconcile()
                state.tried.set()
                async with aclosing(state.engine.events()) as events:
                    async for event in events:
                        if isinstance(event, Report):
                            self._attempts.hear(event, state.engine)
                        else:
                            self._on_inventory(event)
            except Unreachable as error:
                if state.error != f"{error}.":
                    log.warning("Pool %s is unreachable: %s", state.pool.name, error)
                self._pools.set_error(state, f"{error}.")
                state.tried.set()
            await asyncio.sleep(self._attempts.retry)

    def _on_inventory(self, inventory: Inventory) -> None:
        self._pools.heard(self._state, inventory)
        with contained(f"Measuring the GPUs of pool {self._state.pool.name}"):
            self._attempts.measure(self._state.pool.name, inventory)

    async def _reconcile(self) -> None:
        """Bring the records up to what the engine has, and end the attempts that it has lost."""
        state = self._state
        here = [run for run in self._live if run.attempt and run.grant.pool == state.pool.name and not run.slurm_job]
        # Only what the engine had before it was asked can be called missing.
        attempts = (run.attempt for run in here if run.attempt)
        expected = {each.id: each for each in attempts if each.accepted or _is_from_earlier_boot(each)}
        for report in await state.engine.attempts():
            expected.pop(report.attempt, None)
            self._attempts.hear(report, state.engine)
        for attempt in expected.values():
            self._end_missing(attempt)
        for run in here:
            self._attempts.drive(run)
        self._on_inventory(await state.engine.inventory())
        self._pools.set_error(state, None)

    def _end_missing(self, attempt: Attempt) -> None:
        if _is_from_earlier_boot(attempt):  # the power went before its spool was on disk, so it ran for moments at most
            ended_at = attempt.started_at or attempt.admitted_at
            self._attempts.end(attempt.id, Cause.LOST, "Its machine was restarted.", ended_at)
            return
        run = self._live.get(attempt.id.run)
        # It may have finished, so it is requeued only where a hold, as after a restore, keeps it from starting.
        cause = Cause.LOST if run and run.hold else Cause.UNKNOWN
        self._attempts.end(attempt.id, cause, "Its engine no longer knows of it.")


def _is_from_earlier_boot(attempt: Attempt) -> bool:
    return attempt.boot not in ("", boot_id())
