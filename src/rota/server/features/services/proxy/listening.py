"""Opens the proxy's listening sockets, on the same port at each start, since services' URLs are handed out."""

import errno
import ipaddress
import logging
import socket
from contextlib import suppress
from pathlib import Path

from rota.model.errors import BadInput, RotaError
from rota.server.features.services.proxy.port_holder import take_held_sockets

log = logging.getLogger(__name__)

_ANY_PORT = 0
_FRESH_TRIES = 10


def listen_at(home: Path, host: str, port: int, tls: bool) -> list[socket.socket]:
    """Listen at the address that config.toml gives."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not tls:
            raise BadInput(f"config.toml: services.listen: {host} is not loopback, so it needs tls_certificate.")
        if host in ("localhost", "127.0.0.1"):
            return _inherited(home, "127.0.0.1", port) or _on_loopback(port)
        return _inherited(home, str(address[0]), port) or [socket.create_server(address, family=family)]
    except OSError as error:
        raise RotaError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change listen under [services] in config.toml."
        ) from None


def listen_anywhere(home: Path, api_port: int) -> list[socket.socket]:
    """Listen on loopback: on the last port used, or else next to the API's fixed port, or else on any free one."""
    record, wanted = home / "proxy.port", [api_port + 1] if api_port else []
    with suppress(OSError, ValueError):
        wanted.insert(0, int(record.read_text()))
    if kept := _inherited(home, "127.0.0.1", wanted[0] if wanted else 0):
        return kept
    for port in wanted + [_ANY_PORT] * _FRESH_TRIES:
        with suppress(OSError, OverflowError):
            listeners = _on_loopback(port)
            if port not in wanted[:1] and record.exists():
                log.warning("Another program has the proxy's last port, so services' URLs change")
            if port not in wanted[:1] or not record.exists():
                with suppress(OSError):  # a full disk must not keep the server from starting
                    record.write_text(str(listeners[0].getsockname()[1]))
            return listeners
    raise RotaError("No port on loopback is free for services. Set listen under [services] in config.toml.")


def _inherited(home: Path, host: str, port: int) -> list[socket.socket]:
    """Return the sockets that the last server left, if they are at this address. Any others are closed."""
    listeners = take_held_sockets(home)
    if listeners and listeners[0].getsockname()[:2] == (host, port):
        return listeners
    for listener in listeners:
        listener.close()
    return []


def _on_loopback(port: int) -> list[socket.socket]:
    """Listen on both 127.0.0.1 and ::1. `localhost` means either, and another listener would be sent the tokens."""
    first = socket.create_server(("127.0.0.1", port))
    try:
        return [first, socket.create_server(("::1", first.getsockname()[1]), family=socket.AF_INET6)]
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            return [first]  # the machine has no IPv6
        first.close()
        raise
