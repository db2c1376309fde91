"""Runs a command in a running attempt, or connects to one of its ports, on any engine.

The commands that Rota itself runs there are at the end. Each looks for its program, since images differ.
"""

import asyncio
import inspect
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from rota.engines import exec_client
from rota.engines.exec_client import Command, NotListening, Process, Stream
from rota.engines.protocol import Rejected
from rota.model.errors import BadInput, Refused, Unavailable, quoted
from rota.model.runs import Run
from rota.model.states import State
from rota.server.core.live import LiveRuns
from rota.server.pools.registry import Pools, reaching

_MAX_OUTPUT = 1 << 20


class NobodyListens(Unavailable):
    """The run is up, but none of its processes listens on that port or socket."""


class Finished(NamedTuple):
    """The exit code and output of a command that has ended."""

    code: int
    stdout: bytes
    stderr: bytes


class ExecEndpoints:
    """Connects to the exec server of a run, on its first node. The caller must check who may enter the run."""

    def __init__(self, live: LiveRuns, pools: Pools) -> None:
        self._live, self._pools = live, pools

    async def connect(self, run: Run, target: int | str) -> Stream:
        """Connect to a TCP port of the run, or to a Unix socket by its path as the run sees it."""
        if isinstance(target, int) and not 0 < target < 1 << 16:
            raise BadInput(f"{target} is not a port. Those go from 1 to 65535.")
        if isinstance(target, str) and (not target or "\0" in target):
            raise BadInput(f"{quoted(target)} is not the path of a socket.")
        with _entering(run):
            try:
                return await exec_client.connect(await self._open_tunnel(run), target)
            except NotListening:
                where = f"on port {target}" if isinstance(target, int) else f"at {quoted(target)}"
                raise NobodyListens(f"Nothing in run {run.label} listens {where}.") from None

    async def execute(self, run: Run, command: Command) -> Process:
        """Start a command as the run's owner, in the job's folder, environment, container and limits."""
        if not command.words or not command.words[0]:
            raise BadInput("There is no command to run.")
        if any("\0" in text for text in (*command.words, *command.variables, *command.variables.values())):
            raise BadInput("A command and its variables cannot hold a NUL character.")
        if (bad := next((name for name in command.variables if not name or "=" in name), None)) is not None:
            raise BadInput(f"{quoted(bad)} is not the name of a variable.")
        with _entering(run):
            return await exec_client.execute(await self._open_tunnel(run), command)

    async def capture(self, run: Run, command: Command, stdin: bytes = b"") -> Finished:
        """Run a command to its end. Return its exit code, and the last 1M of its stdout and of its stderr."""
        process, outputs = await self.execute(run, command), [b"", b""]

        async def feed() -> None:
            if stdin:
                await process.write(stdin)
            await process.write(b"")  # end of input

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

    async def _open_tunnel(self, run: Run) -> socket.socket:
        run = self._live[run.id]
        if run.state is not State.RUNNING or not run.attempt:
            raise Refused(f"Run {run.label} is {run.state}, so it cannot be entered.")
        if job := run.slurm_job:
            command = f"srun --overlap --jobid={job} --pty bash"
            raise Refused(f"Run {run.label} is Slurm's own job {job}. To enter it, run `{command}` on the login node.")
        return await self._pools[run.grant.pool].engine.enter(run.attempt.id)


@contextmanager
def _entering(run: Run) -> Iterator[None]:
    try:
        with reaching(run.grant.pool):
            yield
    except Rejected as error:
        raise Refused(f"Run {run.label} cannot be entered: {error}.") from None


# Not a login shell, whose profile would undo the PATH of the image or the submitter.
_SHELL = 'for SHELL in "$SHELL" /bin/bash /bin/sh; do [ -x "$SHELL" ] && break; done; export SHELL; exec "$SHELL" "$@"'

_SFTP = """\
for server in /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server; do
    [ -x $server ] && exec $server
done
command -v python3 >/dev/null && exec python3 -ISc "$1"
echo "rota: sftp and scp need Python 3 or OpenSSH's sftp-server, and this image has neither." >&2
exit 127
"""

# The program is saved to a file, since it also starts the kernels.
_NOTEBOOK = """\
command -v python3 >/dev/null || { echo "Jupyter needs python3, which is not on the PATH there." >&2; exit 127; }
[ ! -d "$1" ] || cd "$1"
folder=$HOME/.rota/jupyter
(umask 077; mkdir -p "$folder") && draft=$(mktemp "$folder/.XXXXXX") && cat >"$draft" &&
    mv "$draft" "$folder/rota_notebook.py" && exec python3 "$folder/rota_notebook.py"
"""


def shell(line: str | None = None) -> list[str]:
    """Return the command for the owner's shell, which runs `line` or else reads its input."""
    return ["/bin/sh", "-c", _SHELL, "sh", *([] if line is None else ["-c", line])]


@cache
def sftp_server() -> list[str]:
    """Return the command for an SFTP server: OpenSSH's if the image has it, or else Rota's own."""
    from rota.node.exec.programs import sftp

    return ["/bin/sh", "-c", _SFTP, "sh", inspect.getsource(sftp)]


@cache
def notebook_starter(folder: str) -> tuple[list[str], bytes]:
    """Return the command that starts JupyterLab, and its input. JupyterLab shows `folder`, if that exists."""
    from rota.node.exec.programs import notebook

    return ["/bin/sh", "-c", _NOTEBOOK, "sh", folder], inspect.getsource(notebook).encode()
