"""The console's list of runs, and one run's page with its charts and buttons."""

import asyncio
import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from starlette.responses import Response

from rota.model.errors import BadInput, Refused, Unavailable
from rota.model.nodes import Shape
from rota.model.requests import RunRef
from rota.model.runs import Run
from rota.model.samples import Reported, Sample
from rota.model.units import CORE, GIB, MIB, parse_span
from rota.model.words import format_size
from rota.server.core.store.history import Wanted
from rota.server.features.reservations.lifecycle import ReservationLifecycle
from rota.server.http.console.charts import LineChart, line_chart
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.console.wording import address
from rota.server.people.directory import Directory
from rota.server.quotas.pricing import Pricing
from rota.server.runs.output.artifacts import Artifacts
from rota.server.runs.output.metrics import Metrics, Trial
from rota.server.runs.output.samples import Samples
from rota.server.runs.pages.slots import ends_at
from rota.server.runs.search import Browsing
from rota.server.runs.service import Runs
from rota.server.runs.views import run_view
from rota.server.scheduler.service import Scheduler

routes = Routes()

_PAGE = 50
_POINTS = 240
_POOL_TIMEOUT = 2
MOST_METRICS = 24


class MetricChart(NamedTuple):
    chart: LineChart
    by_step: bool


def use_charts(samples: Sequence[Sample], shape: Shape) -> list[LineChart]:
    """Return the charts of a run's GPU, CPU and memory use."""

    def memory(title: str, values: Sequence[int | None]) -> LineChart | None:
        unit = GIB if max(filter(None, values), default=0) >= GIB else MIB
        return line_chart(title, list(zip(times, values, strict=True)), lambda size: format_size(int(size)), unit, unit)

    times = [each.at for each in samples]
    charts = (
        line_chart("GPU use", [(each.at, each.gpu_utilization) for each in samples], "{:.0f}%".format, 100),
        memory("GPU memory", [each.gpu_memory for each in samples]),
        line_chart(f"CPUs, of {shape.millicpus / CORE:g}", [(each.at, round(each.cpus, 2)) for each in samples], top=1),
        memory(f"Memory, of {format_size(shape.memory)}", [each.memory for each in samples]),
    )
    return list(filter(None, charts))


def metric_charts(reported: Reported) -> list[MetricChart]:
    """Return a chart for each metric: against the step if every point has one, and otherwise against time."""
    charts = []
    for name, series in list(reported.series.items())[:MOST_METRICS]:
        by_step = all(point.step is not None for point in series)
        if chart := line_chart(name, [(step or 0 if by_step else at, value) for at, step, value in series]):
            charts.append(MetricChart(chart, by_step))
    return charts


def sorted_trials(trials: Sequence[Trial], column: str, descending: bool) -> list[Trial]:
    """Sort trials by `trial`, `state`, `score` or `with.PARAMETER`. Those with no value always come last."""

    def value(trial: Trial) -> object:
        own = {"trial": trial.ref.index, "state": trial.state, "score": trial.score}
        return own.get(column, trial.parameters.get(column.removeprefix("with.")))

    def rank(trial: Trial) -> tuple[bool, float, str]:
        found = value(trial)
        return (False, found, "") if isinstance(found, int | float) else (True, 0, json.dumps(found))

    having = sorted((each for each in trials if value(each) is not None), key=rank, reverse=descending)
    return having + [each for each in trials if value(each) is None]


class Which(StrEnum):
    """The runs that the list shows."""

    ALL = "all"
    LIVE = "live"
    ENDED = "ended"


@routes.get("/runs")
async def find(request: PageRequest) -> Response:
    query, directory = request.query, request.core[Directory]
    which, words = query.choice("show", Which.ALL), query["q"]
    if len(words) > 256:
        raise BadInput("A search can have 256 characters at most.")
    named = directory.find(words)
    wanted = Wanted(
        words,
        or_owner=named.id if named else None,
        owner=directory.person(query["user"], past=True).id if query["user"] else None,
        live=None if which is Which.ALL else which is Which.LIVE,
        array=query.count("array"),
    )
    runs = await request.core[Browsing].runs(wanted, query.count("before"), _PAGE + 1)
    asked = {name: query[name] for name in ("q", "show", "user", "array")}
    older = runs[_PAGE - 1].id if runs[_PAGE:] else None
    return request.page("runs.html", runs=[run_view(request, run) for run in runs[:_PAGE]], asked=asked, older=older)


@routes.get("/runs/{name}")
async def show(request: PageRequest) -> Response:
    core = request.core
    run = core[Runs].find(RunRef.parse(request.name))
    if run.unadmitted:
        await core[Scheduler].settled()
        run = core.live[run.id]
    view, own = run_view(request, run), run.owner == request.principal.person.id or request.principal.admin
    work = await (_of_array if run.progress else _of_one)(request, run, own)
    return request.page(
        "run.html",
        run=view,
        own=own,
        ends_at=ends_at(run),
        rate=_rate(request, run),
        payer=run.grant.payer,
        command=shlex.join(view["command"]) if view["command"] and not view["script"] else None,
        **work,
    )


async def _of_array(request: PageRequest, run: Run, own: bool) -> dict[str, object]:
    found: dict[str, object] = {"tasks_cost": await request.core[Browsing].array_cost(run.id)}
    if own and run.request.sweep:
        sweep, trials = await request.core[Metrics].trials(request.principal, RunRef(run.id))
        sort = request.query["sort"] or "trial", "down" in request.query
        return found | {"sweep": sweep, "trials": sorted_trials(trials, *sort), "sort": sort}
    tasks = await request.core[Browsing].runs(Wanted(array=run.id), None, _PAGE)
    return found | {"tasks": [run_view(request, task) for task in tasks]}


async def _of_one(request: PageRequest, run: Run, own: bool) -> dict[str, object]:
    """Return the charts and artifacts for the page of a run that is not an array.

    What a slow or unreachable pool does not give is left out, so that the rest of the page still loads.
    """
    core, ref = request.core, RunRef(run.id)
    found: dict[str, object] = {"use": use_charts(core[Samples].of(run), run.grant.shape)}
    if own and not run.attempts:
        found["artifacts"] = []
    elif own:
        with suppress(TimeoutError, Unavailable, Refused):
            async with asyncio.timeout(_POOL_TIMEOUT):
                reported = await core[Metrics].of(request.principal, ref, _POINTS)
                found |= {"reported": reported, "metric_charts": metric_charts(reported)}
                found["artifacts"] = await core[Artifacts].first_page(request.principal, ref)
    return found


def _rate(request: PageRequest, run: Run) -> int:
    if run.latest or run.state.ended:
        return run.latest.rate if run.latest else 0
    return request.core[Pricing].highest_rate(run.grant.pool, run.grant.shape)


@routes.post("/runs/{name}/cancel")
async def cancel(request: PageRequest) -> Response:
    run = await request.core[Runs].cancel(request.principal, RunRef.parse(request.name))
    return _done(request, run, "has ended" if run.state.ended else "is being stopped")


@routes.post("/runs/{name}/hold")
async def hold(request: PageRequest) -> Response:
    return _done(request, await request.core[Runs].hold(request.principal, RunRef.parse(request.name)), "is held")


@routes.post("/runs/{name}/release")
async def release(request: PageRequest) -> Response:
    return _done(request, await request.core[Runs].release(request.principal, RunRef.parse(request.name)), "may start")


@routes.post("/runs/{name}/requeue")
async def requeue(request: PageRequest) -> Response:
    return _done(
        request, await request.core[Runs].requeue(request.principal, RunRef.parse(request.name)), "is requeued"
    )


@routes.post("/runs/{name}/extend")
async def extend(request: PageRequest) -> Response:
    return _done(
        request,
        await request.core[ReservationLifecycle].extend(request.principal, request.name, _span(request)),
        "has more time",
    )


@routes.post("/runs/{name}/keep-alive")
async def keep_alive(request: PageRequest) -> Response:
    run = await request.core[ReservationLifecycle].keep_alive(request.principal, request.name, _span(request))
    return _done(request, run, "will not be stopped as idle in that time")


@routes.post("/runs/{name}/start")
async def start(request: PageRequest) -> Response:
    return _done(
        request, await request.core[ReservationLifecycle].start(request.principal, request.name), "is being started"
    )


@routes.post("/runs/{name}/stop")
async def stop(request: PageRequest) -> Response:
    return _done(
        request, await request.core[ReservationLifecycle].stop(request.principal, request.name), "is being stopped"
    )


@routes.post("/runs/{name}/unpause")
async def unpause(request: PageRequest) -> Response:
    return _done(request, await request.core[ReservationLifecycle].unpause(request.principal, request.name), "goes on")


def _span(request: PageRequest) -> int:
    if not (seconds := request.form.read("time", lambda text: parse_span(text.removeprefix("+")))):
        raise BadInput("Give some time, as in 30m or 2h.")
    return seconds


def _done(request: PageRequest, run: Run, what: str) -> Response:
    return request.done(f"Run {run.label} {what}.", address("runs", run.id))
