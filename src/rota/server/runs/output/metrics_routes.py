"""Routes for the metrics that a run reports, and for a sweep's trials."""

import asyncio
from typing import Annotated

from fastapi import Query

from rota.model.requests import RunRef
from rota.model.samples import Reported
from rota.server.http.context import Call, RunName
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.server.runs.output.metrics import Metrics
from rota.wire.output import MetricsView, PointView, SweepView, TrialView

router = api_router("runs")


@router.get("/runs/{name}/metrics", response_model=MetricsView)
async def run_metrics(
    call: Call,
    name: RunName,
    points: Annotated[
        int, Query(ge=1, le=100_000, description="The most points for each metric. The last and the extremes stay.")
    ] = 500,
) -> Json:
    """Return the metrics and progress that a run has reported."""
    found = await call.core[Metrics].of(call.principal, RunRef.parse(name), points)
    return await asyncio.to_thread(_metrics_reply, found)  # a million points take seconds


def _metrics_reply(found: Reported) -> Json:
    metrics = {
        metric: [
            PointView(at=timestamp(at), step=step, value=value, attempt=attempt) for at, step, value, attempt in series
        ]
        for metric, series in found.series.items()
    }
    view = MetricsView(progress=found.progress, metrics=metrics)
    if found.left_out:
        view["left_out"] = list(found.left_out)
    return Json(view)


@router.get("/runs/{name}/trials", response_model=SweepView)
async def sweep_trials(call: Call, name: RunName) -> Json:
    """Return a sweep's trials, and the best of those that have completed."""
    sweep, trials = await call.core[Metrics].trials(call.principal, RunRef.parse(name))
    views = [
        TrialView(run=str(each.ref), state=each.state, parameters=each.parameters, score=each.score) for each in trials
    ]
    best = next((view for view, trial in zip(views, trials, strict=True) if trial.best), None)
    return Json(SweepView(metric=sweep.metric, lower_is_better=sweep.lower_is_better, best=best, trials=views))
