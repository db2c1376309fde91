"""Serves one SSH connection, which leads into one run and needs one of its owner's keys."""

import asyncio
import logging
import socket
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from pathlib import Path

import asyncssh

from rota.engines.exec_client import CHUNK, Command, Process, Stream
from rota.model.errors import NotAllowed, RotaError
from rota.model.people import Principal
from rota.model.runs import Run
from rota.node.spool import Spool
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.core.core import Core
from rota.server.features.reservations.service import Reservations
from rota.server.features.ssh_gateway.service import Keys
from rota.server.features.ssh_gateway.sessions import Forward, SshSession
from rota.server.features.ssh_gateway.streams import splice
from rota.server.people.sign_in.callers import Callers

_HOST_KEY = "ssh_host_key"
_LOCAL_NAMES = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_KEEPALIVE = 60
MAX_CHANNELS = 512  # sessions and forwards, over all of one person's connections
_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr")  # ChaCha20 is far slower

_channels = Counter[int]()  # by person

logging.getLogger("asyncssh").setLevel(logging.ERROR)


@cache
def host_key(home: Path) -> asyncssh.SSHKey:
    """Return the gateway's host key, creating it the first time."""
    if not (home / _HOST_KEY).exists():
        Spool(str(home)).swap(_HOST_KEY, asyncssh.generate_private_key("ssh-ed25519").export_private_key(), sync=True)
    return asyncssh.read_private_key(home / _HOST_KEY)


async def serve(core: Core, principal: Principal, run: Run, tunnel: Stream) -> None:
    """Run an SSH server on a tunnel through the API, until the tunnel closes."""
    ours, theirs = socket.socketpair()
    splicing = asyncio.create_task(splice(tunnel, await asyncio.open_connection(sock=ours, limit=CHUNK)))
    try:
        with suppress(OSError, asyncssh.Error):
            connection = await asyncssh.run_server(
                theirs,
                server_factory=lambda: _Connection(core, principal, run),
                server_host_keys=[host_key(core.home)],
                config=None,
                gss_host=None,
                encryption_algs=_CIPHERS,
                encoding=None,
                line_editor=False,
                agent_forwarding=False,
                keepalive_interval=_KEEPALIVE,
            )
            try:
                await connection.wait_closed()
            finally:
                connection.abort()
        await asyncio.wait([splicing], timeout=1)  # so that its last bytes are sent
    finally:
        splicing.cancel()


class _Connection(asyncssh.SSHServer):
    def __init__(self, core: Core, principal: Principal, run: Run) -> None:
        self._core, self._principal, self._run = core, principal, run
        self._key = b""
        self._open = 0  # channels
        self._watching: asyncio.Task[None] | None = None

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def connection_lost(self, exc: Exception | None) -> None:
        self._count(-self._open)
        if self._watching:
            self._watching.cancel()

    def auth_completed(self) -> None:
        self._watching = asyncio.create_task(self._close_with_key())

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """Accept any of the caller's keys. The user name is ignored, since the API has authenticated them."""
        self._key = key.public_data
        return self._core[Keys].opens(self._principal.person, self._key)

    def session_requested(self) -> SshSession:
        self._take_channel()
        session = SshSession(self._execute)
        session.on_close = self._release_channel
        return session

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Awaitable[Forward]:
        if dest_host.lower() not in _LOCAL_NAMES:
            reason = "Rota forwards only to the run's own ports, on localhost."
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, reason)
        return self._forward(dest_port)

    def unix_connection_requested(self, dest_path: str) -> Awaitable[Forward]:
        return self._forward(dest_path)

    async def _execute(self, command: Command) -> Process:
        return await self._core[ExecEndpoints].execute(await self._admitted(), command)

    async def _forward(self, target: int | str) -> Forward:
        self._take_channel()
        try:
            forward = Forward(await self._core[ExecEndpoints].connect(await self._admitted(), target))
        except RotaError as error:
            self._release_channel()
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None
        forward.on_close = self._release_channel
        return forward

    async def _admitted(self) -> Run:
        """Return the run, after checking again that the caller and their key may enter it."""
        principal = self._core[Callers].current(self._principal)
        if not self._core[Keys].opens(principal.person, self._key):
            raise NotAllowed("The key of this connection has been removed.")
        return await self._core[Reservations].connectable(principal, str(self._run.id))

    async def _close_with_key(self) -> None:
        await self._core[Keys].until_removed(self._principal.person, self._key)
        self._connection.disconnect(asyncssh.DISC_BY_APPLICATION, "The key of this connection has been removed.")

    def _take_channel(self) -> None:
        if self._connection.is_closed():
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "The connection has closed.")
        if _channels[self._principal.person.id] >= MAX_CHANNELS:
            reason = f"You have {MAX_CHANNELS} SSH sessions and forwards open, which is the limit. Close some."
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_RESOURCE_SHORTAGE, reason)
        self._count(1)

    def _release_channel(self) -> None:
        self._count(-min(self._open, 1))  # a lost connection has released all of its own

    def _count(self, change: int) -> None:
        self._open += change
        _channels[self._principal.person.id] += change
