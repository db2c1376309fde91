"""Routes that upload a submit folder, and download what the run made in it."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Path, Request
from starlette.requests import ClientDisconnect

from rota.archive.packing import CHUNK
from rota.model.errors import BadInput
from rota.model.requests import RunRef
from rota.server.features.uploads.service import Uploads
from rota.server.http.context import Call, RunName
from rota.server.http.replies import BYTES, Bytes
from rota.server.http.routing import api_router
from rota.server.runs.service import Runs
from rota.server.runs.submit.fields import DIGEST

router = api_router("files")


@router.put("/parcels/{name}", status_code=204, openapi_extra={"requestBody": BYTES})
async def upload(
    call: Call, name: Annotated[str, Path(pattern=DIGEST, description="The body's SHA-256.")], request: Request
) -> None:
    """Store a folder, sent as a tar.gz, which the caller's submissions can then name by its digest."""
    size = int(request.headers.get("content-length", 0))
    try:
        await call.core[Uploads].receive(call.principal, name, size, request.stream())
    except ClientDisconnect:
        raise BadInput("The upload was cut short.") from None


@router.get("/runs/{name}/outputs", response_class=Bytes, responses={200: BYTES})
async def outputs(call: Call, name: RunName) -> Bytes:
    """Download what a run made or changed in its uploaded folder, as a tar.gz.

    There is none if the server has already put those files in the submit folder.
    """
    archive = call.core[Uploads].outputs(call.core[Runs].find_own(call.principal, RunRef.parse(name), "fetch"))

    async def body() -> AsyncGenerator[bytes, None]:
        with archive:
            while data := await asyncio.to_thread(archive.read, CHUNK):
                yield data

    return Bytes(body())
