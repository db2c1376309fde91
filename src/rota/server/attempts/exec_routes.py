"""The talk of `rota exec`: lines of JSON, of which one that has a `size` is followed by that many bytes."""

import asyncio
import json
from contextlib import aclosing, closing, suppress
from typing import Annotated

from pydantic import Field

from rota.engines.exec_client import CHUNK, WINDOW, Command, Process, Stream
from rota.engines.protocol import Resize
from rota.model.errors import BadInput, RotaError, TooLarge, Unavailable
from rota.model.runs import Run
from rota.node.channel import encode
from rota.server.attempts import exec_endpoint
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.http.context import Body

Side = Annotated[int, Field(ge=0, le=65535)]


class Opening(Body):
    command: tuple[str, ...] = ()  # none is the owner's shell
    line: str | None = None  # for that shell to run
    variables: dict[str, str] = Field(default_factory=dict)
    window: tuple[Side, Side] | None = None  # rows and columns; with one it has a terminal


class Remark(Body):
    size: Annotated[int | None, Field(ge=0, le=CHUNK)] = None  # of input; 0 is its end
    window: tuple[Side, Side] | None = None
    signal: Annotated[int | None, Field(ge=1, le=64)] = None


async def talk(exec_endpoints: ExecEndpoints, run: Run, stream: Stream) -> None:
    reader, writer = stream
    with suppress(OSError):
        try:
            with closing(await exec_endpoints.execute(run, await _opening(reader))) as process:
                await _relay(process, stream)
            if not process.exit:
                raise Unavailable(f"The connection to run {run.label} was lost.")
            writer.write(encode({"exit_code": process.exit.code}))
        except RotaError as error:
            writer.write(encode({"error": error.code, "message": str(error)}))
        # The client hangs up first. Closing a socket with input unread would cost it the last output.
        while await reader.read(CHUNK):
            pass


async def _opening(reader: asyncio.StreamReader) -> Command:
    try:
        line = await reader.readline()
    except ValueError:
        raise TooLarge("The command and its variables are larger than the limit of 1M.") from None
    try:
        opening = Opening.model_validate(json.loads(line))  # Pydantic's own reader takes no file name that is not UTF-8
    except (ValueError, RecursionError):
        raise BadInput("The first line must be JSON, with `command`, `line`, `variables` or `window`.") from None
    window = Resize(*opening.window) if opening.window else None
    return Command(opening.command or exec_endpoint.shell(opening.line), opening.variables, window)


async def _relay(process: Process, stream: Stream) -> None:
    reader, writer = stream
    pieces: asyncio.Queue[bytes] = asyncio.Queue(WINDOW)
    tasks = [asyncio.create_task(each) for each in (_listen(reader, process, pieces), _feed(pieces, process, writer))]
    try:
        async with aclosing(process.output()) as chunks:
            async for data, stderr in chunks:
                writer.write(encode({"stderr": stderr, "size": len(data)}) + data)
                await writer.drain()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _listen(reader: asyncio.StreamReader, process: Process, pieces: asyncio.Queue[bytes]) -> None:
    """Input waits in `pieces`, so that a command that takes none can still be signalled and hung up on."""
    with suppress(OSError, EOFError, ValueError):
        while True:
            remark = Remark.model_validate_json(await reader.readline())
            if remark.size is not None:
                await pieces.put(await reader.readexactly(remark.size))
            if remark.window:
                process.resize(Resize(*remark.window))
            if remark.signal:
                process.signal(remark.signal)
    process.close()


async def _feed(pieces: asyncio.Queue[bytes], process: Process, writer: asyncio.StreamWriter) -> None:
    while not writer.is_closing():
        await process.write(await pieces.get())
        writer.write(encode({"taken": True}))
