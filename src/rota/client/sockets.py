"""Opens a connection to a server, starting a personal one if need be."""

from __future__ import annotations

import os
import socket

from rota.client.addresses import SHARED_HOME, Address, in_job_of
from rota.model.errors import BadInput, NotAllowed, Unavailable, quoted

_LONGEST_SOCKET_PATH = 107
_CONNECT_TIMEOUT = 10


class NoServer(Unavailable):
    """No server answered, so the request was never sent."""


def connect(address: Address, may_start: bool) -> socket.socket:
    if address.over_ssh:
        from rota.client.ssh_tunnel import SshTunnel

        return SshTunnel(str(address)).connect()
    if not address.home:
        return _connect_url(address)
    home = address.home
    if connection := _connect_home(home):
        return connection
    if not may_start:
        raise NoServer(f"No server is running in {home}.")
    someone_elses = os.path.exists(home) and os.stat(home).st_uid != os.geteuid()
    if home == SHARED_HOME or someone_elses:
        raise NoServer(f"The server in {home} is not running. An admin can run `sudo rota server start`.")
    if in_job_of(address):  # one started here would be confined to this job, and end with it
        raise NoServer(f"The server in {home} is not running. Run `rota server start` outside any job.")
    start(home)
    return connect(address, may_start=False)


def start(home: str) -> None:
    """Start a server in `home`, unless one answers there."""
    from rota.client.server_process import start_server

    def answers() -> bool:
        if connection := _connect_home(home):
            connection.close()
        return bool(connection)

    start_server(home, answers)


def _connect_home(home: str) -> socket.socket | None:
    connection, path, folder = socket.socket(socket.AF_UNIX), f"{home}/socket", None
    try:
        if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
            folder = os.open(home, os.O_PATH)
            path = f"/proc/self/fd/{folder}/socket"
        connection.connect(path)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise NotAllowed(f"{home} is someone else's personal server. Unset ROTA_HOME to use your own.") from None
        return None
    finally:
        if folder is not None:
            os.close(folder)
    return connection


def _connect_url(address: Address) -> socket.socket:
    from urllib.parse import urlsplit

    url = str(address)
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        if parts.scheme not in ("http", "https") or not host or parts.path:
            raise ValueError
    except ValueError:
        raise BadInput(
            f"{quoted(url)} is not a server's address. Write it like ssh://gpu1 or https://gpu1:8470."
        ) from None
    if parts.scheme == "http" and not address.is_local:
        raise BadInput(f"A token would travel to {host} unencrypted. Use https://, or a tunnel to loopback.")
    try:
        connection = socket.create_connection((host, port), _CONNECT_TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if parts.scheme == "https":
            connection = _wrap_tls(connection, host, address)
    except (OSError, UnicodeError) as error:
        raise NoServer(f"Cannot reach {url}: {getattr(error, 'strerror', None) or error}.") from None
    connection.settimeout(socket.getdefaulttimeout())
    return connection


def _wrap_tls(connection: socket.socket, host: str, address: Address) -> socket.socket:
    import ssl

    try:
        context = ssl.create_default_context(cadata=address.certificate or None)
        return context.wrap_socket(connection, server_hostname=host)
    except ssl.SSLCertVerificationError as error:
        raise NoServer(
            f"The certificate of {address} is not trusted: {error.verify_message.rstrip('.')}.\n"
            f"If the server signs its own, get a copy from its admin: `rota login {address} --certificate FILE`."
        ) from None
