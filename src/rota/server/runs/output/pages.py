"""What a run has written."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote, unquote

from starlette.responses import Response

from rota.engines.protocol import Chunk
from rota.model.dependencies import RunRef
from rota.model.runs import Run
from rota.server.features.disk.logs import Retention
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.runs.output.artifacts import Artifacts
from rota.server.runs.output.routes import Bytes
from rota.server.runs.output.streams import Streams

routes = Routes()

_LOG_PIECE = 128 << 10


@routes.get("/runs/{name}/log")
async def log(visit: PageRequest) -> Response:
    """One piece: from `start`, or else the one that ends at `end` or at the log's own."""
    run, start, end = _readable(visit), visit.query.count("start"), visit.query.count("end")
    size = await visit.core[Streams].size(run)
    end = min(size if end is None else end, size)
    # A reader who has fallen far behind skips to the end.
    start = max(end - _LOG_PIECE, 0) if start is None or end - start > 8 * _LOG_PIECE else min(start, end)
    data = b"".join([piece async for piece in _output(visit, run, start, end)])
    headers = {"Rota-Start": str(start), "Rota-Ended": str(run.state.ended).lower()}
    return Response(data, headers=headers, media_type=Bytes.media_type)


@routes.download("/runs/{name}/log/whole")
async def whole_log(visit: PageRequest) -> Response:
    run = _readable(visit)
    response = Bytes(_output(visit, run, 0, await visit.core[Streams].size(run)))
    response.headers["Content-Disposition"] = f'attachment; filename="rota-{run.label}.log"'
    return response


@routes.download("/runs/{name}/artifact")
async def artifact(visit: PageRequest) -> Response:
    """Always as a download, so that a job's file never becomes a page of the console's."""
    path = unquote(visit.query.exact("path"), errors="surrogateescape")
    response = Bytes(await visit.core[Artifacts].read(visit.principal, RunRef.parse(visit.name), path))
    name = quote(path.rpartition("/")[2], safe="", errors="replace")
    response.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{name}"
    return response


def _readable(visit: PageRequest) -> Run:
    run = visit.core[Streams].readable(visit.principal, RunRef.parse(visit.name))
    visit.core[Retention].require_log(run)
    return run


async def _output(visit: PageRequest, run: Run, start: int, end: int) -> AsyncGenerator[bytes, None]:
    async with aclosing(visit.core[Streams].output(run.id, start)) as items:
        while start < end and isinstance(item := await anext(items, None), Chunk):
            yield item.data[: end - start]
            start += len(item.data)
