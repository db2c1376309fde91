"""The rules of workflows: the states of steps and executions, what a rerun keeps, and when a schedule fires."""

from collections.abc import Collection, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim

from rota.model.runs import Run
from rota.model.states import State
from rota.server.features.workflows.model import Schedule, Step

SKIPPED = "skipped"


def step_state(run: Run) -> str:
    """Return a step's state. It is skipped if its run was cancelled by nobody and never began: a dependency failed."""
    lost = run.state is State.CANCELLED and run.awaiting and not (run.attempts or run.cancelled_by)
    return SKIPPED if lost else run.state


def execution_state(runs: Sequence[Run]) -> State:
    states = {run.state for run in runs}
    if not all(state.ended for state in states):
        return State.PENDING if states == {State.PENDING} else State.RUNNING
    if states - {State.COMPLETED, State.CANCELLED}:
        return State.FAILED
    return State.CANCELLED if State.CANCELLED in states else State.COMPLETED


def reusable_steps(ordered: Sequence[Step], done: Collection[str]) -> set[str]:
    """Return the steps of `done` that depend on no step that will run again."""
    kept: set[str] = set()
    for step in ordered:
        if step.name in done and kept.issuperset(step.dependencies):
            kept.add(step.name)
    return kept


def next_time(schedule: Schedule, after: float) -> float | None:
    """Return when a schedule next fires, or None if never. Clock changes are handled as Debian's cron handles them."""
    times = (each.timestamp() for each in CronSim(schedule.cron, _local(schedule, after)))
    # In the second pass of an hour that is repeated, the library offers times of the first.
    return next((time for time in times if time > after), None)


def _local(schedule: Schedule, time: float) -> datetime:
    return datetime.fromtimestamp(time, ZoneInfo(schedule.timezone))
