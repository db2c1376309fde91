"""Submits a workflow's steps as runs, which then wait for one another through ordinary dependencies."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from rota.model.errors import NotAllowed, NotFound, Refused, RotaError
from rota.model.people import Person, Principal
from rota.model.requests import MAX_CONDITIONS, Condition, Dependencies, Grant, Payload, RunRef, When
from rota.model.runs import Run
from rota.model.states import State
from rota.server.core.live import LiveRuns
from rota.server.core.store.collection import Collection
from rota.server.core.store.records import Blob
from rota.server.core.store.store import Store
from rota.server.features.workflows.model import Execution, Step, StepRun, Workflow, in_order
from rota.server.features.workflows.policy import SKIPPED, reusable_steps, step_state
from rota.server.runs.arrays import Arrays
from rota.server.runs.service import Runs
from rota.server.runs.stopping import cancel
from rota.server.runs.submit.service import Submissions, Submit

_MAX_ENDED = 10  # ended executions that are kept for each workflow. The runs of older ones stay in the history.


class Executions:
    def __init__(self, store: Store, live: LiveRuns, arrays: Arrays, submissions: Submissions, runs: Runs) -> None:
        self._saved: Collection[tuple[str, int], Execution] = Collection(store, Execution)
        self._live, self._arrays, self._submissions, self._runs = live, arrays, submissions, runs
        self._numbers: defaultdict[str, list[int]] = defaultdict(list)
        for name, number in sorted(self._saved):
            self._numbers[name].append(number)
        self._followers: set[int] = set()  # the runs that `_on_change` has requeued, until it hears of that
        live.observe(self._on_change)

    def of(self, workflow: str) -> list[Execution]:
        """Return a workflow's executions, oldest first."""
        return [self._saved[workflow, number] for number in self._numbers.get(workflow, ())]

    def with_run(self, run: Run) -> list[Execution]:
        """Return the executions of which a run is a step. A rerun shares the steps that it kept."""
        return [each for each in self._saved.values() if any(step.run == run.id for step in each.steps)]

    def active(self, workflow: str) -> list[Execution]:
        """Return a workflow's executions that have not ended."""
        return [execution for execution in self.of(workflow) if self.live_runs(execution)]

    def live_runs(self, execution: Execution) -> list[Run]:
        return [run for step in execution.steps if (run := self._live.get(step.run))]

    def runs(self, execution: Execution) -> list[Run]:
        return [self._live[step.run] for step in execution.steps]

    def reusable(self, workflow: Workflow) -> dict[str, int]:
        """Return the run ids of the latest execution's steps that completed and are still up to date, by step."""
        earlier = {(each.name, each.digest): each.run for last in self.of(workflow.name)[-1:] for each in last.steps}
        same = {step.name: run for step in workflow.steps if (run := earlier.get((step.name, _digest(step))))}
        done = [name for name, run in same.items() if self._live[run].state is State.COMPLETED]
        return {name: same[name] for name in reusable_steps(in_order(workflow.steps), done)}

    def dry_run(self, owner: Person, step: Step) -> Grant:
        """Return a step's grant, or refuse if it could not be submitted now."""
        return self._submissions.dry_run(Principal(owner), _submit(step, ())).grant

    def start(
        self, owner: Person, workflow: Workflow, cause: str, kept: Mapping[str, int] = {}, behind: Sequence[Run] = ()
    ) -> Execution:
        """Queue all the steps except those `kept`, or none. They begin once the runs `behind` have ended.

        There is no `await`, so the runs commit together with whatever the caller records of them.
        """
        steps, runs = in_order(workflow.steps), dict(kept)
        self._submissions.require_room()
        self._submissions.backlogs.require_room(owner.id, len(steps) - len(kept))
        granted = [(step, self._grant(owner, step)) for step in steps if step.name not in kept]
        earlier = [Condition(When.ENDED, RunRef(run.id)) for run in behind[:MAX_CONDITIONS]]
        for step, grant in granted:
            needed = [Condition(When.COMPLETED, RunRef(runs[name])) for name in step.dependencies if name not in kept]
            runs[step.name] = self._submissions.add(Principal(owner), _submit(step, needed or earlier), grant).id
        numbers = self._numbers[workflow.name]
        numbers.append(numbers[-1] + 1 if numbers else 1)
        made = tuple(StepRun(step.name, runs[step.name], _digest(step)) for step in steps)
        execution = self._saved.put(Execution(workflow.name, numbers[-1], cause, time.time(), made))
        self._forget([each for each in self.of(workflow.name) if not self.live_runs(each)][:-_MAX_ENDED])
        return execution

    def stop(self, execution: Execution, reason: str, by: str) -> None:
        """Cancel an execution's runs, the last step first, so that none is shown as skipped."""
        for run in reversed(self.live_runs(execution)):
            cancel(self._live, self._arrays, self._live[run.id], reason, by)

    def forget_all(self, workflow: str) -> None:
        self._forget(self.of(workflow))
        self._numbers.pop(workflow, None)

    def _on_change(self, before: Run | None, run: Run) -> None:
        """When a step is requeued, requeue the steps that were skipped for want of it."""
        if not (before and before.state.ended) or run.state.ended or run.task:
            return
        if run.id in self._followers:
            self._followers.remove(run.id)
            return
        for execution in self.with_run(run):
            for skipped in [each for each in self.runs(execution) if step_state(each) == SKIPPED]:
                with suppress(Refused, NotAllowed, NotFound):  # as when it also needs another step that failed
                    self._runs.requeue_ended(skipped)
                    self._followers.add(skipped.id)

    def _grant(self, owner: Person, step: Step) -> Grant:
        try:
            return self.dry_run(owner, step)
        except RotaError as error:
            raise type(error)(f"Step {step.name}: {error}") from None

    def _forget(self, executions: Sequence[Execution]) -> None:
        for execution in executions:
            self._saved.discard(execution.key)
            self._numbers[execution.workflow].remove(execution.number)


def _submit(step: Step, conditions: Sequence[Condition]) -> Submit:
    request = replace(step.request, after=Dependencies(tuple(conditions)))
    return Submit(request, Payload(step.environment, named=step.environment))


def _digest(step: Step) -> str:
    """Return a digest of what affects a step's result. More time or memory is no reason to run it again."""
    request = step.request
    parts = (request.command, request.image, list(map(str, request.mounts)), request.secrets, request.project)
    return Blob.of({"parts": [*parts, sorted(step.environment.items()), sorted(step.dependencies)]}).digest[:16]
