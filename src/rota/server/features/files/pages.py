"""The console's file browser, for workspaces, buckets and runs' outputs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from urllib.parse import unquote

from starlette.responses import Response

from rota.model.errors import BadInput, NotFound, Refused, quoted
from rota.model.requests import RunRef
from rota.model.storage.buckets import OWN_STORES, inner_path
from rota.model.storage.files import Entry, FileStore
from rota.model.words import counted, listed
from rota.server.core.permissions import passes
from rota.server.features.files.listings import entries_among, page_of
from rota.server.features.files.routes import read_file
from rota.server.features.files.service import Files, Folder
from rota.server.http.console.forms import bad_field
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.replies import Json, file_timestamp, uploaded
from rota.server.runs.arrays import Arrays
from rota.server.runs.output.artifacts import Artifacts

routes = Routes()

_REFRESH, _BUCKET_REFRESH = 10, 60  # seconds; a bucket's provider charges for each listing


@routes.get("/runs/{name}/outputs")
async def outputs(request: PageRequest) -> Response:
    entries, run = await _outputs(request), request.core[Arrays].find(RunRef.parse(request.name))
    writable = passes(request.core[Artifacts].require_writable, run)
    return await _browser(
        request, "outputs.html", _path(request).strip("/"), entries, uploads=writable, refresh_seconds=_REFRESH
    )


@routes.post("/runs/{name}/outputs/existing")
async def existing_outputs(request: PageRequest) -> Response:
    return await _existing(request, await _outputs(request))


@routes.put("/uploads/runs/{name}")
async def upload_output(request: PageRequest) -> Response:
    ref, path = RunRef.parse(request.name), f"{_path(request).strip('/')}/{request.query.exact('file')}".lstrip("/")
    await request.core[Artifacts].add(request.principal, ref, path, *uploaded(request.http), "replace" in request.query)
    return _arrived(request)


@routes.get("/files/{name}")
async def files(request: PageRequest) -> Response:
    store, folder = await _store(request), inner_path(_path(request))
    return await _browser(
        request,
        "files.html",
        folder,
        _entries(store, folder),
        is_workspace=request.name in OWN_STORES,
        writable=not store.read_only,
        uploads=not store.read_only,
        refresh_seconds=_REFRESH if isinstance(store, Folder) else _BUCKET_REFRESH,
    )


@routes.download("/files/{name}/content")
async def download(request: PageRequest) -> Response:
    return (await read_file(await _store(request), _path(request))).saved_as(_path(request))


@routes.post("/files/{name}/existing")
async def existing(request: PageRequest) -> Response:
    return await _existing(request, (await _store(request)).entries(_path(request), recursive=False))


@routes.put("/uploads/{name}")
async def upload(request: PageRequest) -> Response:
    store, name = await _store(request), request.query.exact("file")
    path = f"{_path(request)}/{name}"
    if "replace" not in request.query:
        with suppress(NotFound):
            await store.stat(path)
            raise Refused(f"{quoted(name)} is there already. Upload it again to replace it.")
    await store.write(path, *uploaded(request.http))
    return _arrived(request)


@routes.post("/files/{name}/folder")
async def make_folder(request: PageRequest) -> Response:
    if not (name := request.form.read("folder", inner_path)):
        raise bad_field("folder", "it must be filled in.")
    await (await _store(request)).make_folder(f"{_path(request)}/{name}/")
    return request.done(f"Folder {name} is made.")


@routes.post("/files/{name}/remove")
async def remove(request: PageRequest) -> Response:
    await (await _store(request)).remove(_path(request), recursive="recursive" in request.form)
    return request.done(f"{_path(request)} is removed.")


async def _existing(request: PageRequest, entries: AsyncGenerator[Entry, None]) -> Response:
    """Say which of the files that are about to be uploaded are in the folder already, and what to ask about them."""
    chosen = set(request.form.every("file"))
    async with aclosing(entries):
        found = [entry.path async for entry in entries if entry.path in chosen]
    return Json({"names": found, "question": f"This replaces {listed(found)}, which cannot be undone."})


def _arrived(request: PageRequest) -> Response:
    """Finish the upload of one file. `count` says how many have been sent with it."""
    return request.done(f"Uploaded {counted(request.query.count('count') or 1, 'file')}.")


async def _outputs(request: PageRequest) -> AsyncGenerator[Entry, None]:
    folder = _path(request).strip("/")
    pages = await request.core[Artifacts].pages(request.principal, RunRef.parse(request.name), folder)
    return entries_among(pages, folder)


def _path(request: PageRequest) -> str:
    """Return the path in the query, which the filter `file_name` has encoded so that it may have any bytes."""
    return unquote(request.query.exact("path"), errors="surrogateescape")


async def _store(request: PageRequest) -> FileStore:
    team, project = request.query["team"] or None, request.query["project"] or None
    return await request.core[Files].store(request.principal.person, request.name, team, project)


async def _entries(store: FileStore, folder: str) -> AsyncGenerator[Entry, None]:
    """Yield a folder's entries, and mark those whose names no path of a store may have."""
    async with aclosing(store.entries(folder, recursive=False)) as entries:
        async for entry in entries:
            if not entry.path:
                raise BadInput(f"{quoted(folder)} is a file, and not a folder.")
            named = passes(inner_path, f"{folder}/{entry.path}")
            yield entry if named else replace(entry, left_out="its name is too long, or is not plain UTF-8 text")


async def _browser(
    request: PageRequest, template: str, folder: str, entries: AsyncGenerator[Entry, None], **values: object
) -> Response:
    after = unquote(request.query.exact("after"), errors="surrogateescape")
    listing = await page_of(entries, after, request.query["q"])
    return request.page(template, folder=folder, listing=listing, file_timestamp=file_timestamp, **values)
