"""Routes that apply, list and delete manifests."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import Base64Bytes, Field

from rota.model.sizes import MAX_MANIFESTS
from rota.server.features.manifests.formats.documents import write_documents
from rota.server.features.manifests.formats.files import Formats, difference, parse_type
from rota.server.features.manifests.json_schemas import json_schema
from rota.server.features.manifests.model import Manifest, Part, Status, Type
from rota.server.features.manifests.service import Change, Resources
from rota.server.http.context import Body, Call, Name
from rota.server.http.replies import Json
from rota.server.http.routing import api_router
from rota.wire.manifests import AppliedView, DeletedView, PartView, ResourceView, StatusView

router = api_router("resources")

T = TypeVar("T")


class File(Body):
    name: Annotated[str, Field(max_length=4096, description="What errors call it.")]
    content: Base64Bytes


Files = Annotated[list[File], Field(max_length=MAX_MANIFESTS)]


@router.get("/resources", response_model=list[ResourceView])
async def list_resources(call: Call, type: Name | None = None, name: Name | None = None) -> Json:  # noqa: A002
    """List resources, each as a manifest that `apply` accepts."""
    resources = call.core[Resources]
    found = resources.get(call.principal, parse_type(type) if type else None, name)
    return await _rendered(
        partial(_view, call.core[Formats]), [(each, resources.status(each.header)) for each in found]
    )


@router.get("/resources/schema", response_model=dict[str, Any])
async def resource_schema(call: Call, type: Name | None = None) -> Json:  # noqa: A002
    """Return the JSON Schema of one type of manifest, of a `task` file, or by default of any manifest."""
    return Json(json_schema(type, call.core[Formats]))


@router.post("/resources/apply", response_model=list[AppliedView])
async def apply(call: Call, files: Files, lint: bool = False) -> Json:
    """Create or change what the files describe.

    If any of it is invalid, nothing is applied. `lint` only checks and compares.
    """
    resources = call.core[Resources]
    changes = await resources.apply(call.principal, await _read(call, files), lint)
    statuses = [None if lint else resources.status(each.after.header) for each in changes]
    return await _rendered(partial(_applied, call.core[Formats]), list(zip(changes, statuses, strict=True)))


@router.post("/resources/delete", response_model=list[DeletedView])
async def delete_described(call: Call, files: Files) -> Json:
    """Delete what the files describe."""
    return await _delete(call, [manifest.header.key for manifest in await _read(call, files)])


@router.delete("/resources/{name}", response_model=list[DeletedView])
async def delete_named(call: Call, name: Name, type: Name) -> Json:  # noqa: A002
    return await _delete(call, [(parse_type(type), name)])


async def _read(call: Call, files: list[File]) -> list[Manifest]:
    return await asyncio.to_thread(call.core[Formats].read, [(file.name, file.content) for file in files])


async def _rendered(view: Callable[[T, Status | None], object], found: list[tuple[T, Status | None]]) -> Json:
    """Build the reply in a thread. Writing and comparing YAML can take seconds, which would stall the proxy."""
    return await asyncio.to_thread(lambda: Json([view(*each) for each in found]))


async def _delete(call: Call, keys: list[tuple[Type, str]]) -> Json:
    return Json(
        [DeletedView(type=kind, name=name) for kind, name in await call.core[Resources].delete(call.principal, keys)]
    )


def part_view(part: Part) -> PartView:
    return PartView(name=part.name, state=part.state, run=part.run, reason=part.reason)


def _view(formats: Formats, manifest: Manifest, status: Status | None) -> ResourceView:
    document = formats.as_document(manifest)
    return ResourceView(manifest=document, yaml=write_documents([document]), status=_status_view(manifest, status))


def _status_view(manifest: Manifest, status: Status | None) -> StatusView | None:
    if not status:
        return None
    parts = list(map(part_view, status.parts))
    return StatusView(
        user=manifest.header.user, state=status.state, summary=status.summary, parts=parts, warning=status.warning
    )


def _applied(formats: Formats, change: Change, status: Status | None) -> AppliedView:
    before, after = change
    return AppliedView(
        type=after.header.type,
        name=after.header.name,
        change=change.outcome,
        diff=difference(formats.as_yaml(before), formats.as_yaml(after)),
        warnings=list(after.warnings),
        status=_status_view(after, status),
    )
