"""One SSH connection: into one run, by its owner, with one of their keys."""

import asyncio
import logging
import socket
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from pathlib import Path

import asyncssh

from rota.control.core import Control
from rota.engines.passages import CHUNK, Command, Process, Stream
from rota.gateway.channels import Forward
from rota.gateway.sessions import Session
from rota.gateway.splicing import splice
from rota.model.errors import NotAllowed, RotaError
from rota.model.people import Principal
from rota.model.runs import Run
from rota.supervisor.spool import Spool

_HOST_KEY = "ssh_host_key"
_ITSELF = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_KEEPALIVE = 60
_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr")  # ChaCha20 is far slower

logging.getLogger("asyncssh").setLevel(logging.ERROR)


@cache
def host_key(home: Path) -> asyncssh.SSHKey:
    if not (home / _HOST_KEY).exists():
        Spool(str(home)).swap(_HOST_KEY, asyncssh.generate_private_key("ssh-ed25519").export_private_key(), sync=True)
    return asyncssh.read_private_key(home / _HOST_KEY)


async def serve(control: Control, principal: Principal, run: Run, carrier: Stream) -> None:
    """For as long as the carrier lasts."""
    ours, theirs = socket.socketpair()
    carrying = asyncio.create_task(splice(carrier, await asyncio.open_connection(sock=ours, limit=CHUNK)))
    try:
        with suppress(OSError, asyncssh.Error):
            connection = await asyncssh.run_server(
                theirs,
                server_factory=lambda: _Connection(control, principal, run),
                server_host_keys=[host_key(control.home)],
                config=None,
                gss_host=None,
                encryption_algs=_CIPHERS,
                encoding=None,
                line_editor=False,
                agent_forwarding=False,
                keepalive_interval=_KEEPALIVE,
            )
            async with connection:
                await connection.wait_closed()
        await asyncio.wait([carrying], timeout=1)  # for its last words
    finally:
        carrying.cancel()


class _Connection(asyncssh.SSHServer):
    def __init__(self, control: Control, principal: Principal, run: Run) -> None:
        self._control, self._principal, self._run = control, principal, run
        self._key = b""

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """The user's name says nothing: the carrier has shown who they are."""
        self._key = key.public_data
        return self._control.keys.opens(self._principal.person, self._key)

    def session_requested(self) -> Session:
        return Session(self._execute)

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Awaitable[Forward]:
        if dest_host.lower() not in _ITSELF:
            reason = "Rota forwards only to the run's own ports, on localhost."
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, reason)
        return self._forward(dest_port)

    def unix_connection_requested(self, dest_path: str) -> Awaitable[Forward]:
        return self._forward(dest_path)

    async def _execute(self, command: Command) -> Process:
        return await self._control.entrances.execute(await self._admitted(), command)

    async def _forward(self, target: int | str) -> Forward:
        try:
            stream = await self._control.entrances.connect(await self._admitted(), target)
        except RotaError as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None
        return Forward(stream)

    async def _admitted(self) -> Run:
        """Asked for each channel, since a connection can outlast a key or a membership."""
        principal = self._control.callers.current(self._principal)
        if not self._control.keys.opens(principal.person, self._key):
            raise NotAllowed("The key of this connection has been removed.")
        return await self._control.reservations.connectable(principal, str(self._run.id))
