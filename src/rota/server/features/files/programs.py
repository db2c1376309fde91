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
    """If the block fails, the program is ended before it sees the end of its input, so it takes no part for a whole."""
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
    with suppress(ConnectionError):  # the program has gone, and will say why
        async for chunk in chunks:
            streams.input.write(chunk)
            await streams.input.drain()
