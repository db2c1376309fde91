"""The route that opens JupyterLab in a run."""

from rota.server.features.notebooks.service import Notebooks
from rota.server.features.reservations.service import Reservations
from rota.server.http.context import Call, OwnRunName
from rota.server.http.replies import Json
from rota.server.http.routing import api_router
from rota.wire.access import NotebookView

router = api_router("access")


@router.post("/runs/{name}/notebook", response_model=NotebookView)
async def open_notebook(call: Call, name: OwnRunName) -> Json:
    """Return the port and token of the run's JupyterLab, which is installed and started if need be."""
    notebook = await call.core[Notebooks].open(await call.core[Reservations].connectable(call.principal, name))
    return Json(NotebookView(port=notebook.port, token=notebook.token))
