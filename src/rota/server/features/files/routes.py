"""Routes that list, read and write the files of a bucket or a workspace, in streams."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import Depends, Path, Query, Request

from rota.model.errors import BadInput, quoted
from rota.model.storage.files import Entry, FileStore
from rota.server.features.files.service import Files
from rota.server.http.context import Call
from rota.server.http.replies import BYTES, Bytes, Json, file_timestamp, uploaded
from rota.server.http.routing import api_router
from rota.wire.storage import EntryView

router = api_router("files")


async def _store(
    call: Call,
    name: Annotated[str, Path(description="A bucket's name, or `workspace` or `team` as a run would have them.")],
    team: str | None = None,
    project: str | None = None,
) -> FileStore:
    return await call.core[Files].store(call.principal.person, name, team, project)


Store = Annotated[FileStore, Depends(_store)]
StorePath = Annotated[str, Query(description="From the top of the store.")]


@router.get("/files/{name}", response_model=EntryView)
async def describe_file(store: Store, path: StorePath = "") -> Json:
    return Json(_view(await store.stat(path)))


@router.get("/files/{name}/entries", response_class=Bytes, responses={200: BYTES})
async def list_files(store: Store, path: StorePath = "", recursive: bool = False, left_out: bool = False) -> Bytes:
    """List a folder, as a line of JSON for each entry.

    `left_out` adds the entries that cannot be fetched, with the reason.
    """

    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(store.entries(path, recursive)) as entries:
            async for entry in entries:
                if not entry.left_out:
                    yield json.dumps(_view(entry)).encode() + b"\n"
                elif left_out:
                    yield json.dumps({"path": entry.path, "left_out": entry.left_out}).encode() + b"\n"

    return await _started_stream(lines())


@router.get("/files/{name}/content", response_class=Bytes, responses={200: BYTES})
async def read_file(store: Store, path: StorePath) -> Bytes:
    """Download a file."""
    if (await store.stat(path)).size is None:
        raise BadInput(f"{quoted(path)} is a folder.")
    return await _started_stream(store.read(path))


@router.put("/files/{name}/content", status_code=204, openapi_extra={"requestBody": BYTES})
async def write_file(store: Store, path: StorePath, request: Request) -> None:
    """Write a file. A path that ends in / creates a folder."""
    if path.endswith("/"):
        return await store.make_folder(path)
    return await store.write(path, *uploaded(request))


@router.delete("/files/{name}", status_code=204)
async def remove_file(store: Store, path: StorePath, recursive: bool = False) -> None:
    await store.remove(path, recursive)


async def _started_stream(source: AsyncGenerator[bytes, None]) -> Bytes:
    """Return a streamed reply after reading its first chunk, so that an early failure becomes an error reply.

    A later failure can only cut the reply short.
    """

    async def body() -> AsyncGenerator[bytes, None]:
        async with aclosing(source):
            first = await anext(source, b"")
            yield b""
            yield first
            async for data in source:
                yield data

    await anext(begun := body())
    return Bytes(begun)


def _view(entry: Entry) -> EntryView:
    return {"path": entry.path, "size": entry.size, "modified_at": file_timestamp(entry.modified)}
