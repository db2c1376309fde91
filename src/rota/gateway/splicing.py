"""Joins two streams."""

import asyncio
from contextlib import suppress

from rota.engines.passages import CHUNK, Stream


async def splice(one: Stream, other: Stream) -> None:
    """Until both have ended or either breaks. It closes both."""
    try:
        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(_carry(one[0], other[1]))
                group.create_task(_carry(other[0], one[1]))
    finally:
        one[1].close()
        other[1].close()


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(CHUNK):
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()  # TLS cannot be closed in one direction
