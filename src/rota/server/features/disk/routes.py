"""Routes that say who uses the server's disk, and that remove logs."""

from typing import Annotated

from fastapi import APIRouter, Query

from rota.model.dependencies import RunRef
from rota.model.units import parse_span
from rota.server.features.disk.logs import LogRemoval
from rota.server.features.disk.usage import StorageRow, StorageUsage
from rota.server.http.context import Call, Json, RunName
from rota.server.http.routing import LazyRoute
from rota.server.runs.views import timestamp
from rota.wire.storage import AmountView, RemovedLogsView
from rota.wire.storage import StorageView as StorageView

router = APIRouter(tags=["storage"], route_class=LazyRoute)


@router.get("/storage", response_model=list[StorageView])
async def storage(call: Call, user: str | None = None) -> Json:
    """The caller's use of the server's disk. An admin who names no user gets everyone's, largest first."""
    return Json(list(map(storage_view, await call.core[StorageUsage].shares(call.principal, user))))


@router.delete("/runs/{name}/logs", response_model=RemovedLogsView)
async def remove_log(call: Call, name: RunName) -> Json:
    """Remove the log and metrics of an ended run, or of each ended task of an array."""
    return Json((await call.core[LogRemoval].of_run(call.principal, RunRef.parse(name)))._asdict())


@router.delete("/logs", response_model=RemovedLogsView)
async def remove_logs(
    call: Call, user: str | None = None, older_than: Annotated[str | None, Query(examples=["30d"])] = None
) -> Json:
    """Remove the logs and metrics of all one person's ended runs: by default, the caller's."""
    age = None if older_than is None else parse_span(older_than)
    return Json((await call.core[LogRemoval].of_person(call.principal, user, age))._asdict())


def storage_view(share: StorageRow) -> StorageView:
    def amount(kind: str) -> AmountView:
        return {"bytes": share.usage.bytes.get(kind, 0), "files": share.usage.files.get(kind, 0)}

    return {
        "user": share.person.name if share.person else None,
        "bytes": share.bytes,
        "files": share.files,
        "logs": amount("logs"),
        "outputs": amount("outputs"),
        "scratch": amount("scratch"),
        "workspace": amount("workspace"),
        "volumes": {"bytes": sum(share.volumes), "files": len(share.volumes)},
        "limit": share.limit,
        "largest_runs": [{"run": run, "logs": logs, "outputs": rest} for run, logs, rest in share.usage.largest_runs],
        "complete": share.usage.complete,
        "measured_at": timestamp(share.measured_at),
    }
