"""Starts workflows at the times of their schedules.

A schedule's progress commits together with the runs that it made, so no time fires twice or is lost.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from rota.model.errors import Refused, RotaError, Unavailable
from rota.model.words import format_moment
from rota.server.core.store.collection import Collection
from rota.server.features.workflows.executions import Executions
from rota.server.features.workflows.model import AppliedWorkflow, Concurrency, Workflow
from rota.server.features.workflows.policy import next_time
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools

_MAX_ACTIVE = 20  # executions of one workflow

_POLL_INTERVAL = 30  # timers stop while a machine sleeps, and do not notice when the clock is set


class Cron:
    def __init__(
        self, applied: Collection[str, AppliedWorkflow], executions: Executions, directory: Directory, pools: Pools
    ) -> None:
        self._applied, self._executions, self._directory, self._pools = applied, executions, directory, pools
        self._changed = asyncio.Event()

    def __bool__(self) -> bool:
        """Return whether any workflow has a schedule."""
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
                async with asyncio.timeout(min([*coming, _POLL_INTERVAL]) if self else None):
                    await self._changed.wait()

    def serve(self, now: float) -> None:
        """Start every workflow that is due. It starts once, however many of its scheduled times have passed."""
        for name in list(self._applied):
            self._serve(name, now)

    def _serve(self, name: str, now: float) -> None:
        applied = self._applied.get(name)
        if not applied or not (due := _due(applied)) or due > now:
            return
        try:
            self._fire(applied)
            served = replace(applied, served_until=now, passed_over="")
        except Unavailable as error:
            served = replace(applied, passed_over=f"It is tried until it can start. {error}")
        except RotaError as error:
            served = replace(
                applied, served_until=now, passed_over=f"It was passed over at {format_moment(now)}. {error}"
            )
        if served != applied:
            self._applied.put(served)

    def summary(self, name: str) -> str:
        """Return when a workflow next starts, and why its last scheduled time started nothing, if so."""
        applied = self._applied[name]
        schedule, due = applied.workflow.schedule, _due(applied)
        sentences = applied.passed_over.splitlines()
        if schedule and due:
            sentences.insert(0, f"Next at {format_moment(due)}.")
        return " ".join(sentences)

    def require_may_start(self, workflow: Workflow) -> None:
        """Refuse a new execution if the concurrency policy or the limit allows no more at once."""
        name, active = workflow.name, self._executions.active(workflow.name)
        hint = f"`rota workflow stop {name}` ends what is under way."
        if active and workflow.schedule and workflow.schedule.concurrency is not Concurrency.ALLOW:
            policy = workflow.schedule.concurrency
            raise Refused(f"Execution {active[-1].number} has not ended, and the policy is {policy}. {hint}")
        if len(active) >= _MAX_ACTIVE:
            raise Refused(f"Workflow {name} is at the limit of {_MAX_ACTIVE} executions at once. {hint}")

    def _fire(self, applied: AppliedWorkflow) -> None:
        workflow, owner = applied.workflow, self._directory.person(applied.user)
        if not (workflow.schedule and workflow.schedule.concurrency is Concurrency.REPLACE):
            self.require_may_start(workflow)
            self._executions.start(owner, workflow, "schedule")
            return
        # Start the new execution first, so that the old ones are not stopped for one that is then refused.
        earlier = self._executions.active(workflow.name)
        running = [run for each in earlier for run in self._executions.live_runs(each) if run.attempt]
        new = self._executions.start(owner, workflow, "schedule", behind=running)
        for execution in reversed(earlier):
            self._executions.stop(execution, f"Replaced by execution {new.number} of its workflow.", owner.name)


def _due(applied: AppliedWorkflow) -> float | None:
    schedule = applied.workflow.schedule
    return next_time(schedule, applied.served_until) if schedule else None
