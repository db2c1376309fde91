"""Routes for volumes."""

from pydantic import Field

from rota.model.storage.volumes import Volume, volume_name, volume_size
from rota.server.features.volumes.service import Volumes
from rota.server.http.context import Body, Call
from rota.server.http.replies import Json, money, timestamp
from rota.server.http.routing import api_router
from rota.server.quotas.credits import HOURS_A_MONTH
from rota.wire.storage import VolumeView

router = api_router("storage")


class Size(Body):
    size: str = Field(examples=["100G"])


class NewVolume(Size):
    name: str
    pool: str | None = None
    team: str | None = Field(None, description="By default the caller's first. With `none` it is the caller's alone.")


@router.get("/volumes", response_model=list[VolumeView])
async def volumes(call: Call) -> Json:
    """List the volumes that the caller created or may use. An admin sees all."""
    return Json([volume_view(call, volume) for volume in call.core[Volumes].listed(call.principal)])


@router.post("/volumes", status_code=201, response_model=VolumeView)
async def create_volume(call: Call, new: NewVolume) -> Json:
    name, size = volume_name(new.name), volume_size(new.size)
    return Json(volume_view(call, await call.core[Volumes].create(call.principal, name, size, new.pool, new.team)), 201)


@router.patch("/volumes/{name}", response_model=VolumeView)
async def resize_volume(call: Call, name: str, change: Size) -> Json:
    """Enlarge a volume that no run has mounted."""
    return Json(volume_view(call, await call.core[Volumes].resize(call.principal, name, volume_size(change.size))))


@router.delete("/volumes/{name}", status_code=204)
async def remove_volume(call: Call, name: str, force: bool = False, confirmed: bool = False) -> None:
    """Remove a volume and its data. One that a workflow or a service names is removed only with `confirmed`.

    With `force`, an admin removes its record even if the data cannot be removed.
    """
    await call.core[Volumes].remove(call.principal, name, force, confirmed)


def volume_view(call: Call, volume: Volume) -> VolumeView:
    backing, runs = volume.backing, call.core[Volumes].attachments.runs_with(volume.name)
    cost = money(volume.rate * HOURS_A_MONTH)
    return {
        "name": volume.name,
        "pool": volume.pool,
        "size": volume.size,
        "enforced": bool(backing and backing.enforced),
        "user": volume.user,
        "team": volume.team,
        "source": backing.source if backing else None,
        "runs": [run.id for run in runs if run.attempt],
        "monthly_cost": round(cost, 2) or cost,  # one that costs under half a cent is not free
        "note": _note(call, volume),
        "created_at": timestamp(volume.created_at),
    }


def _note(call: Call, volume: Volume) -> str:
    if not volume.backing:
        return "It is being made, or that was cut short."
    return call.core[Volumes].note(volume, volume.backing)
