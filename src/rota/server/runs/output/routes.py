"""Routes that carry a run's output, input and signals.

Routes for what runs report of themselves.

The list of a run's outputs, as JSON that is streamed a page at a time.
"""

import asyncio
import json
import signal
import struct
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rota.engines.protocol import Chunk, Input, Resize, Signal
from rota.model.dependencies import RunRef
from rota.model.errors import TooLarge
from rota.model.samples import Reported
from rota.model.storage.workspaces import Artifact
from rota.server.features.disk.logs import Retention
from rota.server.http.context import Call, Json, RunName
from rota.server.http.routing import LazyRoute
from rota.server.runs.output.metrics import Metrics
from rota.server.runs.output.streams import Streams
from rota.server.runs.views import file_timestamp, run_view, timestamp
from rota.server.scheduler.service import Scheduler
from rota.wire.output import ArtifactView, LeftOutView, MetricsView, PointView, SweepView, TrialView

router = APIRouter(tags=["streams"], route_class=LazyRoute)

_FRAME = struct.Struct("!cI")
_MAX_INPUT = 1 << 20
BYTES: dict[str, Any] = {"content": {"application/octet-stream": {}}}

Offset = Annotated[int, Query(ge=0, lt=1 << 62, description="How many bytes came before.")]
Side = Annotated[int, Query(ge=0, le=65535)]


class Bytes(StreamingResponse):
    """Closes its source as soon as the client goes, which is how a foreground run learns of that."""

    media_type = "application/octet-stream"

    def __init__(self, source: AsyncGenerator[bytes, None], status_code: int = 200) -> None:
        super().__init__(source, status_code, {"X-Content-Type-Options": "nosniff"})
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)


@router.get("/runs/{name}/logs", response_class=Bytes, responses={200: BYTES})
async def logs(
    call: Call,
    name: RunName,
    offset: Offset = 0,
    follow: bool = False,
    attempt: Annotated[int | None, Query(ge=1)] = None,
) -> Bytes:
    """The run's output, byte for byte: of one attempt, or of all, end to end."""
    streams = call.core[Streams]
    run = streams.logged(call.principal, RunRef.parse(name), attempt)
    call.core[Retention].require_log(run)

    async def body() -> AsyncGenerator[bytes, None]:
        async with aclosing(streams.output(run.id, offset, follow, attempt)) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    yield item.data

    return Bytes(body())


@router.get("/runs/{name}/attach", response_class=Bytes, responses={200: BYTES})
async def attach(call: Call, name: RunName, offset: Offset = 0) -> Bytes:
    """Follow a run as its client. A foreground run is cancelled soon after its last client leaves.

    The body is a series of frames: a letter, a 4-byte big-endian length, and that many bytes.
    `o` is stdout, `e` is stderr, and `r` is the run as JSON. The last frame is the ended run.
    """
    streams = call.core[Streams]
    run = streams.readable(call.principal, RunRef.parse(name))

    async def body() -> AsyncGenerator[bytes, None]:
        async with aclosing(streams.attach(run, offset)) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    letter, data = b"e" if item.stderr else b"o", item.data
                else:
                    if item.unadmitted:
                        await call.core[Scheduler].settled()
                        if call.core.live.get(item.id) is not item:
                            continue
                    letter, data = b"r", json.dumps(run_view(call, item)).encode()
                yield _FRAME.pack(letter, len(data)) + data

    return Bytes(body())


@router.post("/runs/{name}/input", status_code=204, openapi_extra={"requestBody": BYTES})
async def write_input(call: Call, name: RunName, request: Request, offset: Offset, end: bool = False) -> None:
    """Write to a foreground run's stdin. Bytes that are sent again at the same offset are written once."""
    if len(data := await request.body()) > _MAX_INPUT:
        raise TooLarge("Send at most 1M of input at a time.")
    await call.core[Streams].send(call.principal, RunRef.parse(name), Input(offset, data, end))


@router.post("/runs/{name}/resize", status_code=204)
async def resize(call: Call, name: RunName, rows: Side, columns: Side) -> None:
    """Tell a run's terminal its new size."""
    await call.core[Streams].send(call.principal, RunRef.parse(name), Resize(rows, columns))


@router.post("/runs/{name}/signal", status_code=204)
async def send_signal(
    call: Call,
    name: RunName,
    number: Annotated[int, Query(ge=1, lt=signal.NSIG)],
    target: Literal["all", "batch", "steps"] = "all",
) -> None:
    """Send a signal, by its Linux number, to every process of a run, to its first alone, or to its steps."""
    await call.core[Streams].send(call.principal, RunRef.parse(name), Signal(number, target))


@router.get("/runs/{name}/metrics", response_model=MetricsView)
async def run_metrics(
    call: Call,
    name: RunName,
    points: Annotated[
        int, Query(ge=1, le=100_000, description="At most, of each. The last is always among them.")
    ] = 500,
) -> Json:
    """The metrics and progress that a run has reported."""
    found = await call.core[Metrics].of(call.principal, RunRef.parse(name), points)
    return await asyncio.to_thread(_rendered, found)  # a million points take seconds


def _rendered(found: Reported) -> Json:
    metrics = {
        metric: [PointView(at=timestamp(at), step=step, value=value) for at, step, value in series]
        for metric, series in found.series.items()
    }
    view = MetricsView(progress=found.progress, metrics=metrics)
    if found.left_out:
        view["left_out"] = list(found.left_out)
    return Json(view)


@router.get("/runs/{name}/trials", response_model=SweepView)
async def sweep_trials(call: Call, name: RunName) -> Json:
    """A sweep's trials, and the best of those that have completed."""
    sweep, trials = await call.core[Metrics].trials(call.principal, RunRef.parse(name))
    views = [
        TrialView(run=str(each.ref), state=each.state, parameters=each.parameters, score=each.score) for each in trials
    ]
    best = next((view for view, trial in zip(views, trials, strict=True) if trial.best), None)
    return Json(SweepView(metric=sweep.metric, lower_is_better=sweep.lower_is_better, best=best, trials=views))


class ArtifactList(Bytes):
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
