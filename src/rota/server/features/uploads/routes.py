"""Routes that carry a shipped folder in, and its outputs out."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import APIRouter, Path, Request
from starlette.requests import ClientDisconnect

from rota.archive.packing import CHUNK
from rota.model.dependencies import RunRef
from rota.model.errors import BadInput
from rota.server.features.uploads.service import Uploads
from rota.server.http.context import Call, RunName
from rota.server.http.routing import LazyRoute
from rota.server.runs.output.routes import BYTES, Bytes
from rota.server.runs.service import Runs
from rota.server.runs.submit.fields import DIGEST

router = APIRouter(tags=["files"], route_class=LazyRoute)


@router.put("/parcels/{name}", status_code=204, openapi_extra={"requestBody": BYTES})
async def upload(
    call: Call, name: Annotated[str, Path(pattern=DIGEST, description="The body's SHA-256.")], request: Request
) -> None:
    """Keep a folder, as a tar.gz, for the caller's submissions to name."""
    size = int(request.headers.get("content-length", 0))
    try:
        await call.core[Uploads].receive(call.principal, name, size, request.stream())
    except ClientDisconnect:
        raise BadInput("The parcel was cut short.") from None


@router.get("/runs/{name}/outputs", response_class=Bytes, responses={200: BYTES})
async def outputs(call: Call, name: RunName) -> Bytes:
    """What a shipped run made or changed, as a tar.gz, unless the server has put that in its folder."""
    archive = call.core[Uploads].outputs(call.core[Runs].find_own(call.principal, RunRef.parse(name), "fetch"))

    async def body() -> AsyncGenerator[bytes, None]:
        with archive:
            while data := await asyncio.to_thread(archive.read, CHUNK):
                yield data

    return Bytes(body())
