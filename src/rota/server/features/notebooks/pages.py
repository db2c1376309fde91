"""The console's pages that wait for a run and then open its JupyterLab."""

from starlette.responses import Response

from rota.model.states import State
from rota.server.features.notebooks.service import Notebooks
from rota.server.features.reservations.service import Reservations
from rota.server.features.services.addresses import Addresses
from rota.server.http.console.rendering import go_to
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.runs.views import run_view

routes = Routes()

_START_TIMEOUT = 20


@routes.get("/runs/{name}/notebook")
async def waiting_page(request: PageRequest) -> Response:
    reservations = request.core[Reservations]
    run = await reservations.started(await reservations.find(request.principal, request.name), 0)
    return request.page("notebook.html", run=run_view(request, run))


@routes.post("/runs/{name}/notebook")
async def open_notebook(request: PageRequest) -> Response:
    """Redirect to the run's JupyterLab. While the run waits, answer 202, and the waiting page posts again."""
    core = request.core
    run = await core[Reservations].find(request.principal, request.name)
    if run.state in (State.PENDING, State.STARTING):
        await core[Reservations].started(run, _START_TIMEOUT, even_if_waiting=True)
        return Response(status_code=202)
    run = await core[Reservations].connectable(request.principal, request.name)
    notebook = await core[Notebooks].open(run)
    link = await core[Addresses].link_to_run(run, notebook.port, notebook.token, "/lab", request.principal)
    return go_to(request.http, link)
