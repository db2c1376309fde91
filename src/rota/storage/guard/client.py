"""The server's handle on the disk guard's process."""

import asyncio
import json
import logging
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from rota.node.spool import Spool
from rota.storage.guard.messages import MODULE, STATE, VERDICT, Started, State

log = logging.getLogger(__name__)

_TIME_TO_START, _TIME_TO_LEAVE, _RESTART_AFTER = 10, 2, 1
_MAY_BE_MOUNTS = ("artifacts", "workspaces", "buckets", "shipped")
_LONGEST_STATE = 64 << 20


class DiskGuard:
    """Runs the guard's process and keeps its latest state. It starts with the first attempt, and again if it dies."""

    def __init__(self, home: Path, scratch: Path) -> None:
        self._home, self.scratch = home, scratch
        self._attempts: dict[str, Started] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._input: asyncio.WriteTransport | None = None
        self._task: asyncio.Task[None] | None = None
        self._ready = asyncio.Event()
        self.state = State()
        self.on_change: list[Callable[[State], None]] = []

    async def open(self, attempts: Sequence[Started]) -> None:
        """Take over from an earlier server's guard, if that has left work."""
        self._attempts = {each.attempt: each for each in attempts}
        if attempts or (self._home / STATE).exists():
            await self._require_started()

    async def add(self, started: Started) -> None:
        """Tell the guard of an attempt. Call this before the attempt has any process."""
        await self._require_started()
        self._attempts[started.attempt] = started
        self._send(started)

    def remove(self, attempt: str) -> None:
        if self._attempts.pop(attempt, None):
            self._send(attempt)

    async def close(self) -> None:
        """Disconnect from the guard. Its process stays for as long as attempts are running."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._process and not self._attempts:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, _TIME_TO_LEAVE)

    async def _require_started(self) -> None:
        if not self._ready.is_set():
            self._task = self._task or asyncio.create_task(self._keep_running())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ready.wait(), _TIME_TO_START)
            self._ready.set()  # work goes on even if no guard can be started

    async def _keep_running(self) -> None:
        while True:
            try:
                await self._run_once()
                log.error("The disk guard has died, and is started again")
            except (OSError, ValueError) as error:
                log.error("The disk guard has failed, and is started again: %s", error)
            await asyncio.sleep(_RESTART_AFTER)

    async def _run_once(self) -> None:
        loop, lines = asyncio.get_running_loop(), asyncio.StreamReader(_LONGEST_STATE)
        folders = [self._home, self.scratch, *(self._home / name for name in _MAY_BE_MOUNTS)]
        command = [sys.executable, "-P", "-m", MODULE, str(self._home), *map(str, folders)]
        # asyncio's own subprocesses are killed when their loop closes, and this one must outlive it.
        process = self._process = subprocess.Popen(  # noqa: ASYNC220
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/", start_new_session=True
        )
        self._input, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        try:
            output, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), process.stdout)
            with closing(output):
                for started in self._attempts.values():
                    self._send(started)
                async for line in lines:
                    self.state = State.decode(line)
                    self._ready.set()
                    for observer in self.on_change:
                        observer(self.state)
        finally:
            self._input.close()

    def _send(self, message: Started | str) -> None:
        if self._input and not self._input.is_closing():
            self._input.write(json.dumps(message).encode() + b"\n")


def verdict(spool: Spool) -> str | None:
    """Return why the guard killed an attempt, if it did."""
    try:
        return Path(spool.file(VERDICT)).read_text(errors="replace")
    except OSError:
        return None
