"""Finding runs, and one run's page."""

import asyncio
import shlex
from contextlib import suppress
from enum import StrEnum

from starlette.responses import Response

from rota.api.views import run_view
from rota.console import results
from rota.console.answers import is_refresh
from rota.console.board import ends_at
from rota.console.visits import Routes, Visit
from rota.model.dependencies import RunRef
from rota.model.errors import BadInput, Refused, Unavailable
from rota.model.runs import Run
from rota.store.browsing import Wanted

routes = Routes()

_PAGE = 50
_POINTS = 240
_PATIENCE = 2


class Which(StrEnum):
    ALL = "all"
    LIVE = "live"
    ENDED = "ended"


@routes.get("/runs")
async def find(visit: Visit) -> Response:
    query, directory = visit.query, visit.control.directory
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
    runs = await visit.control.browsing.runs(wanted, query.count("before"), _PAGE + 1)
    asked = {name: query[name] for name in ("q", "show", "user", "array")}
    older = runs[_PAGE - 1].id if runs[_PAGE:] else None
    return visit.page("runs.html", runs=[run_view(visit, run) for run in runs[:_PAGE]], asked=asked, older=older)


@routes.get("/runs/{name}")
async def show(visit: Visit) -> Response:
    control = visit.control
    run = control.runs.find(RunRef.parse(visit.name))
    if run.unadmitted:
        await control.scheduler.settled()
        run = control.live[run.id]
    view, own = run_view(visit, run), run.owner == visit.principal.person.id or visit.principal.admin
    work = await (_of_array if run.progress else _of_one)(visit, run, own)
    return visit.page(
        "run.html",
        run=view,
        own=own,
        ends_at=ends_at(run),
        rate=_rate(visit, run),
        payer=run.grant.payer,
        command=shlex.join(view["command"]) if view["command"] and not view["script"] else None,
        **work,
    )


async def _of_array(visit: Visit, run: Run, own: bool) -> dict[str, object]:
    found: dict[str, object] = {"tasks_cost": await visit.control.browsing.array_cost(run.id)}
    if own and run.request.sweep:
        sweep, trials = await visit.control.metrics.trials(visit.principal, RunRef(run.id))
        sort = visit.query["sort"] or "trial", "down" in visit.query
        return found | {"sweep": sweep, "trials": results.sorted_trials(trials, *sort), "sort": sort}
    tasks = await visit.control.browsing.runs(Wanted(array=run.id), None, _PAGE)
    return found | {"tasks": [run_view(visit, task) for task in tasks]}


async def _of_one(visit: Visit, run: Run, own: bool) -> dict[str, object]:
    """What a slow or lost pool does not give is left out, so that the rest of the page still comes."""
    control, ref = visit.control, RunRef(run.id)
    found: dict[str, object] = {"use": results.use_charts(control.samples.of(run), run.grant.shape)}
    if own and not run.attempts:
        found["artifacts"] = []
    elif own:
        with suppress(TimeoutError, Unavailable, Refused):
            async with asyncio.timeout(_PATIENCE):
                reported = await control.metrics.of(visit.principal, ref, _POINTS)
                found |= {"reported": reported, "metric_charts": results.metric_charts(reported)}
                if run.state.ended or not is_refresh(visit.request):  # each look may be a call to a cluster
                    found["artifacts"] = await control.artifacts.first_page(visit.principal, ref)
    return found


def _rate(visit: Visit, run: Run) -> int:
    if run.latest or run.state.ended:
        return run.latest.rate if run.latest else 0
    return visit.control.pricing.highest_rate(run.grant.pool, run.grant.shape)
