"""The console's log viewer, and its downloads of logs and artifacts."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import unquote

from starlette.responses import Response

from rota.engines.protocol import Chunk
from rota.model.requests import RunRef
from rota.model.runs import Run
from rota.server.features.disk.logs import Retention
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.replies import Bytes
from rota.server.runs.output.artifacts import Artifacts
from rota.server.runs.output.streams import Streams

routes = Routes()

_LOG_PIECE = 128 << 10


@routes.get("/runs/{name}/log")
async def log(request: PageRequest) -> Response:
    """Return one piece of a log: from `start`, or else the piece that ends at `end` or at the end of the log."""
    run, start, end = _readable(request), request.query.count("start"), request.query.count("end")
    size = await request.core[Streams].size(run)
    end = min(size if end is None else end, size)
    # A reader who has fallen far behind skips to the end.
    start = max(end - _LOG_PIECE, 0) if start is None or end - start > 8 * _LOG_PIECE else min(start, end)
    data = b"".join([piece async for piece in _output(request, run, start, end)])
    headers = {"Rota-Start": str(start), "Rota-Ended": str(run.state.ended).lower()}
    return Response(data, headers=headers, media_type=Bytes.media_type)


@routes.download("/runs/{name}/log/whole")
async def whole_log(request: PageRequest) -> Response:
    run = _readable(request)
    response = Bytes(_output(request, run, 0, await request.core[Streams].size(run)))
    response.headers["Content-Disposition"] = f'attachment; filename="rota-{run.label}.log"'
    return response


@routes.download("/runs/{name}/artifact")
async def artifact(request: PageRequest) -> Response:
    """Send an artifact. It is always a download, so that a job's file never becomes a page of the console."""
    path = unquote(request.query.exact("path"), errors="surrogateescape")
    return Bytes(await request.core[Artifacts].read(request.principal, RunRef.parse(request.name), path)).saved_as(path)


def _readable(request: PageRequest) -> Run:
    run = request.core[Streams].readable(request.principal, RunRef.parse(request.name))
    request.core[Retention].require_log(run)
    return run


async def _output(request: PageRequest, run: Run, start: int, end: int) -> AsyncGenerator[bytes, None]:
    async with aclosing(request.core[Streams].output(run.id, start)) as items:
        while start < end and isinstance(item := await anext(items, None), Chunk):
            yield item.data[: end - start]
            start += len(item.data)
