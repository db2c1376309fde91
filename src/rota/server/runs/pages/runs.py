"""The console's list of runs, and one run's page with its buttons."""

import asyncio
import json
import shlex
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial

from starlette.responses import Response

from rota.model.arrays import Indices
from rota.model.errors import BadInput, Refused, Unavailable
from rota.model.requests import Kind, RunRef, Script
from rota.model.runs import Run
from rota.model.states import State
from rota.model.units import parse_span
from rota.model.words import format_duration
from rota.server.core.permissions import passes
from rota.server.core.store.history import Wanted
from rota.server.features.reservations.lifecycle import ReservationLifecycle
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.console.wording import address
from rota.server.people.directory import Directory
from rota.server.quotas.pricing import Pricing
from rota.server.runs.arrays import Arrays
from rota.server.runs.changes import Changes
from rota.server.runs.output.artifacts import Artifacts
from rota.server.runs.output.metrics import Metrics, Trial
from rota.server.runs.output.samples import Samples
from rota.server.runs.pages.charts import POINTS, metric_charts, use_charts
from rota.server.runs.pages.slots import ends_at
from rota.server.runs.search import Browsing
from rota.server.runs.service import Runs
from rota.server.runs.submit.again import require_repeatable
from rota.server.runs.views import views_with_costs
from rota.server.scheduler.service import Scheduler
from rota.wire.runs import RunView

routes = Routes()

_PAGE = 50
_POOL_TIMEOUT = 2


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
    FAILED = "failed"  # all that ended without completing


@routes.get("/runs")
async def find(request: PageRequest) -> Response:
    query, directory = request.query, request.core[Directory]
    which, words = query.choice("show", Which.ALL), query["q"]
    if len(words) > 256:
        raise BadInput("A search can have 256 characters at most.")
    wanted = Wanted(
        words,
        or_owners=[each.id for each in directory.people.values() if words.casefold() in each.name.casefold()],
        owner=directory.person(query["user"], past=True).id if query["user"] else None,
        live=None if which is Which.ALL else which is Which.LIVE,
        array=query.count("array"),
        failed=which is Which.FAILED,
    )
    runs, older = await _page_of(request, wanted)
    asked = {name: query[name] for name in ("q", "show", "user", "array")}
    return request.page("runs.html", runs=runs, asked=asked, older=older)


async def _page_of(request: PageRequest, wanted: Wanted) -> tuple[list[RunView], int | None]:
    """Return the page of runs that the query names, and the `before` of the next page if there is one."""
    runs = await request.core[Browsing].runs(wanted, request.query.count("before"), _PAGE + 1)
    return await views_with_costs(request, runs[:_PAGE]), runs[_PAGE - 1].id if runs[_PAGE:] else None


@routes.get("/runs/{name}")
async def show(request: PageRequest) -> Response:
    core = request.core
    run = core[Runs].find(RunRef.parse(request.name))
    if run.unadmitted:
        await core[Scheduler].settled()
        run = core.live[run.id]
    own = run.owner == request.principal.person.id or request.principal.admin
    (view,) = await views_with_costs(request, [run])
    work = await (_of_array if run.progress else _of_one)(request, run, own)
    return request.page(
        "run.html",
        run=view,
        own=own,
        actions=_actions(request, run) if own else (),
        ends_at=ends_at(run),
        rate=_rate(request, run),
        payer=run.grant.payer,
        command=shlex.join(view["command"] or ()),
        script=core.store.blob(Script, run.script) if own and run.script else None,
        links=[link for find_link in core.hooks.run_links if (link := find_link(request.principal, run))],
        **work,
    )


def _actions(request: PageRequest, run: Run) -> set[str]:
    """Return the actions that would change the run, as far as the checks that would refuse them can tell."""
    core, principal = request.core, request.principal
    checks: dict[str, Callable[[], object]] = {}
    if run.hold:
        checks["release"] = partial(core[Runs].check_release, principal, run)
    elif run.state is State.PENDING or run.unadmitted:
        checks["hold"] = partial(core[Runs].check_hold, run)
    if run.progress or run.state.ended or (run.state is State.RUNNING and run.request.kind is Kind.JOB):
        checks["requeue"] = partial(core[Runs].check_requeue, run)
    checks["extend"] = partial(core[Changes].check_extend, principal, run)
    checks["again"] = partial(require_repeatable, principal, run)
    return {action for action, check in checks.items() if passes(check)}


async def _of_array(request: PageRequest, run: Run, own: bool) -> dict[str, object]:
    assert run.progress
    only_failed = request.query.choice("show", Which.ALL) is Which.FAILED
    found: dict[str, object] = {"failed": run.progress.failed, "only_failed": only_failed}
    if own and run.request.sweep and not only_failed:
        sweep, trials = await request.core[Metrics].trials(request.principal, RunRef(run.id))
        sort = request.query["sort"] or "trial", "down" in request.query
        return found | {"sweep": sweep, "trials": sorted_trials(trials, *sort), "sort": sort}
    tasks, older = await _page_of(request, Wanted(array=run.id, failed=only_failed))
    indices = Indices.of(task["array_index"] or 0 for task in tasks)
    return found | {"tasks": tasks, "older": older, "indices": indices, "is_sweep": bool(run.request.sweep)}


async def _of_one(request: PageRequest, run: Run, own: bool) -> dict[str, object]:
    """Return the charts and artifacts for the page of a run that is not an array.

    What a slow or unreachable pool does not give is left out, so that the rest of the page still loads.
    """
    core, ref = request.core, RunRef(run.id)
    found: dict[str, object] = {"use": use_charts(run, core[Samples].of(run))}
    if own and not run.attempts:
        found["artifacts"] = []
    elif own:
        try:
            async with asyncio.timeout(_POOL_TIMEOUT):
                reported = await core[Metrics].of(request.principal, ref, POINTS)
                found |= {"reported": reported, "metric_charts": metric_charts(reported)}
                found["artifacts"] = await core[Artifacts].first_page(request.principal, ref)
        except (TimeoutError, Unavailable, Refused) as error:
            found["missing"] = str(error) or f"Pool {run.grant.pool} is slow to answer."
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
    run = await request.core[Runs].requeue(request.principal, RunRef.parse(request.name))
    return _done(request, run, "has its failed tasks back in the queue" if run.progress else "is requeued")


@routes.post("/runs/{name}/extend", idempotent=True)
async def extend(request: PageRequest) -> Response:
    """Add time. It asks first if the limit is not the one that the form saw, as after a retry across a restart."""
    limit = request.core[Arrays].find(RunRef.parse(request.name)).total_time
    if limit and request.form.count("limit") not in (None, limit):
        request.confirm(f"Its time limit has been changed to {format_duration(limit)} meanwhile. Add more?", "Extend")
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
