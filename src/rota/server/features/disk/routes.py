"""Routes that say who uses the server's disk, and that remove logs."""

from typing import Annotated

from fastapi import Query

from rota.model.requests import RunRef
from rota.model.units import parse_span
from rota.server.features.disk.logs import LogRemoval
from rota.server.features.disk.usage import StorageRow, StorageUsage
from rota.server.http.context import Call, RunName
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.wire.storage import AmountView, RemovedLogsView, StorageView

router = api_router("storage")


@router.get("/storage", response_model=list[StorageView])
async def storage(call: Call, user: str | None = None) -> Json:
    """Report the caller's use of the server's disk. An admin who names no user gets everyone's, largest first."""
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


def storage_view(row: StorageRow) -> StorageView:
    def amount(kind: str) -> AmountView:
        return {"bytes": row.usage.bytes.get(kind, 0), "files": row.usage.files.get(kind, 0)}

    return {
        "user": row.person.name if row.person else None,
        "bytes": row.bytes,
        "files": row.files,
        "logs": amount("logs"),
        "outputs": amount("outputs"),
        "scratch": amount("scratch"),
        "workspace": amount("workspace"),
        "images": amount("images"),
        "volumes": {"bytes": sum(row.volumes), "files": len(row.volumes)},
        "limit": row.limit,
        "largest_runs": [{"run": run, "logs": logs, "outputs": rest} for run, logs, rest in row.usage.largest_runs],
        "complete": row.usage.complete,
        "measured_at": timestamp(row.measured_at),
    }
