"""The buttons on a run's page."""

from starlette.responses import Response

from rota.console.visits import Routes, Visit
from rota.console.wording import address
from rota.model.dependencies import RunRef
from rota.model.errors import BadInput
from rota.model.runs import Run
from rota.model.units import parse_span

routes = Routes()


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
    return _done(visit, await visit.control.tenancy.extend(visit.principal, visit.name, _span(visit)), "has more time")


@routes.post("/runs/{name}/keep-alive")
async def keep_alive(visit: Visit) -> Response:
    run = await visit.control.tenancy.keep_alive(visit.principal, visit.name, _span(visit))
    return _done(visit, run, "will not be stopped as idle in that time")


@routes.post("/runs/{name}/start")
async def start(visit: Visit) -> Response:
    return _done(visit, await visit.control.tenancy.start(visit.principal, visit.name), "is being started")


@routes.post("/runs/{name}/stop")
async def stop(visit: Visit) -> Response:
    return _done(visit, await visit.control.tenancy.stop(visit.principal, visit.name), "is being stopped")


@routes.post("/runs/{name}/unpause")
async def unpause(visit: Visit) -> Response:
    return _done(visit, await visit.control.tenancy.unpause(visit.principal, visit.name), "goes on")


def _span(visit: Visit) -> int:
    if not (seconds := visit.form.read("time", lambda text: parse_span(text.removeprefix("+")))):
        raise BadInput("Give some time, as in 30m or 2h.")
    return seconds


def _done(visit: Visit, run: Run, what: str) -> Response:
    return visit.done(f"Run {run.label} {what}.", address("runs", run.id))
