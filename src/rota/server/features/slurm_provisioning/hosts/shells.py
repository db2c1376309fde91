"""Runs scripts on a cluster's hosts, over one connection to each."""

import asyncio
import re
import shlex
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

from rota.engines.protocol import LoginNeeded, Rejected, Unreachable
from rota.engines.remote.connection import Ran, last_words
from rota.engines.remote.logins import Login
from rota.model.errors import Refused
from rota.model.people import Account
from rota.server.features.slurm_provisioning.model import Host

T = TypeVar("T")
R = TypeVar("R")

_LONGEST = 1800  # apt may have a slow mirror, or wait for another apt
_AS_ROOT = '[ "$(id -u)" = 0 ] || set -- sudo -n "$@"; exec "$@" "$SSH_CONNECTION"'


class HostFault(Refused):
    """Something failed on one or more hosts. Each line names a host and a cause."""


class _HostLogin(Login):
    # This overrides ~/.ssh/config, since a host is given the cluster's key and everyone's files.
    options = ("-oStrictHostKeyChecking=yes",)

    def _login_needed(self, why: str) -> LoginNeeded:
        check = f"`ssh {self._host}` must work for {self.account.name} on the server's machine"
        if "Host key" in why:
            return LoginNeeded(f"its host key is unknown or has changed. Verify it first: {check}")
        return LoginNeeded(f"the login failed{why}. {check}, with no prompt and no agent")


class Shells:
    def __init__(self, home: Path, cluster: str, operator: Account) -> None:
        self._home, self._name, self._operator = home, f"{cluster}+hosts", operator
        self._logins: dict[str, Login] = {}

    async def close(self) -> None:
        await asyncio.gather(*(login.close() for login in self._logins.values()))

    async def run(self, target: str, command: Sequence[str], stdin: str = "") -> str:
        """Run a command on a host, and return its output. Raises HostFault."""
        if target not in self._logins:
            (self._home / "pools" / self._name).mkdir(parents=True, exist_ok=True)
            self._logins[target] = _HostLogin(self._home, self._name, self._operator, target, None)
        try:
            connection = await self._logins[target].connect(attended=True)
            connection.patience = _LONGEST + 60
            ran: Ran = await connection.call(
                Ran,
                "run",
                command=command,
                stdin=stdin,
                unset="SLURM_.*|SACCT_.*|SQUEUE_.*|LC_.*",
                variables={},
                seconds=_LONGEST,
            )
        except (Unreachable, Rejected) as error:
            raise HostFault(f"{target}: {str(error).rstrip('.')}.") from None
        if not ran.status:
            return ran.stdout
        if re.search(r"(?m)^sudo: |sudo: not found|sudoers file|not allowed to execute", ran.stderr[-200:]):
            raise HostFault(f"{target}: the login needs sudo with no password ({last_words(ran.stderr, 1)}).")
        raise HostFault(f"{target}: {last_words(ran.stderr, 4) or f'a command exited with status {ran.status}'}.")

    async def python(self, target: str, source: str, *arguments: str) -> str:
        """Run Python source on a host as root. Its last argument is SSH_CONNECTION, which sudo would drop."""
        return await self.run(target, ["sh", "-c", _AS_ROOT, "sh", "python3", "-I", "-", *arguments], source)

    async def script(self, target: str, name: str, /, **values: str | Sequence[str]) -> str:
        """Run one of scripts/ on a host as root.

        The values become its variables, and show in no process's arguments.
        """
        variables = "".join(
            f"{key}={shlex.quote(value) if isinstance(value, str) else f'({shlex.join(value)})'}\n"
            for key, value in values.items()
        )
        # In braces, bash reads it to its end before it runs any of it.
        text = f"{{\n{source_of('prelude.sh')}{variables}{source_of(f'{name}.sh')}\n}} </dev/null\n"
        return await self.run(target, ["sh", "-c", _AS_ROOT, "sh", "bash", "-s"], text)


@cache
def is_this_machine(host: Host) -> bool:
    """Return whether a host is the server's machine. It has its name, and its sshd's key, which clones may share."""
    if host.name != socket.gethostname().partition(".")[0]:
        return False
    return any(path.read_text().startswith(host.key) for path in Path("/etc/ssh").glob("ssh_host_*.pub"))


@cache
def source_of(name: str) -> str:
    return (Path(__file__).with_name("scripts") / name).read_text()


async def on_each(items: Iterable[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
    """Run `work` for all the items at once. One host's fault does not stop the others, and all are raised together."""
    results = await asyncio.gather(*map(work, items), return_exceptions=True)
    faults = [each for each in results if isinstance(each, BaseException)]
    if faults:
        raise next((each for each in faults if not isinstance(each, HostFault)), HostFault("\n".join(map(str, faults))))
    return [each for each in results if not isinstance(each, BaseException)]
