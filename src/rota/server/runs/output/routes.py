"""Routes for a run's output, input and signals."""

import json
import signal
import struct
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from fastapi import Query, Request

from rota.engines.protocol import Chunk, Input, Resize, Signal
from rota.model.errors import TooLarge
from rota.model.requests import RunRef
from rota.server.features.disk.logs import Retention
from rota.server.http.context import Call, RunName
from rota.server.http.replies import BYTES, Bytes
from rota.server.http.routing import api_router
from rota.server.runs.output.streams import Streams
from rota.server.runs.views import run_view
from rota.server.scheduler.service import Scheduler

router = api_router("streams")

_FRAME = struct.Struct("!cI")
_MAX_INPUT = 1 << 20

Offset = Annotated[int, Query(ge=0, lt=1 << 62, description="How many bytes came before.")]
TerminalSize = Annotated[int, Query(ge=0, le=65535)]


@router.get("/runs/{name}/logs", response_class=Bytes, responses={200: BYTES})
async def logs(
    call: Call,
    name: RunName,
    offset: Offset = 0,
    follow: bool = False,
    attempt: Annotated[int | None, Query(ge=1)] = None,
) -> Bytes:
    """Stream a run's output, byte for byte: that of one attempt, or of all attempts in order."""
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
async def resize(call: Call, name: RunName, rows: TerminalSize, columns: TerminalSize) -> None:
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
