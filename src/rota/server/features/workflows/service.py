"""Stores workflows, and starts, stops and reports on their executions."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError, quoted
from rota.model.people import Person, Principal
from rota.model.pools import Purpose
from rota.model.requests import Request
from rota.model.runs import Run
from rota.model.states import State
from rota.server.core.audit import Audit
from rota.server.core.hooks import Link, StoredRequest
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import passes
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.features.manifests.kinds import Coming, at_key
from rota.server.features.manifests.model import Part, Status, Type
from rota.server.features.workflows.cron import Cron
from rota.server.features.workflows.executions import Executions
from rota.server.features.workflows.model import AppliedWorkflow, Execution, Step, Workflow
from rota.server.features.workflows.policy import execution_state, step_state
from rota.server.people.directory import Directory
from rota.server.pools.computes import Computes
from rota.server.pools.registry import Pools
from rota.server.runs.explanations import Explanations

_ADMISSION_TYPES = (Type.TEAM, Type.POOL, Type.COMPUTE, Type.LIMITS)  # applying these changes what is admitted


class WorkflowStatus(NamedTuple):
    """The state of one execution and of its steps."""

    execution: Execution
    state: State
    ended_at: float | None
    steps: tuple[Part, ...]


class Workflows:
    """All workflows. This is also their `OwnedKind`, for `rota apply`."""

    def __init__(
        self,
        store: Store,
        live: LiveRuns,
        executions: Executions,
        directory: Directory,
        pools: Pools,
        computes: Computes,
        explanations: Explanations,
        audit: Audit,
    ) -> None:
        self._applied: Collection[str, AppliedWorkflow] = Collection(store, AppliedWorkflow)
        self._live, self._executions, self._directory, self._audit = live, executions, directory, audit
        self._pools, self._computes, self._explanations = pools, computes, explanations
        self.cron = Cron(self._applied, executions, directory, pools)
        self._ended: dict[str, WorkflowStatus] = {}  # each one's latest execution, if it has ended
        live.observe(self._on_change)
        directory.on_user_renamed.append(self._rename_user)

    def existing(self) -> Mapping[str, Workflow]:
        return {name: applied.workflow for name, applied in self._applied.items()}

    async def check(self, owner: Person, body: Workflow, coming: Coming) -> Workflow:
        """Validate a workflow. One with a schedule need only fit when its time comes."""
        await self._pools.wait_until_all_tried()
        kept = self._kept_at_apply(body)
        rules_stay = not any(kind in _ADMISSION_TYPES for kind, _ in coming)
        for index, step in enumerate(body.steps):
            self._check_names(step.request, f"dag.{index}.spec", coming)
            if kept is not None and rules_stay and step.name not in kept:
                with at_key(f"dag.{index}.spec"):
                    self._executions.dry_run(owner, step)
        return body

    def put(self, owner: Person, body: Workflow) -> None:
        """Store a workflow. One with no schedule also starts, if it is new or changed."""
        before, applied = self._applied.get(body.name), AppliedWorkflow(body, owner.name, time.time())
        if before and body.schedule and before.workflow.schedule == body.schedule:
            applied = replace(before, workflow=body)
        elif (kept := self._kept_at_apply(body)) is not None:
            try:
                self._executions.start(owner, body, "apply", kept)
            except RotaError as error:  # a rule that was applied with it, which `check` could not try
                applied = replace(applied, passed_over=f"It was applied, but could not start. {error}")
        self._applied.put(applied)
        self.cron.wake()

    def status(self, name: str) -> Status:
        applied, summary = self._applied[name], self.cron.summary(name)
        if applied.workflow.schedule and not applied.passed_over:  # warn now, before a time is missed
            found = ((step, why) for step in applied.workflow.steps if (why := self._why_refused(applied, step)))
            summary += next((f" Step {step.name}: {why}" for step, why in found), "")
        if not (executions := self._executions.of(name)):
            state, steps = "scheduled" if applied.workflow.schedule else "refused", applied.workflow.steps
            return Status(
                state, summary, tuple(Part(step.name, state, None, self._why_refused(applied, step)) for step in steps)
            )
        execution, state, _, parts = self._latest(executions[-1])
        tally = ", ".join(f"{count} {each}" for each, count in Counter(part.state for part in parts).items())
        return Status(state, f"Execution {execution.number}: {tally}. {summary}".strip(), parts)

    def stored_requests(self) -> Iterator[StoredRequest]:
        for name, applied in self._applied.items():
            if owner := self._directory.find(applied.user):
                yield from (StoredRequest(f"workflow {name}", owner, step.request) for step in applied.workflow.steps)

    def needs(self, body: Workflow) -> Iterator[tuple[Type, str]]:
        for request in (step.request for step in body.steps):
            named = ((Type.COMPUTE, request.compute), (Type.TEAM, request.team))
            yield from ((kind, name) for kind, name in named if name)

    async def delete(self, principal: Principal, name: str) -> None:
        self._stop(principal, name, f"Its workflow was deleted by {principal.person.name}.")
        self._executions.forget_all(name)
        self._applied.discard(name)
        self._ended.pop(name, None)

    async def start(self, principal: Principal, name: str, rerun: bool = False) -> WorkflowStatus:
        """Start an execution. A rerun keeps the latest execution's completed steps, unless they have changed."""
        await self._pools.wait_until_all_tried()
        applied = self._permitted(principal, name, "start")
        kept = self._kept_by_rerun(applied.workflow) if rerun else {}
        self.cron.require_may_start(applied.workflow)
        owner = self._directory.person(applied.user)
        execution = self._executions.start(owner, applied.workflow, "rerun" if rerun else "start", kept)
        self._applied.put(replace(applied, passed_over=""))
        await self._saved(principal, "workflow start", applied)
        return self._status_of(execution)

    async def stop(self, principal: Principal, name: str) -> list[WorkflowStatus]:
        """Cancel a workflow's active executions, and return them. Its schedule goes on."""
        applied = self._permitted(principal, name, "stop")
        stopped = self._stop(principal, name, f"Its workflow was stopped by {principal.person.name}.")
        await self._saved(principal, "workflow stop", applied)
        return list(map(self._status_of, stopped))

    async def history(self, principal: Principal, name: str) -> list[WorkflowStatus]:
        """Return a workflow's executions, newest first."""
        self._permitted(principal, name, "see")
        found = []
        for execution in reversed(self._executions.of(name)):
            found.append(self._status_of(execution))
            await asyncio.sleep(0)  # each may read hundreds of runs
        return found

    async def wait(self, principal: Principal, name: str, number: int | None, seconds: float) -> WorkflowStatus:
        """Return an execution once it has ended, or as it is after `seconds`. With no number, use the latest."""
        self._permitted(principal, name, "see")
        if not (found := [each for each in self._executions.of(name) if number in (None, each.number)]):
            which = f"no execution {number} on record" if number is not None else "not run yet"
            raise NotFound(f"Workflow {name} has {which}. `rota workflow start {name}` runs it now.")
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while runs := self._executions.live_runs(found[-1]):
                    await self._live.changed(runs[-1].id)
        return self._status_of(found[-1])

    def run_link(self, principal: Principal, run: Run) -> Link | None:
        """Return the link from a step's run to its latest execution."""
        name, number = max((each.key for each in self._executions.with_run(run)), default=("", 0))
        if not passes(self._permitted, principal, name, "see"):
            return None
        return Link("Workflow", f"{name}, execution {number}", f"/workflows/{name}?execution={number}")

    def _rename_user(self, old: str, new: str) -> None:
        for applied in [each for each in self._applied.values() if each.user == old]:
            self._applied.put(replace(applied, user=new))

    def _permitted(self, principal: Principal, name: str, verb: str) -> AppliedWorkflow:
        """Return a workflow, or refuse unless the caller is its owner or an admin."""
        if not (applied := self._applied.get(name)):
            raise NotFound(f"There is no workflow named {quoted(name)}. `rota get -t workflow` lists them.")
        if applied.user != principal.person.name and not principal.admin:
            raise NotAllowed(f"Workflow {name} is {applied.user}'s. Only they or an admin may {verb} it.")
        return applied

    def _check_names(self, request: Request, key: str, coming: Coming) -> None:
        with at_key(f"{key}.compute"):
            name = request.compute
            if name and (Type.COMPUTE, name) not in coming and self._computes[name].purpose is Purpose.QUERY:
                raise BadInput(f"Compute {name} is for queries. Name a runnable or gpu one.")
        with at_key(f"{key}.team"):
            if request.team and (Type.TEAM, request.team) not in coming:
                self._directory.team(request.team)
        with at_key(f"{key}.project"):
            if request.project:
                self._directory.project(request.project)

    def _kept_at_apply(self, workflow: Workflow) -> dict[str, int] | None:
        """Return the runs that applying a workflow reuses, by step, or None if applying it starts nothing."""
        name = workflow.name
        if workflow.schedule or self.existing().get(name) == workflow or self._executions.active(name):
            return None
        kept = self._executions.reusable(workflow)
        return kept if len(kept) < len(workflow.steps) else None

    def _kept_by_rerun(self, workflow: Workflow) -> dict[str, int]:
        name, latest = workflow.name, self._executions.of(workflow.name)[-1:]
        if latest and self._executions.live_runs(latest[0]):
            raise Refused(f"Workflow {name} is still running. Wait for it, or end it with `rota workflow stop {name}`.")
        if len(kept := self._executions.reusable(workflow)) == len(workflow.steps):
            raise Refused(f"Every step of workflow {name} has completed. `rota workflow start {name}` runs them anew.")
        return kept

    def _why_refused(self, applied: AppliedWorkflow, step: Step) -> str:
        try:
            self._executions.dry_run(self._directory.person(applied.user), step)
        except RotaError as error:
            return f"It could not start now. {' '.join(str(error).splitlines())}"
        return ""

    def _latest(self, execution: Execution) -> WorkflowStatus:
        """Return the status of a workflow's latest execution.

        It is cached once it has ended, so that listings do not read each step's run from the database again.
        """
        status = self._ended.get(execution.workflow)
        if not status or status.execution != execution:
            status = self._status_of(execution)
            if status.state.ended:
                self._ended[execution.workflow] = status
        return status

    def _on_change(self, before: Run | None, _: Run) -> None:
        if before and before.state.ended:  # it may have been requeued
            self._ended.clear()

    def _status_of(self, execution: Execution) -> WorkflowStatus:
        runs = self._executions.runs(execution)
        steps = tuple(
            Part(step.name, step_state(run), run.id, self._explanations.of(run).reason)
            for step, run in zip(execution.steps, runs, strict=True)
        )
        state = execution_state(runs)
        return WorkflowStatus(execution, state, max(run.ended_at or 0 for run in runs) if state.ended else None, steps)

    def _stop(self, principal: Principal, name: str, reason: str) -> list[Execution]:
        for execution in (active := self._executions.active(name))[::-1]:
            self._executions.stop(execution, reason, principal.person.name)
        return active

    async def _saved(self, principal: Principal, action: str, applied: AppliedWorkflow) -> None:
        if applied.user != principal.person.name:
            self._audit.note(principal, action, applied.workflow.name, {"owner": applied.user})
        await self._audit.saved()
