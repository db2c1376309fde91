"""Workflows: steps that wait for one another, and the executions that make runs of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from graphlib import TopologicalSorter

from rota.model.requests import Request
from rota.server.core.store.records import setting

MAX_STEPS = 500


class Concurrency(StrEnum):
    """What a schedule does when its time comes and an earlier execution has not ended."""

    ALLOW = "Allow"
    FORBID = "Forbid"
    REPLACE = "Replace"


@dataclass(frozen=True, slots=True)
class Schedule:
    cron: str
    timezone: str = "UTC"
    concurrency: Concurrency = Concurrency.ALLOW


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    request: Request
    environment: Mapping[str, str] = field(default_factory=dict)
    dependencies: tuple[str, ...] = ()
    title: str | None = None
    description: str | None = None


@dataclass(frozen=True, slots=True)
class Workflow:
    name: str
    steps: tuple[Step, ...]
    schedule: Schedule | None = None
    title: str | None = None


@setting("workflow", key="workflow.name")
@dataclass(frozen=True, slots=True)
class AppliedWorkflow:
    """A stored workflow, with its owner and how far its schedule has got."""

    workflow: Workflow
    user: str
    served_until: float  # every scheduled time up to this one has been dealt with
    passed_over: str = ""  # why the latest scheduled time started nothing


@dataclass(frozen=True, slots=True)
class StepRun:
    name: str
    run: int
    digest: str  # of the step's definition when the run was submitted


@setting("execution", key="key")
@dataclass(frozen=True, slots=True)
class Execution:
    """One pass through a workflow. It stores no state: that is derived from its runs."""

    workflow: str
    number: int
    cause: str
    started_at: float
    steps: tuple[StepRun, ...]  # each after those that it depends on

    @property
    def key(self) -> tuple[str, int]:
        return self.workflow, self.number


def in_order(steps: Sequence[Step]) -> list[Step]:
    """Return the steps, each after those that it depends on. Raises graphlib.CycleError."""
    by_name, sorter = {step.name: step for step in steps}, TopologicalSorter[str]()
    for name in by_name:  # so that ties stay as they were written
        sorter.add(name)
    for step in steps:
        sorter.add(step.name, *step.dependencies)
    return [by_name[name] for name in sorter.static_order()]
