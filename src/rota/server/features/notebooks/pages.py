"""The way from a run to its JupyterLab."""

from starlette.responses import Response

from rota.model.states import State
from rota.server.features.notebooks.service import Notebooks
from rota.server.features.reservations.service import Reservations
from rota.server.features.services.addresses import Addresses
from rota.server.http.console.rendering import go_to
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.runs.views import run_view

routes = Routes()

_PATIENCE = 20


@routes.get("/runs/{name}/notebook")
async def waiting_room(visit: PageRequest) -> Response:
    reservations = visit.core[Reservations]
    run = await reservations.started(await reservations.find(visit.principal, visit.name), 0)
    return visit.page("notebook.html", run=run_view(visit, run))


@routes.post("/runs/{name}/notebook")
async def enter(visit: PageRequest) -> Response:
    """While the run waits, it leads back to the waiting room, which asks again."""
    core = visit.core
    run = await core[Reservations].find(visit.principal, visit.name)
    if run.state in (State.PENDING, State.STARTING):
        await core[Reservations].started(run, _PATIENCE, even_if_waiting=True)
        return go_to(visit.request, visit.request.url.path)
    run = await core[Reservations].connectable(visit.principal, visit.name)
    notebook = await core[Notebooks].open(run)
    return go_to(visit.request, core[Addresses].front(run, notebook.port, notebook.token, "/lab", visit.principal))
