"""Starts, stops, pauses, extends and retires reservations.

A stopped reservation is still a live run. During `gpu_hold` its attempt goes on with no processes (Mode.VACANT), so its
instance is still held, counted and charged. After that it holds nothing, and a start gives it a new attempt from the
back of the queue.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from rota.model.errors import Refused
from rota.model.people import Principal
from rota.model.requests import Kind, RunRef
from rota.model.runs import Attempt, AttemptId, Ending, Mode, Run
from rota.model.states import State
from rota.model.words import format_duration
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_owner
from rota.server.features.reservations.policy import LONGEST_KEEP_ALIVE
from rota.server.features.reservations.service import Reservations
from rota.server.people.directory import Directory
from rota.server.quotas.limits import Limits
from rota.server.runs.changes import Change, Changes, NewTime
from rota.server.runs.stopping import stop_attempt

_TIMEOUT = 60
_LEAVING = (State.STOPPING, State.FINISHING)


class ReservationLifecycle:
    """The actions on a reservation.

    Each except `extend` is idempotent. Each returns when the change has taken effect, or after a minute.
    """

    def __init__(
        self,
        live: LiveRuns,
        reservations: Reservations,
        changes: Changes,
        directory: Directory,
        limits: Limits,
        audit: Audit,
    ) -> None:
        self._live, self._reservations, self._changes = live, reservations, changes
        self._directory, self._limits, self._audit = directory, limits, audit
        self._expiries: dict[int, asyncio.TimerHandle] = {}
        live.observe(self._on_change)

    async def start(self, principal: Principal, name: str) -> Run:
        """Start or resume a reservation. One that has to wait in the queue is returned as pending."""
        run = await self._own_live(principal, name, "start")
        run = _require_not_ended(await self._until(run, lambda state: state not in _LEAVING))
        if run.state in _LEAVING:
            raise Refused(f"{run.title} is still {run.state}. `rota why {run.id}` says what it waits for.")
        if (attempt := run.attempt) and attempt.mode is Mode.VACANT:
            vacant = attempt.vacant_seconds + (time.time() - attempt.vacated_at if attempt.vacated_at else 0)
            resumed = replace(attempt, mode=Mode.RUNNING, held_until=None, vacated_at=None, vacant_seconds=vacant)
            self._set(run, resumed, State.STARTING)
        elif attempt and attempt.mode is Mode.PAUSED:
            self._set(run, replace(attempt, mode=Mode.RUNNING))
        elif run.state is State.STOPPED:
            self._live.update(self._live.at_the_back(replace(run, state=State.PENDING, reason="")))
        run = await self._audit_and_wait(principal, "start", run, lambda state: state is not State.PAUSED)
        return await self._reservations.started(run, _TIMEOUT)

    async def stop(self, principal: Principal, name: str) -> Run:
        run = await self._own_live(principal, name, "stop")
        attempt, reason, now = run.attempt, f"Stopped by {principal.person.name}.", time.time()
        hold = self._limits.rules(now).seconds(self._directory.people[run.owner], run.grant, "gpu_hold")
        if run.state is State.FINISHING:
            self._end_after_stage_out(run, Ending(State.STOPPED, reason))
        elif not attempt:
            self._live.update(replace(run, state=State.STOPPED, reason=reason))
        elif attempt.stop or not (hold and attempt.started_at and run.grant.shape.gpus.count):
            stop_attempt(self._live, run, Ending(State.STOPPED, reason))
        elif attempt.mode is not Mode.VACANT:
            vacated = replace(attempt, mode=Mode.VACANT, held_until=now + hold, vacated_at=now)
            self._set(replace(run, reason=reason), vacated, State.STOPPING)
        return await self._audit_and_wait(principal, "stop", run, lambda state: state not in _LEAVING)

    async def pause(self, principal: Principal, name: str) -> Run:
        return await self._switch(principal, name, "pause", Mode.PAUSED, State.RUNNING)

    async def unpause(self, principal: Principal, name: str) -> Run:
        return await self._switch(principal, name, "unpause", Mode.RUNNING, State.PAUSED)

    async def remove(self, principal: Principal, name: str, force: bool = False) -> Run:
        """End a reservation and remove its container. Without `force`, it must be stopped or waiting."""
        run = await self._own(principal, name, "remove")
        ending, attempt = Ending(State.COMPLETED, f"Retired by {principal.person.name}."), run.attempt
        if run.state in (State.STARTING, State.RUNNING, State.PAUSED) and not force:
            raise Refused(f"{run.title} is {run.state}. `rota retire {run.handle}` stops it and then removes it.")
        if run.state is State.FINISHING:
            self._end_after_stage_out(run, ending)
        elif attempt and not (attempt.stop and attempt.stop.state.ended):
            stop_attempt(self._live, run, ending)
        elif not attempt and not run.state.ended:
            self._live.update(replace(run, state=ending.state, reason=ending.reason, ended_at=time.time()))
        return await self._audit_and_wait(principal, "remove", run, lambda state: state.ended)

    async def extend(self, principal: Principal, name: str, seconds: int) -> Run:
        run = await self._reservations.find(principal, name)
        require_owner(principal, run, "extend")
        if not (run.grant.time or run.state.ended):
            raise Refused(f"{run.title} has no time limit, so it needs no extension.")
        return await self._changes.apply(principal, RunRef(run.id), Change(time=NewTime(seconds, 1)))

    async def keep_alive(self, principal: Principal, name: str, seconds: int) -> Run:
        """Keep a run from being stopped for idleness for the next `seconds`. Zero cancels that."""
        run = await self._reservations.find(principal, name)
        require_owner(principal, run, "keep")
        if seconds > LONGEST_KEEP_ALIVE:
            raise Refused(f"A keep-alive lasts at most {format_duration(LONGEST_KEEP_ALIVE)}. Ask for less.")
        if not run.attempt or run.state not in (State.RUNNING, State.PAUSED):
            raise Refused(f"{run.title} is {run.state}, and only one that runs can be idle.")
        self._set(run, replace(run.attempt, kept_until=time.time() + seconds if seconds else None))
        return await self._audit_and_wait(principal, "keep-alive", run, lambda _: True)

    async def _switch(self, principal: Principal, name: str, verb: str, mode: Mode, until_not: State) -> Run:
        run = await self._own_live(principal, name, verb)
        if not run.attempt or run.state not in (State.RUNNING, State.PAUSED):
            raise Refused(f"{run.title} is {run.state}, so it has no processes to {verb}.")
        self._set(run, replace(run.attempt, mode=mode))
        return await self._audit_and_wait(principal, verb, run, lambda state: state is not until_not)

    async def _own(self, principal: Principal, name: str, verb: str) -> Run:
        run = await self._reservations.find(principal, name)
        require_owner(principal, run, verb)
        if run.request.kind is not Kind.RESERVATION:
            kind = run.request.kind
            raise Refused(f"{run.title} is a {kind}, and not a reservation. `rota cancel {run.label}` ends it.")
        return run

    async def _own_live(self, principal: Principal, name: str, verb: str) -> Run:
        return _require_not_ended(await self._own(principal, name, verb))

    def _end_after_stage_out(self, run: Run, ending: Ending) -> None:
        if not ((stop := run.attempts[-1].stop) and stop.state.ended):
            self._set(run, replace(run.attempts[-1], stop=ending))

    def _set(self, run: Run, attempt: Attempt, state: State | None = None) -> None:
        self._live.update(replace(run.with_attempt(attempt), state=state or run.state))

    async def _audit_and_wait(self, principal: Principal, action: str, run: Run, done: Callable[[State], bool]) -> Run:
        self._audit.note_on_run(principal, action, run)
        await self._audit.saved()
        return await self._until(run, done)

    async def _until(self, run: Run, done: Callable[[State], bool]) -> Run:
        return await self._live.until(run.id, done, _TIMEOUT)

    def _on_change(self, _: Run | None, run: Run) -> None:
        """Schedule the end of a stopped reservation's `gpu_hold`."""
        if expiry := self._expiries.pop(run.id, None):
            expiry.cancel()
        if (attempt := run.attempt) and attempt.held_until and not attempt.stop:
            left = attempt.held_until - time.time()
            self._expiries[run.id] = asyncio.get_running_loop().call_later(left, self._end_hold, attempt.id)

    def _end_hold(self, attempt: AttemptId) -> None:
        run = self._live[attempt.run]
        stop_attempt(self._live, run, Ending(State.STOPPED, run.reason))


def _require_not_ended(run: Run) -> Run:
    stop = run.attempts[-1].stop if run.state in _LEAVING else None
    if run.state.ended or (stop and stop.state.ended):
        raise Refused(f"{run.title} has ended. {run.reason}\n`{run.anew}` makes it anew.")
    return run
