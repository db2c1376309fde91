"""Joins two streams. It is apart from sessions.py, so that forwarding a port does not load AsyncSSH."""

import asyncio
from contextlib import suppress

from rota.engines.exec_client import CHUNK, Stream


async def splice(one: Stream, other: Stream) -> None:
    """Copy between two streams until both have ended or either breaks, and then close both."""
    try:
        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(_copy(one[0], other[1]))
                group.create_task(_copy(other[0], one[1]))
    finally:
        one[1].close()
        other[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(CHUNK):
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()  # TLS cannot be closed in one direction
