"""The route that runs a SQL query."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from pydantic import Field

from rota.server.features.queries.model import Output
from rota.server.features.queries.service import Queries
from rota.server.http.context import Body, Call, Name
from rota.server.http.replies import BYTES, Bytes
from rota.server.http.routing import api_router

router = api_router("services")


class SqlQuery(Body):
    sql: str
    cluster: Name | None = None
    output: Annotated[Output, Field(strict=False)] = Output.JSON


@router.post("/query", response_class=Bytes, responses={200: BYTES})
async def query(call: Call, wanted: SqlQuery) -> Bytes:
    """Run SQL as the caller. Closing the connection cancels it.

    The body is a series of frames: a letter, a 4-byte big-endian length, and that many bytes. `d` is a piece of the
    result, and `n` says why it waits. The last is `z` for success, or `e` with an error as JSON.
    """
    frames = call.core[Queries].ask(call.principal, wanted.cluster, wanted.sql, wanted.output)

    async def body() -> AsyncGenerator[bytes, None]:
        async with aclosing(frames):
            async for frame in frames:
                yield bytes(frame)

    return Bytes(body())
