"""One account's login to a cluster: a shell on this machine, or one through ssh, always as that account.

The server never answers a prompt. Once a login has failed for any cause but the network, it tries no other, since sites
lock accounts for that. It then uses only the connection that `rota pool login` leaves open.
"""

import asyncio
import hashlib
import os
import re
import socket
import time
from asyncio.subprocess import DEVNULL, Process
from functools import partial
from pathlib import Path
from typing import Any

from rota.engines.protocol import LoginNeeded, Rejected, Unreachable
from rota.engines.remote.connection import SHELL, HelperConnection, last_words
from rota.model.people import Account

# A file, since ssh hands no option on to a jump host's ssh but this one. The first value that is read wins.
_CONFIG_FILE = "ssh_config"
_CONFIG = """\
BatchMode yes
ControlMaster no
RequestTTY no
RemoteCommand none
ClearAllForwardings yes
ForwardAgent no
ForwardX11 no
ServerAliveInterval 15
ConnectTimeout 30
Include "{home}/clusters/*/ssh_config"
Include ~/.ssh/config
Include /etc/ssh/ssh_config
"""
_REFUSAL = re.compile(r"Permission denied \(|Host key verification failed|Too many authentication failures")
# These come before any key is offered. A bare "Connection closed by" may come after.
_NETWORK = re.compile(
    r"ssh: connect to host|Could not resolve hostname|open failed: connect failed|exchange_identification|"
    r"banner exchange"
)
# What ssh says whenever its jump host's ssh has ended, for whatever cause.
_AFTER_A_JUMP = re.compile(r"(?:.*exchange_identification.*\n)?Connection closed by UNKNOWN.*\s*\Z")
_LONGEST_PAUSE = 60


def refusal_in(stderr: str) -> str | None:
    """Return the error of a failed ssh, or None if its output shows that it never got as far as a login."""
    if refusal := next(filter(_REFUSAL.search, stderr.splitlines()), None):
        return last_words(refusal)
    said = _AFTER_A_JUMP.sub("", stderr)
    return None if _NETWORK.search(said) else last_words(said) or last_words(stderr) or "no answer came"


class Login:
    """Keeps one account's connection to the remote helper, and makes it again with growing pauses when it is lost."""

    options: tuple[str, ...] = ()  # for ssh, over every configuration file

    def __init__(self, home: Path, pool: str, account: Account, host: str | None, python: str | None) -> None:
        self._home, self._pool, self.account, self._host, self._python = home, pool, account, host, python
        self._refused = home / "pools" / pool / f"refused-{account.uid}"  # outlasts the server
        name = hashlib.sha256(repr([socket.gethostname(), str(home), pool, host]).encode()).hexdigest()[:10]
        self._master = f"~/.ssh/rota-{name}"
        self._connection: HelperConnection | None = None
        self._connecting = asyncio.Lock()
        self._error: Unreachable | None = None
        self._pause, self._next_try = 0.0, 0.0

    @property
    def connected(self) -> bool:
        return bool(self._connection and not self._connection.lost)

    @property
    def command(self) -> list[str]:
        """The ssh command that asks a person the login's prompts, and leaves a master connection open."""
        # `auto` clears away a stale socket. ControlPersist would hide what a jump host says.
        options = ["ControlMaster=auto", "ControlPersist=no", "ServerAliveInterval=15", "ClearAllForwardings=yes"]
        return ["ssh", "-fNS", self._master, *(f"-o{option}" for option in options), "--", self._host or ""]

    async def connect(self, attended: bool = False) -> HelperConnection:
        """Return the connection, and make it if need be.

        `attended` is for when a person has asked: it tries once, whatever happened before.
        """
        async with self._connecting:
            if self._connection and self.connected:
                return self._connection
            if self._error and not attended and time.monotonic() < self._next_try:
                raise self._error.with_traceback(None)
            self._pause = 1 if attended else min(self._pause * 2 or 1, _LONGEST_PAUSE)
            try:
                self._connection = await self._connect(attended)
            except Unreachable as error:
                self._error = error
                self._next_try = float("inf") if isinstance(error, LoginNeeded) else time.monotonic() + self._pause
                raise
            # A connection that drops at once, again and again, must not cause a flood of logins.
            self._error, self._next_try = Unreachable("the connection was lost"), time.monotonic() + self._pause
            self._connection.ended.add_done_callback(partial(self._on_end, time.monotonic()))
            return self._connection

    async def until_lost(self, seconds: float) -> None:
        """Wait until the present connection ends, or for that many seconds."""
        if self._connection and self.connected:
            await asyncio.wait([self._connection.ended], timeout=seconds)
        else:
            await asyncio.sleep(seconds)

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    def _on_end(self, made_at: float, _: object) -> None:
        if time.monotonic() - made_at >= _LONGEST_PAUSE:
            self._pause = 0

    async def _connect(self, attended: bool) -> HelperConnection:
        try:
            if not self._host:
                return await self._open(*SHELL)
            self._write_config()
            ssh = ("ssh", "-F", _CONFIG_FILE, *self.options)
            if await self._succeeds(*ssh, "-S", self._master, "-O", "check", "--", self._host):
                return await self._open(*ssh, "-S", self._master, "-oProxyCommand=false", "--", self._host, *SHELL)
            if self._refused.exists() and not attended:
                raise self._login_needed("")
            connection = await self._open(*ssh, "--", self._host, *SHELL, logs_in=True)
            self._refused.unlink(missing_ok=True)
        except OSError as error:
            raise Unreachable(f"no connection could be started: {error}") from error
        return connection

    async def _open(self, *command: str, logs_in: bool = False) -> HelperConnection:
        connection = await HelperConnection.start(partial(self._start, *command))
        if await connection.open(self._python, "" if self._host else os.environ.get("PATH", "")):
            return connection
        words, name = last_words(connection.stderr) or "no answer came", self.account.name
        if not self._host or connection.process.returncode == 127:
            raise Unreachable(words)
        if logs_in and (refusal := refusal_in(connection.stderr)):
            self._refused.touch()
            raise self._login_needed(f" ({refusal})")
        raise Unreachable(f"{words}. Check that `ssh {self._host}` works for {name}")

    def _login_needed(self, why: str) -> LoginNeeded:
        return LoginNeeded(f"a login is needed{why}. As {self.account.name}, run `rota pool login {self._pool}`")

    def _write_config(self) -> None:
        path, text = self._home / _CONFIG_FILE, _CONFIG.format(home=self._home)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
            path.chmod(0o644)

    async def _succeeds(self, *command: str) -> bool:
        process = await self._start(*command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        try:
            async with asyncio.timeout(30):
                await process.wait()
        except TimeoutError:
            process.kill()
        return process.returncode == 0

    async def _start(self, program: str, *arguments: str, **streams: Any) -> Process:
        account, inherited = self.account, ["PATH", "SLURM_CONF"]
        identity: dict[str, Any] = {}
        if account.uid == os.geteuid():
            inherited += ["LANG", "SSH_AUTH_SOCK", "KRB5CCNAME"]
        elif os.geteuid() == 0:
            identity = {"user": account.uid, "group": account.gid, "extra_groups": account.groups}
        else:
            raise Rejected(f"Only a root server can log in as {account.name}.")
        environment = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
        environment |= {name: os.environ[name] for name in inherited if name in os.environ}
        return await asyncio.create_subprocess_exec(
            program, *arguments, cwd=self._home, env=environment, start_new_session=True, **identity, **streams
        )
