"""The sockets on which the server listens, and their TLS settings."""

import ipaddress
import os
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rota.model.errors import BadInput, RotaError
from rota.server.config import Config, Server, Services
from rota.server.http.serving import Listener

_SHARED_ADDRESS, _PERSONAL_ADDRESS = ("127.0.0.1", 8470), ("127.0.0.1", 0)
_LONGEST_RESTART = 60  # seconds


def tls_context(home: Path, section: Server | Services) -> ssl.SSLContext | None:
    """Load the certificate that a section of config.toml names. Return None if it names none."""
    certificate, key = section.tls_certificate, section.tls_key
    if not certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(home / certificate, home / key if key else None, password="")
    except OSError as error:
        raise BadInput(f"config.toml: tls_certificate and tls_key cannot be used: {error.strerror}.") from None
    return context


@contextmanager
def listen_tcp(home: Path, config: Config, tls: ssl.SSLContext | None) -> Iterator[socket.socket]:
    """Open the API's TCP socket. With no fixed port, a restart keeps the one that open pages are calling.

    A later start takes a new port, since another user may have served those pages from the old one meanwhile.
    """
    (host, port), record, opened = api_address(config), home / "console.port", None
    with suppress(OSError, ValueError, OverflowError, RotaError):
        if not port and time.time() - record.stat().st_mtime < _LONGEST_RESTART:
            opened = _listen(host, int(record.read_text()), config)
    with limit_connections(opened or _listen(host, port, config), config, tls) as listener:
        chosen = listener.getsockname()[1]
        yield listener
    with suppress(OSError):
        record.write_text(str(chosen))


def _listen(host: str, port: int, config: Config) -> socket.socket:
    """Listen at an address. One other than loopback is refused without TLS."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not config.server.tls_certificate:
            raise BadInput(f"config.toml: server.listen: {host} is not loopback, so it needs tls_certificate.")
        return socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise RotaError(f"Cannot listen on {host}:{port}: {error.strerror}. Change listen in config.toml.") from None


@contextmanager
def listen_unix(home: Path, config: Config) -> Iterator[socket.socket]:
    """Open the API's Unix socket in the server's folder, and remove it afterwards."""
    path = home / "socket"
    path.unlink(missing_ok=True)
    with limit_connections(socket.socket(socket.AF_UNIX), config) as listener:
        os.chdir(home)  # the full path may be too long for a socket's address
        listener.bind(path.name)
        path.chmod(0o666 if config.server.shared else 0o600)
        listener.listen(1024)
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def limit_connections(listener: socket.socket, config: Config, tls: ssl.SSLContext | None = None) -> Listener:
    """Wrap a listening socket so that it limits each origin's connections.

    It allows more connections than calls, since over TLS only the refusal of a call can be explained.
    """
    return Listener(listener, 2 * config.server.max_calls, bool(tls))


def api_address(config: Config) -> tuple[str, int]:
    return config.server.listen or (_SHARED_ADDRESS if config.server.shared else _PERSONAL_ADDRESS)


def url_of(listener: socket.socket, tls: bool) -> str:
    """Return the URL at which clients reach a listening socket."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
