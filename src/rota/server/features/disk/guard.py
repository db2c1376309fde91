"""Passes on the disk guard's warnings, and refuses new work to those whom it has banned."""

import asyncio
from dataclasses import replace

from rota.engines.protocol import Guarded
from rota.model.errors import Refused
from rota.model.runs import Hold, Run
from rota.server.core.hooks import Candidate
from rota.server.core.live import LiveRuns
from rota.server.features.notifications.service import Notifications
from rota.server.pools.registry import Pools
from rota.storage.guard.messages import HOW_TO_FREE_SPACE, State

_BANNED = "have nearly filled the server's disk"  # in the reason of each run that a ban holds


class GuardListener:
    """Follows the state of the local engine's disk guard, if there is one."""

    def __init__(self, live: LiveRuns, pools: Pools, notifications: Notifications) -> None:
        self._live, self._notifications = live, notifications
        self._refused: dict[int, int | None] = {}  # the uids of those whom a ban has refused, by person
        self._ban_lifted = asyncio.Event()
        self._state = State()
        self.guard = next((it.engine.storage.guard for it in pools if isinstance(it.engine.storage, Guarded)), None)
        if self.guard:
            self.guard.on_change.append(self._on_guard_change)

    def explain_running(self, run: Run) -> str | None:
        """Return the guard's warning about a run, if it has one."""
        attempt = str(run.attempt.id) if run.attempt else ""
        if why := self._state.stopping.get(attempt):
            return f"It is paused, and will be stopped. {why}"
        return self._state.warned.get(attempt)

    def validate_start(self, candidate: Candidate) -> None:
        person = candidate.person
        banned = any(ban.uid == person.uid and ban.applies() for ban in self._state.bans)
        if banned and isinstance(candidate.pool.engine.storage, Guarded):
            self._refused[person.id] = person.uid
            raise Refused(
                f"Runs of {person.name} {_BANNED}, so no more can start until some of "
                f"those files are removed. The log of a run that was stopped says where they are. {HOW_TO_FREE_SPACE}"
            )

    async def run(self) -> None:
        """Release the runs that a ban held once it is lifted, which may have been while the server was down."""
        while True:
            self._ban_lifted.clear()
            banned = {ban.uid for ban in self._state.bans}
            for run_id in [run.id for run in self._live if run.hold is Hold.RULES and _BANNED in run.reason]:
                run = self._live[run_id]
                if self._refused.get(run.owner) not in banned:
                    self._live.update(replace(run, hold=None, reason=""))
            await self._ban_lifted.wait()

    def _on_guard_change(self, state: State) -> None:
        before, self._state = self._state, state
        if {ban.uid for ban in before.bans} - {ban.uid for ban in state.bans}:
            self._ban_lifted.set()
        for attempt in state.warned.keys() - before.warned.keys():
            self._alert(attempt, "is filling the disk", f"{state.warned[attempt]} {HOW_TO_FREE_SPACE}")
        for attempt in state.stopping.keys() - before.stopping.keys():
            self._alert(attempt, "is being stopped for filling the disk", state.stopping[attempt])

    def _alert(self, attempt: str, what: str, text: str) -> None:
        if run := self._live.get(int(attempt.partition(".")[0])):
            self._notifications.alert(run, what, text)
