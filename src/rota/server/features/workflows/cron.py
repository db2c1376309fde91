"""Starts workflows at the times of their schedules.

How far a schedule has been served commits together with the runs that it made, so no time fires twice or is lost.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from rota.model.errors import Refused, RotaError, Unavailable
from rota.server.core.store.collection import Collection
from rota.server.features.workflows.executions import Executions
from rota.server.features.workflows.model import AppliedWorkflow, Concurrency, Workflow
from rota.server.features.workflows.policy import format_time, next_time
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools

MOST_AT_ONCE = 20  # executions of one workflow

_LOOK_EVERY = 30  # timers stand still while a machine sleeps, and know nothing of a clock that is set


class Cron:
    def __init__(
        self, applied: Collection[str, AppliedWorkflow], executions: Executions, directory: Directory, pools: Pools
    ) -> None:
        self._applied, self._executions, self._directory, self._pools = applied, executions, directory, pools
        self._changed = asyncio.Event()

    def __bool__(self) -> bool:
        """Whether anything is scheduled."""
        return any(applied.workflow.schedule for applied in self._applied.values())

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        await self._pools.wait_until_all_tried()
        while True:
            self._changed.clear()
            now = time.time()
            for name in list(self._applied):
                self._serve(name, now)
                await asyncio.sleep(0)  # each may queue hundreds of runs
            coming = [due - time.time() for due in map(_due, self._applied.values()) if due and due > now]
            with suppress(TimeoutError):
                async with asyncio.timeout(min([*coming, _LOOK_EVERY]) if self else None):
                    await self._changed.wait()

    def serve(self, now: float) -> None:
        """However many of a schedule's times have passed, it fires once for them all."""
        for name in list(self._applied):
            self._serve(name, now)

    def _serve(self, name: str, now: float) -> None:
        applied = self._applied.get(name)
        if not applied or not (schedule := applied.workflow.schedule) or not (due := _due(applied)) or due > now:
            return
        try:
            self._fire(applied)
            served = replace(applied, served_until=now, passed_over="")
        except Unavailable as error:
            served = replace(applied, passed_over=f"It is tried until it can start. {error}")
        except RotaError as error:
            served = replace(
                applied, served_until=now, passed_over=f"It was passed over at {format_time(schedule, now)}. {error}"
            )
        if served != applied:
            self._applied.put(served)

    def estimates(self, name: str) -> str:
        applied = self._applied[name]
        schedule, due = applied.workflow.schedule, _due(applied)
        coming = [f"Next at {format_time(schedule, due)}."] if schedule and due else []
        return " ".join([*coming, *applied.passed_over.splitlines()])

    def require_turn(self, workflow: Workflow) -> None:
        """Refuses an execution beside those that are under way, if there may be no more."""
        name, under_way = workflow.name, self._executions.under_way(workflow.name)
        way_out = f"`rota workflow stop {name}` ends what is under way."
        if under_way and workflow.schedule and workflow.schedule.concurrency is not Concurrency.ALLOW:
            policy = workflow.schedule.concurrency
            raise Refused(f"Execution {under_way[-1].number} has not ended, and the policy is {policy}. {way_out}")
        if len(under_way) >= MOST_AT_ONCE:
            raise Refused(f"Workflow {name} is at the limit of {MOST_AT_ONCE} executions at once. {way_out}")

    def _fire(self, applied: AppliedWorkflow) -> None:
        workflow, owner = applied.workflow, self._directory.person(applied.user)
        if not (workflow.schedule and workflow.schedule.concurrency is Concurrency.REPLACE):
            self.require_turn(workflow)
            self._executions.start(owner, workflow, "schedule")
            return
        # The new one comes first, so that nothing is ended for the sake of one that is then refused.
        earlier = self._executions.under_way(workflow.name)
        at_work = [run for each in earlier for run in self._executions.live_runs(each) if run.attempt]
        new = self._executions.start(owner, workflow, "schedule", behind=at_work)
        for execution in reversed(earlier):
            self._executions.stop(execution, f"Replaced by execution {new.number} of its workflow.", owner.name)


def _due(applied: AppliedWorkflow) -> float | None:
    schedule = applied.workflow.schedule
    return next_time(schedule, applied.served_until) if schedule else None
