"""The use of the server's disk, which the storage page shows, and the removal of logs."""

from contextlib import suppress

from starlette.responses import Response

from rota.api.storage import StorageView, storage_view
from rota.console.visits import Routes, Visit
from rota.model.dependencies import RunRef
from rota.model.errors import Unavailable
from rota.model.words import counted, format_size

routes = Routes()

_PATIENCE = 2


async def disk_use(visit: Visit) -> list[StorageView]:
    """Return nothing while the first survey is under way."""
    with suppress(Unavailable):
        return list(map(storage_view, await visit.control.storage.shares(visit.principal, patience=_PATIENCE)))
    return []


@routes.post("/logs/remove")
async def remove_log(visit: Visit) -> Response:
    removed = await visit.control.log_removal.of_run(visit.principal, RunRef.parse(visit.form["run"]))
    return visit.done(f"Removed the logs of {counted(removed.runs, 'run')}, {format_size(removed.bytes)}.")
