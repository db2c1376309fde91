"""Supplies the storage page's table of disk use, and the form that removes logs."""

from contextlib import suppress

from starlette.responses import Response

from rota.model.dependencies import RunRef
from rota.model.errors import Unavailable
from rota.model.words import counted, format_size
from rota.server.features.disk.logs import LogRemoval
from rota.server.features.disk.routes import storage_view
from rota.server.features.disk.usage import StorageUsage
from rota.server.http.console.requests import PageRequest, Routes
from rota.wire.storage import StorageView

routes = Routes()

_SURVEY_TIMEOUT = 2


async def disk_use(request: PageRequest) -> list[StorageView]:
    """Return the rows of disk use that the caller may see. There are none until the first survey ends."""
    with suppress(Unavailable):
        return list(
            map(storage_view, await request.core[StorageUsage].shares(request.principal, timeout=_SURVEY_TIMEOUT))
        )
    return []


@routes.post("/logs/remove")
async def remove_log(request: PageRequest) -> Response:
    removed = await request.core[LogRemoval].of_run(request.principal, RunRef.parse(request.form["run"]))
    return request.done(f"Removed the logs of {counted(removed.runs, 'run')}, {format_size(removed.bytes)}.")
