"""Routes for artifacts: the files that a run leaves in its outputs folder."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated
from urllib.parse import unquote

from fastapi import Query, Request

from rota.model.requests import RunRef
from rota.model.storage.workspaces import Artifact
from rota.server.http.context import Call, RunName
from rota.server.http.replies import BYTES, Bytes, Json, file_timestamp, uploaded
from rota.server.http.routing import api_router
from rota.server.runs.output.artifacts import Artifacts
from rota.wire.common import NoteView
from rota.wire.output import ArtifactView, LeftOutView

router = api_router("storage")


@router.get("/runs/{name}/artifacts", response_model=list[ArtifactView | LeftOutView])
async def artifacts(
    call: Call,
    name: RunName,
    path: Annotated[str, Query(description="Only this file or folder, written as for `/artifact`.")] = "",
    left_out: Annotated[bool, Query(description="List what cannot be fetched too, such as links.")] = False,
) -> Bytes:
    """List every file in a run's outputs folder. The list is streamed, and a long one is in no fixed order."""
    wanted = unquote(path, errors="surrogateescape")
    return _ArtifactList(await call.core[Artifacts].pages(call.principal, RunRef.parse(name), wanted), left_out)


@router.delete("/runs/{name}/artifacts", response_model=NoteView)
async def remove_artifacts(call: Call, name: RunName) -> Json:
    """Remove the whole outputs folder of an ended run."""
    return Json(NoteView(note=await call.core[Artifacts].remove(call.principal, RunRef.parse(name))))


@router.get("/runs/{name}/artifact", response_class=Bytes, responses={200: BYTES})
async def artifact(
    call: Call,
    name: RunName,
    path: Annotated[str, Query(description="As it is listed, but with % and bytes that are not UTF-8 written as %XX.")],
) -> Bytes:
    """Download one file from a run's outputs folder."""
    wanted = unquote(path, errors="surrogateescape")
    return Bytes(await call.core[Artifacts].read(call.principal, RunRef.parse(name), wanted))


@router.put("/artifacts/{name}", status_code=204, openapi_extra={"requestBody": BYTES})
async def add_artifact(
    call: Call,
    name: RunName,
    request: Request,
    path: Annotated[str, Query(description="In the run's outputs, written as for `/artifact`.")],
    replace: Annotated[bool, Query(description="Write over a file that has this path.")] = False,
) -> None:
    """Upload one file into the outputs folder of a run that has started."""
    wanted = unquote(path, errors="surrogateescape")
    await call.core[Artifacts].add(call.principal, RunRef.parse(name), wanted, *uploaded(request), replace)


class _ArtifactList(Bytes):
    """A JSON list of artifacts, streamed a page at a time."""

    media_type = "application/json"

    def __init__(self, pages: AsyncGenerator[list[Artifact], None], left_out: bool) -> None:
        super().__init__(_as_json(pages, left_out))


async def _as_json(pages: AsyncGenerator[list[Artifact], None], left_out: bool) -> AsyncGenerator[bytes, None]:
    opening = "["
    async with aclosing(pages):
        async for page in pages:
            if views := [_view(each) for each in page if left_out or not each.left_out]:
                yield f"{opening}{json.dumps(views)[1:-1]}".encode()
                opening = ","
    yield b"[]" if opening == "[" else b"]"


def _view(artifact: Artifact) -> ArtifactView:
    if artifact.left_out:
        return LeftOutView(name=artifact.name, size=0, modified_at=None, left_out=artifact.left_out)
    return ArtifactView(name=artifact.name, size=artifact.size, modified_at=file_timestamp(artifact.modified))
