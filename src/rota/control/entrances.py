"""The way into a running attempt, on any engine: to a port of its own, or to run a command beside its work."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rota.control.live import LiveRuns
from rota.control.pools import Pools, reaching
from rota.engines import passages
from rota.engines.passages import Command, NotListening, Process, Stream
from rota.engines.protocol import Rejected
from rota.model.errors import BadInput, Refused, Unavailable, quoted
from rota.model.runs import Run
from rota.model.states import State

_MAX_OUTPUT = 1 << 20


class NobodyListens(Unavailable):
    """The run is up, but none of its processes listens there."""


class Finished(NamedTuple):
    code: int
    stdout: bytes
    stderr: bytes


class Entrances:
    """Its callers decide who may enter. A run of several nodes is entered at its first."""

    def __init__(self, live: LiveRuns, pools: Pools) -> None:
        self._live, self._pools = live, pools

    async def connect(self, run: Run, target: int | str) -> Stream:
        """`target` is a TCP port, or the path of a Unix socket as the run sees it."""
        if isinstance(target, int) and not 0 < target < 1 << 16:
            raise BadInput(f"{target} is not a port. Those go from 1 to 65535.")
        if isinstance(target, str) and (not target or "\0" in target):
            raise BadInput(f"{quoted(target)} is not the path of a socket.")
        with _entering(run):
            try:
                return await passages.connect(await self._passage(run), target)
            except NotListening:
                where = f"on port {target}" if isinstance(target, int) else f"at {quoted(target)}"
                raise NobodyListens(f"Nothing in run {run.label} listens {where}.") from None

    async def execute(self, run: Run, command: Command) -> Process:
        """It runs as the owner, in the work's folder, environment, container and limits."""
        if not command.words or not command.words[0]:
            raise BadInput("There is no command to run.")
        if any("\0" in text for text in (*command.words, *command.variables, *command.variables.values())):
            raise BadInput("A command and its variables cannot hold a NUL character.")
        if (bad := next((name for name in command.variables if not name or "=" in name), None)) is not None:
            raise BadInput(f"{quoted(bad)} is not the name of a variable.")
        with _entering(run):
            return await passages.execute(await self._passage(run), command)

    async def capture(self, run: Run, command: Command, stdin: bytes = b"") -> Finished:
        """Runs it to its end, and keeps the last 1M of each output."""
        process, outputs = await self.execute(run, command), [b"", b""]

        async def feed() -> None:
            for data in dict.fromkeys((stdin, b"")):
                await process.write(data)

        feeding = asyncio.create_task(feed())
        try:
            async for data, stderr in process.output():
                outputs[stderr] = (outputs[stderr] + data)[-_MAX_OUTPUT:]
        finally:
            feeding.cancel()
            process.close()
        if not process.exit:
            raise Unavailable(f"The connection to run {run.label} was lost.")
        return Finished(process.exit.code, *outputs)

    async def _passage(self, run: Run) -> socket.socket:
        run = self._live[run.id]
        if run.state is not State.RUNNING or not run.attempt:
            raise Refused(f"Run {run.label} is {run.state}, so it cannot be entered.")
        if job := run.slurm_job:
            way = f"srun --overlap --jobid={job} --pty bash"
            raise Refused(f"Run {run.label} is Slurm's own job {job}. To enter it, run `{way}` on the login node.")
        return await self._pools[run.grant.pool].engine.enter(run.attempt.id)


@contextmanager
def _entering(run: Run) -> Iterator[None]:
    try:
        with reaching(run.grant.pool):
            yield
    except Rejected as error:
        raise Refused(f"Run {run.label} cannot be entered: {error}.") from None
