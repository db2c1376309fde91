"""The calls about logs, for an engine whose attempts each have a spool, or a copy of one, on the server's disk."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from rota.engines import spooled
from rota.engines.protocol import Chunk
from rota.model.runs import AttemptId
from rota.supervisor.spool import Spool


class SpooledLogs(ABC):
    async def output(self, attempt: AttemptId, offset: int, follow: bool) -> AsyncGenerator[Chunk, None]:
        growth = self._growth(attempt) if follow else None
        async with aclosing(spooled.read_log(self._logs(attempt), offset, growth)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def output_size(self, attempt: AttemptId) -> int:
        return spooled.output_size(self._logs(attempt))

    async def metrics(self, attempt: AttemptId) -> bytes:
        return await spooled.metrics(self._logs(attempt))

    @abstractmethod
    def _logs(self, attempt: AttemptId) -> Spool:
        """Where they are now, since release moves them."""

    @abstractmethod
    def _growth(self, attempt: AttemptId) -> AsyncGenerator[Any, None] | None:
        """Yields whenever its log may have grown, until it cannot."""
