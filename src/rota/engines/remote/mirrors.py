"""Reads a spool on another machine, posts requests to it, and keeps the server's copy of its log.

The copy only ever grows, so a broken connection loses nothing.
"""

import asyncio
import errno
import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

from rota.engines.remote.connection import CHUNK, HelperConnection, Piece, checked
from rota.model.runs import Cause
from rota.model.sizes import RESERVE
from rota.node.channel import encode
from rota.node.remote.supervisor import INBOX
from rota.node.spool import Spool, Status
from rota.node.supervisor.metrics import METRICS
from rota.storage.space import room_for_runs

_SPARED = 4 * RESERVE  # bytes left free, so that the server still takes new runs


class Mirror:
    """The server's copy of a remote spool.

    Its calls raise OSError when the server's own disk fails, or has no space for the rest of a file.
    """

    def __init__(self, copy: Spool, attached: bool) -> None:
        self.copy, self._attached = copy, attached
        self._pulling = asyncio.Lock()

    async def pull_log(self, connection: HelperConnection, spool: Spool) -> None:
        """Copy the log up to the size that it had when this was called."""
        async with self._pulling:
            end = None
            with open(self.copy.file("log"), "ab", buffering=0) as log:  # noqa: ASYNC230
                while (piece := await connection.read(spool.file("log"), log.tell())) and piece.data:
                    self._require_room(piece, log.tell())
                    if self._attached:  # a reader must never have bytes without their ranges
                        await self._pull(connection, spool, "log.stderr")
                    log.write(piece.data)
                    if log.tell() >= (end := end or piece.size):
                        return

    async def pull_metrics(self, connection: HelperConnection, spool: Spool) -> None:
        """Copy the metrics, as far as there is space for them."""
        async with self._pulling:
            with suppress(OSError):
                await self._pull(connection, spool, METRICS)

    async def fetch(self, connection: HelperConnection, spool: Spool, name: str) -> Path:
        """Copy a file that no longer changes, and return the copy's path.

        It resumes where an earlier call broke off.
        """
        path = Path(self.copy.file(name))
        try:
            await self._pull(connection, spool, name)
        except OSError:
            await asyncio.to_thread(path.unlink, missing_ok=True)
            raise
        return path

    async def _pull(self, connection: HelperConnection, spool: Spool, name: str) -> None:
        while piece := await connection.read(spool.file(name), offset := self.copy.size(name)):
            self._require_room(piece, offset)
            with open(self.copy.file(name), "ab") as file:  # noqa: ASYNC230
                file.write(piece.data)
            if len(piece.data) < CHUNK:
                return

    def _require_room(self, piece: Piece, offset: int) -> None:
        allowed = min(room_for_runs(self.copy.path), shutil.disk_usage(self.copy.path).free - _SPARED)
        if max(piece.size - offset, len(piece.data)) > allowed:
            raise OSError(errno.ENOSPC, "the server's disk has too little room")


async def read_status(connection: HelperConnection, spool: Spool) -> tuple[Status, float] | None:
    """Return the status and the time of its supervisor's last heartbeat.

    Return None unless the status is valid and the work has started.
    """
    if not (piece := await connection.read(spool.file("status"))):
        return None
    try:
        status = checked(Status, json.loads(piece.data))
        Cause(status.cause or Cause.LOST)
    except (ValueError, RecursionError):
        return None
    return (status, piece.changed_at) if status.started_at else None


async def post(connection: HelperConnection, spool: Spool, request: object) -> str:
    """Put a request in the supervisor's inbox, and return the path of its file."""
    path = spool.file(f"{INBOX}/{time.time_ns()}")
    await connection.put({path: encode(request)}, [spool.file(INBOX)])
    return path


async def is_taken(connection: HelperConnection, path: str, seconds: float) -> bool:
    """Return whether a supervisor carries out a posted request within that many seconds."""
    return await connection.call_unqueued(bool, "vanishes", path=path, seconds=seconds)
