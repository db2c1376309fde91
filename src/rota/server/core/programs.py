"""Runs a program for as long as a stream to or from it lasts."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from subprocess import PIPE
from typing import NamedTuple

from rota.model.errors import RotaError

CHUNK = 1 << 20


class Streams(NamedTuple):
    input: asyncio.StreamWriter
    output: asyncio.StreamReader


@asynccontextmanager
async def running(
    start: Callable[..., Awaitable[asyncio.subprocess.Process]], failure: Callable[[int, bytes], RotaError]
) -> AsyncIterator[Streams]:
    """Start a program and give its streams. If it exits with an error, raise what `failure` makes of that.

    If the block fails, the program is ended before it sees the end of its input, so that it does not mistake a part of
    a file for the whole.
    """
    process = await start(stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=CHUNK)
    assert process.stdin
    assert process.stdout
    assert process.stderr
    log = asyncio.create_task(process.stderr.read())
    try:
        yield Streams(process.stdin, process.stdout)
        process.stdin.close()
        status = await process.wait()
    except BaseException:
        with suppress(ProcessLookupError):
            process.terminate()
        await asyncio.shield(process.stdout.read())  # its pipes close only once they have been read
        raise
    if status:
        raise failure(status, await log)


async def feed(streams: Streams, chunks: AsyncIterator[bytes]) -> None:
    """Write the chunks to a program's input."""
    with suppress(ConnectionError):  # the program has exited, and `running` reports why
        async for chunk in chunks:
            streams.input.write(chunk)
            await streams.input.drain()
