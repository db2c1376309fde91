"""Routes for volumes, and for what runs leave in their outputs folders."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Query
from pydantic import Field

from rota.model.dependencies import RunRef
from rota.model.storage.volumes import Volume, volume_name, volume_size
from rota.server.features.volumes.service import Volumes
from rota.server.http.context import Body, Call, Json, RunName
from rota.server.http.routing import LazyRoute
from rota.server.quotas.credits import HOURS_A_MONTH
from rota.server.runs.output.artifacts import Artifacts
from rota.server.runs.output.routes import BYTES, ArtifactList, Bytes
from rota.server.runs.views import money, timestamp
from rota.wire.common import NoteView
from rota.wire.output import ArtifactView, LeftOutView
from rota.wire.storage import VolumeView

router = APIRouter(tags=["storage"], route_class=LazyRoute)


class Size(Body):
    size: str = Field(examples=["100G"])


class NewVolume(Size):
    name: str
    pool: str | None = None
    team: str | None = Field(None, description="By default the caller's first. With `none` it is the caller's alone.")


@router.get("/volumes", response_model=list[VolumeView])
async def volumes(call: Call) -> Json:
    """Those that the caller made or may use. An admin sees all."""
    return Json([volume_view(call, volume) for volume in call.core[Volumes].listed(call.principal)])


@router.post("/volumes", status_code=201, response_model=VolumeView)
async def create_volume(call: Call, new: NewVolume) -> Json:
    name, size = volume_name(new.name), volume_size(new.size)
    return Json(volume_view(call, await call.core[Volumes].create(call.principal, name, size, new.pool, new.team)), 201)


@router.patch("/volumes/{name}", response_model=VolumeView)
async def resize_volume(call: Call, name: str, change: Size) -> Json:
    """Make it larger, while no run has it."""
    return Json(volume_view(call, await call.core[Volumes].resize(call.principal, name, volume_size(change.size))))


@router.delete("/volumes/{name}", status_code=204)
async def remove_volume(call: Call, name: str, force: bool = False) -> None:
    """With its data. With `force`, an admin has it forgotten even if that cannot be removed."""
    await call.core[Volumes].remove(call.principal, name, force)


@router.get("/runs/{name}/artifacts", response_model=list[ArtifactView | LeftOutView])
async def artifacts(
    call: Call,
    name: RunName,
    path: Annotated[str, Query(description="Only this file or folder, written as for `/artifact`.")] = "",
    left_out: Annotated[bool, Query(description="List what cannot be fetched too, such as links.")] = False,
) -> Bytes:
    """Every file in its outputs folder. The list is streamed, and a long one is in no fixed order."""
    wanted = unquote(path, errors="surrogateescape")
    return ArtifactList(await call.core[Artifacts].pages(call.principal, RunRef.parse(name), wanted), left_out)


@router.delete("/runs/{name}/artifacts", response_model=NoteView)
async def remove_artifacts(call: Call, name: RunName) -> Json:
    """Its whole outputs folder, once it has ended."""
    return Json(NoteView(note=await call.core[Artifacts].remove(call.principal, RunRef.parse(name))))


@router.get("/runs/{name}/artifact", response_class=Bytes, responses={200: BYTES})
async def artifact(
    call: Call,
    name: RunName,
    path: Annotated[str, Query(description="As it is listed, but with % and bytes that are not UTF-8 written as %XX.")],
) -> Bytes:
    wanted = unquote(path, errors="surrogateescape")
    return Bytes(await call.core[Artifacts].read(call.principal, RunRef.parse(name), wanted))


def volume_view(call: Call, volume: Volume) -> VolumeView:
    backing, runs = volume.backing, call.core[Volumes].attachments.runs_with(volume.name)
    return {
        "name": volume.name,
        "pool": volume.pool,
        "size": volume.size,
        "enforced": bool(backing and backing.enforced),
        "user": volume.user,
        "team": volume.team,
        "source": backing.source if backing else None,
        "runs": [run.id for run in runs if run.attempt],
        "monthly_cost": round(money(volume.rate * HOURS_A_MONTH), 2),
        "note": _note(call, volume),
        "created_at": timestamp(volume.created_at),
    }


def _note(call: Call, volume: Volume) -> str:
    if not volume.backing:
        return "It is being made, or that was cut short."
    return call.core[Volumes].note(volume, volume.backing)
