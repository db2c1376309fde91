"""Finding runs, and one run's page."""

import shlex
from collections.abc import AsyncGenerator
from contextlib import aclosing
from enum import StrEnum

from starlette.responses import Response

from rota.api.streams import Bytes
from rota.api.views import run_view
from rota.console.board import ends_at
from rota.console.visits import Routes, Visit
from rota.console.wording import address
from rota.engines.protocol import Chunk
from rota.formats.queries import TypedChange
from rota.model.dependencies import RunRef
from rota.model.errors import BadInput
from rota.model.runs import Run
from rota.store.browsing import Wanted

routes = Routes()

_PAGE = 50
_LOG_PIECE = 128 << 10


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
    tasks = await control.browsing.runs(Wanted(array=run.id), None, _PAGE) if run.progress else []
    view = run_view(visit, run)
    return visit.page(
        "run.html",
        run=view,
        own=run.owner == visit.principal.person.id or visit.principal.admin,
        ends_at=ends_at(run),
        rate=_rate(visit, run),
        command=shlex.join(filter(None, [view["script"], *(view["command"] or ())])),
        payer=run.grant.payer,
        tasks=[run_view(visit, task) for task in tasks],
    )


@routes.get("/runs/{name}/log")
async def log(visit: Visit) -> Response:
    """One piece: from `start`, or else the one that ends at `end` or at the log's own."""
    run, start, end = _readable(visit), visit.query.count("start"), visit.query.count("end")
    size = await visit.control.streams.size(run)
    end = min(size if end is None else end, size)
    # A reader who has fallen far behind skips to the end.
    start = max(end - _LOG_PIECE, 0) if start is None or end - start > 8 * _LOG_PIECE else min(start, end)
    data = b"".join([piece async for piece in _output(visit, run, start, end)])
    headers = {"Rota-Start": str(start), "Rota-Ended": str(run.state.ended).lower()}
    return Response(data, headers=headers, media_type=Bytes.media_type)


@routes.get("/runs/{name}/log/whole")
async def whole_log(visit: Visit) -> Response:
    run = _readable(visit)
    response = Bytes(_output(visit, run, 0, await visit.control.streams.size(run)))
    response.headers["Content-Disposition"] = f'attachment; filename="rota-{run.label}.log"'
    return response


@routes.post("/runs/{name}/cancel")
async def cancel(visit: Visit) -> Response:
    run = await visit.control.runs.cancel(visit.principal, RunRef.parse(visit.name))
    return _done(visit, run, "has ended" if run.state.ended else "is being stopped")


@routes.post("/runs/{name}/hold")
async def hold(visit: Visit) -> Response:
    return _done(visit, await visit.control.runs.hold(visit.principal, RunRef.parse(visit.name)), "is held")


@routes.post("/runs/{name}/release")
async def release(visit: Visit) -> Response:
    return _done(visit, await visit.control.runs.release(visit.principal, RunRef.parse(visit.name)), "may start")


@routes.post("/runs/{name}/requeue")
async def requeue(visit: Visit) -> Response:
    return _done(visit, await visit.control.runs.requeue(visit.principal, RunRef.parse(visit.name)), "is requeued")


@routes.post("/runs/{name}/extend")
async def extend(visit: Visit) -> Response:
    change = TypedChange.model_validate({"time": f"+{visit.form['time'].removeprefix('+')}"}).read()
    run = await visit.control.changes.apply(visit.principal, RunRef.parse(visit.name), change)
    return _done(visit, run, "has more time")


def _rate(visit: Visit, run: Run) -> int:
    if run.latest or run.state.ended:
        return run.latest.rate if run.latest else 0
    return visit.control.pricing.highest_rate(run.grant.pool, run.grant.shape)


def _done(visit: Visit, run: Run, what: str) -> Response:
    return visit.done(f"Run {run.label} {what}.", address("runs", run.id))


def _readable(visit: Visit) -> Run:
    return visit.control.streams.readable(visit.principal, RunRef.parse(visit.name))


async def _output(visit: Visit, run: Run, start: int, end: int) -> AsyncGenerator[bytes, None]:
    async with aclosing(visit.control.streams.output(run.id, start)) as items:
        while start < end and isinstance(item := await anext(items, None), Chunk):
            yield item.data[: end - start]
            start += len(item.data)
