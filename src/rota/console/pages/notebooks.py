"""The way from a run to its JupyterLab."""

from starlette.responses import Response

from rota.api.views import run_view
from rota.console.answers import go_to
from rota.console.visits import Routes, Visit
from rota.model.states import State

routes = Routes()

_PATIENCE = 20


@routes.get("/runs/{name}/notebook")
async def waiting_room(visit: Visit) -> Response:
    reservations = visit.control.reservations
    run = await reservations.started(await reservations.find(visit.principal, visit.name), 0)
    return visit.page("notebook.html", run=run_view(visit, run))


@routes.post("/runs/{name}/notebook")
async def enter(visit: Visit) -> Response:
    """While the run waits, it leads back to the waiting room, which asks again."""
    control = visit.control
    run = await control.reservations.find(visit.principal, visit.name)
    if run.state in (State.PENDING, State.STARTING):
        await control.reservations.started(run, _PATIENCE, even_if_waiting=True)
        return go_to(visit.request, visit.request.url.path)
    run = await control.reservations.connectable(visit.principal, visit.name)
    notebook = await control.notebooks.open(run)
    return go_to(visit.request, control.routes.front(run, notebook.port, notebook.token, "/lab", visit.principal))
