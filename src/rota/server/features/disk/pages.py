"""The use of the server's disk, which the storage page shows, and the removal of logs."""

from contextlib import suppress

from starlette.responses import Response

from rota.model.dependencies import RunRef
from rota.model.errors import Unavailable
from rota.model.words import counted, format_size
from rota.server.features.disk.logs import LogRemoval
from rota.server.features.disk.routes import StorageView, storage_view
from rota.server.features.disk.usage import StorageUsage
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()

_PATIENCE = 2


async def disk_use(visit: PageRequest) -> list[StorageView]:
    """Return nothing while the first survey is under way."""
    with suppress(Unavailable):
        return list(map(storage_view, await visit.core[StorageUsage].shares(visit.principal, patience=_PATIENCE)))
    return []


@routes.post("/logs/remove")
async def remove_log(visit: PageRequest) -> Response:
    removed = await visit.core[LogRemoval].of_run(visit.principal, RunRef.parse(visit.form["run"]))
    return visit.done(f"Removed the logs of {counted(removed.runs, 'run')}, {format_size(removed.bytes)}.")
