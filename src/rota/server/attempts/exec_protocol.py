"""The server's side of the `rota exec` protocol, on an upgraded connection.

Both sides send lines of JSON. A line that has a `size` is followed by that many bytes.
"""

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

_TerminalSize = Annotated[int, Field(ge=0, le=65535)]


class _ExecRequest(Body):
    """The client's first line."""

    command: tuple[str, ...] = ()  # if empty, the owner's shell
    line: str | None = None  # a command line for that shell
    variables: dict[str, str] = Field(default_factory=dict)
    window: tuple[_TerminalSize, _TerminalSize] | None = None  # rows and columns; with one it has a terminal


class _Control(Body):
    """Any later line from the client."""

    size: Annotated[int | None, Field(ge=0, le=CHUNK)] = None  # the bytes of input that follow; 0 ends the input
    window: tuple[_TerminalSize, _TerminalSize] | None = None
    signal: Annotated[int | None, Field(ge=1, le=64)] = None


async def serve_exec(exec_endpoints: ExecEndpoints, run: Run, stream: Stream) -> None:
    """Run the client's command in `run`, relay its input and output, and send its exit code or an error."""
    reader, writer = stream
    with suppress(OSError):
        try:
            with closing(await exec_endpoints.execute(run, await _read_command(reader))) as process:
                await _relay(process, stream)
            if not process.exit:
                raise Unavailable(f"The connection to run {run.label} was lost.")
            writer.write(encode({"exit_code": process.exit.code}))
        except RotaError as error:
            writer.write(encode({"error": error.code, "message": str(error)}))
        # The client hangs up first. Closing a socket with input unread would cost it the last output.
        while await reader.read(CHUNK):
            pass


async def _read_command(reader: asyncio.StreamReader) -> Command:
    try:
        line = await reader.readline()
    except ValueError:
        raise TooLarge("The command and its variables are larger than the limit of 1M.") from None
    try:
        request = _ExecRequest.model_validate(
            json.loads(line)
        )  # Pydantic's own reader takes no file name that is not UTF-8
    except (ValueError, RecursionError):
        raise BadInput("The first line must be JSON, with `command`, `line`, `variables` or `window`.") from None
    window = Resize(*request.window) if request.window else None
    return Command(request.command or exec_endpoint.shell(request.line), request.variables, window)


async def _relay(process: Process, stream: Stream) -> None:
    reader, writer = stream
    pending_input: asyncio.Queue[bytes] = asyncio.Queue(WINDOW)
    tasks = [
        asyncio.create_task(each)
        for each in (_read_client(reader, process, pending_input), _write_input(pending_input, process, writer))
    ]
    try:
        async with aclosing(process.output()) as chunks:
            async for data, stderr in chunks:
                writer.write(encode({"stderr": stderr, "size": len(data)}) + data)
                await writer.drain()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _read_client(reader: asyncio.StreamReader, process: Process, pending_input: asyncio.Queue[bytes]) -> None:
    """Apply the client's control lines, and queue its input.

    Input is queued so that a command that reads none can still be signalled and hung up on.
    """
    with suppress(OSError, EOFError, ValueError):
        while True:
            control = _Control.model_validate_json(await reader.readline())
            if control.size is not None:
                await pending_input.put(await reader.readexactly(control.size))
            if control.window:
                process.resize(Resize(*control.window))
            if control.signal:
                process.signal(control.signal)
    process.close()


async def _write_input(pending_input: asyncio.Queue[bytes], process: Process, writer: asyncio.StreamWriter) -> None:
    while not writer.is_closing():
        await process.write(await pending_input.get())
        writer.write(encode({"taken": True}))
