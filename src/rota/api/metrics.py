"""Routes for what runs report of themselves."""

import asyncio
from typing import Annotated, Any, NotRequired

from fastapi import APIRouter, Query
from typing_extensions import TypedDict

from rota.api.context import Call, Json, RunName
from rota.api.routing import LazyRoute
from rota.api.views import timestamp
from rota.model.dependencies import RunRef
from rota.model.metrics import Reported
from rota.model.states import State

router = APIRouter(tags=["runs"], route_class=LazyRoute)


class PointView(TypedDict):
    at: str
    step: float | None
    value: float | None  # null where the job reported NaN or infinity


class MetricsView(TypedDict):
    progress: float | None  # percent
    metrics: dict[str, list[PointView]]
    left_out: NotRequired[list[str]]  # a sentence for each thing that is missing, other than by `points`


class TrialView(TypedDict):
    run: str
    state: State
    parameters: dict[str, Any]
    score: float | None


class SweepView(TypedDict):
    metric: str
    lower_is_better: bool
    best: TrialView | None
    trials: list[TrialView]


@router.get("/runs/{name}/metrics", response_model=MetricsView)
async def run_metrics(
    call: Call,
    name: RunName,
    points: Annotated[
        int, Query(ge=1, le=100_000, description="At most, of each. The last is always among them.")
    ] = 500,
) -> Json:
    """The metrics and progress that a run has reported."""
    found = await call.control.metrics.of(call.principal, RunRef.parse(name), points)
    return await asyncio.to_thread(_rendered, found)  # a million points take seconds


def _rendered(found: Reported) -> Json:
    metrics = {
        metric: [PointView(at=timestamp(at), step=step, value=value) for at, step, value in series]
        for metric, series in found.series.items()
    }
    view = MetricsView(progress=found.progress, metrics=metrics)
    if found.left_out:
        view["left_out"] = list(found.left_out)
    return Json(view)


@router.get("/runs/{name}/trials", response_model=SweepView)
async def sweep_trials(call: Call, name: RunName) -> Json:
    """A sweep's trials, and the best of those that have completed."""
    sweep, trials = await call.control.metrics.trials(call.principal, RunRef.parse(name))
    views = [
        TrialView(run=str(each.ref), state=each.state, parameters=each.parameters, score=each.score) for each in trials
    ]
    best = next((view for view, trial in zip(views, trials, strict=True) if trial.best), None)
    return Json(SweepView(metric=sweep.metric, lower_is_better=sweep.lower_is_better, best=best, trials=views))
