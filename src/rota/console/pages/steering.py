"""The buttons on a run's page."""

from starlette.responses import Response

from rota.console.visits import Routes, Visit
from rota.console.wording import address
from rota.formats.queries import TypedChange
from rota.model.dependencies import RunRef
from rota.model.runs import Run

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
    change = TypedChange.model_validate({"time": f"+{visit.form['time'].removeprefix('+')}"}).read()
    run = await visit.control.changes.apply(visit.principal, RunRef.parse(visit.name), change)
    return _done(visit, run, "has more time")


def _done(visit: Visit, run: Run, what: str) -> Response:
    return visit.done(f"Run {run.label} {what}.", address("runs", run.id))
