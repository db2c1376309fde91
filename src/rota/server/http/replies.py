"""What routes build their replies with: response classes, and the JSON forms of times and amounts."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from datetime import UTC, datetime
from fractions import Fraction
from typing import Any
from urllib.parse import quote

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from rota.model.credits import CREDIT
from rota.model.errors import BadInput
from rota.model.units import CORE

BYTES: dict[str, Any] = {"content": {"application/octet-stream": {}}}  # a binary body, as OpenAPI describes it


class Json(Response):
    """A JSON reply. Returning it skips FastAPI's validation, which views need not pass again as mypy checks them.

    It is written with ASCII escapes, so that a file name that is not UTF-8 gets through.
    """

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, default=asdict, separators=(",", ":")).encode()


class Bytes(StreamingResponse):
    """A streamed reply that closes its source as soon as the client disconnects.

    That is how a foreground run learns that its client has gone.
    """

    media_type = "application/octet-stream"

    def __init__(self, source: AsyncGenerator[bytes, None], status_code: int = 200) -> None:
        super().__init__(source, status_code, {"X-Content-Type-Options": "nosniff"})
        self._source = source

    def saved_as(self, path: str) -> "Bytes":
        """Have a browser save the reply under the path's last part, so that a user's file never becomes a page."""
        name = quote(path.rpartition("/")[2], safe="", errors="replace")
        self.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{name}"
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="microseconds")


def optional_timestamp(at: float | None) -> str | None:
    return None if at is None else timestamp(at)


def file_timestamp(modified: float | None) -> str | None:
    """Format a file's time, or return None if no date can express it. A job can give its files any time."""
    return timestamp(modified) if modified and 0 < modified < 1e11 else None


def number(value: Fraction | int) -> float:
    """Return a fraction as a JSON number. Whole numbers stay integers."""
    return value.numerator if value.denominator == 1 else float(value)


def money(millionths: int) -> float:
    return millionths / CREDIT


def cores(millicpus: int) -> float:
    return millicpus / CORE if millicpus % CORE else millicpus // CORE


def uploaded(request: Request) -> tuple[int, AsyncIterator[bytes]]:
    """Return the size of a request's body, and its pieces as they arrive."""

    async def pieces() -> AsyncIterator[bytes]:
        try:
            async for piece in request.stream():
                yield piece
        except ClientDisconnect:
            raise BadInput("The file was cut short.") from None

    return int(request.headers.get("content-length", 0)), pieces()
