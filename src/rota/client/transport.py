"""A minimal HTTP client for Rota's server. Importing http.client would double a command's time."""

from __future__ import annotations

import json
import time

from rota.client import addresses
from rota.client.sockets import NoServer, connect
from rota.model.errors import BY_CODE, BadInput, Busy, RotaError, TooLarge, Unavailable, quoted
from rota.model.sizes import MAX_BODY

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable, Iterator
    from io import BufferedReader
    from typing import IO, Any

_UNESCAPED = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.")
_RETRY_FOR = 60  # seconds for which a call is retried, after a broken connection or a busy reply
_MAX_HEADERS, _LONGEST_LINE, _CHUNK = 200, 1 << 16, 1 << 20
_STALE_AFTER = 2  # the server closes a connection that is idle for 5 seconds


class Interrupted(Unavailable):
    """The connection broke, and the server may or may not have acted."""


class Upload:
    """A request body that is read from a file as it is sent. `progress` gets the bytes sent and the total."""

    def __init__(self, file: IO[bytes], progress: Callable[[int, int], None]) -> None:
        self._file, self._progress, self.size = file, progress, file.seek(0, 2)

    def send(self, connection: socket.socket) -> None:
        self._file.seek(0)
        while data := self._file.read(1 << 18):
            connection.sendall(data)
            self._progress(self._file.tell(), self.size)


def segment(name: object) -> str:
    """Escape a name for use as one segment of a URL's path."""
    if not str(name).strip() or "/" in str(name):
        raise BadInput(f"{quoted(str(name))} is not the name or id of anything.")
    return _escape(name)


def _unsendable(value: object) -> None:
    raise BadInput(f"{quoted(repr(value))} cannot be sent. Give text or a number, as the command would take it.")


def _escape(text: object) -> str:
    data = str(text).encode(errors="replace")
    return "".join(chr(byte) if byte in _UNESCAPED else f"%{byte:02X}" for byte in data)


class Transport:
    """One connection to a server, kept open between calls. It is not thread-safe."""

    def __init__(self, address: addresses.Address | None = None, may_start: bool = True) -> None:
        self.address = address or addresses.find()
        self._may_start = may_start
        self._socket: socket.socket | None = None
        self._last_used = 0.0

    def get(self, path: str, **query: object) -> Any:
        return self.call("GET", path, None, query, repeatable=True)

    def post(self, path: str, body: object = None, /, *, repeatable: bool = False, **query: object) -> Any:
        return self.call("POST", path, body, query, repeatable)

    def patch(self, path: str, body: object) -> Any:
        return self.call("PATCH", path, body, {}, repeatable=True)

    def delete(self, path: str, **query: object) -> None:
        self.call("DELETE", path, None, query, repeatable=False)

    def call(self, method: str, path: str, body: object, query: dict[str, object], repeatable: bool) -> Any:
        """Make a request, and return the reply's JSON."""
        return self._decode(self.fetch(method, path, body, query, repeatable))

    def fetch(self, method: str, path: str, body: object, query: dict[str, object], repeatable: bool) -> bytes:
        """Make a request, and return the reply's body. A repeatable one is retried while the server restarts."""
        outage = Outage()
        while True:
            try:
                return b"".join(self.stream(method, path, body, query))
            except (Interrupted, NoServer) as error:
                if not repeatable:
                    raise
                outage.wait_or_raise(error)

    def stream(self, method: str, path: str, body: object, query: dict[str, object]) -> Iterator[bytes]:
        """Make a request, and yield the reply's body in the chunks in which it was sent."""
        request, finished = self._encode(method, path, body, query), False
        try:
            yield from self._body(self._request(request, body, range(300)))
            finished = True
        except (OSError, EOFError, ValueError, IndexError) as error:
            raise Interrupted(f"The connection to the server at {self.address} broke.") from error
        finally:
            self._last_used = time.monotonic()
            if not finished:
                self.close()

    def upgrade(self, path: str, **query: object) -> tuple[socket.socket, BufferedReader]:
        """Call a route that takes the connection over. Return the socket and its reader, which the caller then owns."""
        try:
            request = self._encode("GET", path, None, query)[:-2] + b"Connection: Upgrade\r\nUpgrade: rota\r\n\r\n"
            self._request(request, None, range(101, 102))
            assert self._socket
            connection, self._socket = self._socket, None
        except (OSError, EOFError, ValueError, IndexError) as error:
            raise Interrupted(f"The connection to the server at {self.address} broke.") from error
        finally:
            self.close()
        return connection, self._reader

    def close(self) -> None:
        if self._socket:
            self._reader.close()
            self._socket.close()
            self._socket = None

    def _encode(self, method: str, path: str, body: object, query: dict[str, object]) -> bytes:
        if isinstance(body, (bytes, Upload)):
            data, kind = body if isinstance(body, bytes) else b"", "application/octet-stream"
        else:
            data, kind = b"" if body is None else json.dumps(body, default=_unsendable).encode(), "application/json"
        if len(data) > MAX_BODY:
            raise TooLarge(f"The request is larger than the limit of {MAX_BODY >> 20}M.")
        lists = {name: value if isinstance(value, list) else [value] for name, value in query.items()}
        pairs = "&".join(f"{name}={_escape(each)}" for name in lists for each in lists[name] if each is not None)
        lines = [
            f"{method} /v1{path}{'?' if pairs else ''}{pairs} HTTP/1.1",
            f"Host: {self.address.host}",
            f"Content-Type: {kind}",
            f"Content-Length: {body.size if isinstance(body, Upload) else len(data)}",
        ]
        if self.address.token:
            lines.append(f"Authorization: Bearer {self.address.token}")
        return "\r\n".join([*lines, "", ""]).encode() + data

    def _request(self, request: bytes, body: object, expected: range) -> dict[bytes, bytes]:
        """Send a request, and return the reply's headers, or raise its error if its status is not expected.

        A busy server has done nothing, so it is asked again.
        """
        outage = Outage()
        while True:
            try:
                self._send(request)
                if isinstance(body, Upload) and self._socket:
                    body.send(self._socket)
            except ConnectionError:
                if not self._socket:  # otherwise it may have said why before it hung up
                    raise
            status, headers = self._head()
            if status in expected:
                return headers
            if not isinstance(error := self._error(status, b"".join(self._body(headers))), Busy):
                raise error
            self.close()
            outage.wait_or_raise(error)

    def _send(self, request: bytes) -> None:
        if self._socket and time.monotonic() - self._last_used < _STALE_AFTER:
            try:
                return self._socket.sendall(request)
            except BrokenPipeError:
                pass  # its server has gone since the last call, and has seen nothing of this one
        self.close()
        self._socket = connect(self.address, self._may_start)
        self._reader = self._socket.makefile("rb")
        return self._socket.sendall(request)

    def _head(self) -> tuple[int, dict[bytes, bytes]]:
        words = self._reader.readline(4096).split()
        if words and not words[0].startswith(b"HTTP/"):
            raise RotaError(f"What answers at {self.address} is not a Rota server.")
        status = int(words[1][:4])
        headers: dict[bytes, bytes] = {}
        for _ in range(_MAX_HEADERS):
            if not (line := self._line()):
                return status, headers
            name, _colon, value = line.partition(b":")
            headers[name.lower()] = value.strip()
        raise ValueError("too many headers")

    def _line(self) -> bytes:
        if not (line := self._reader.readline(_LONGEST_LINE)).endswith(b"\n"):
            raise EOFError
        return line.strip()

    def _body(self, headers: dict[bytes, bytes]) -> Iterator[bytes]:
        if b"transfer-encoding" not in headers:
            yield self._read(int(headers.get(b"content-length", 0)))
            return
        while size := int(self._line(), 16):
            yield self._read(size)
            self._read(2)
        self._read(2)

    def _read(self, size: int) -> bytes:
        """Read exactly `size` bytes, in chunks, so that a false Content-Length allocates no memory."""
        pieces = []
        while size > 0 and (piece := self._reader.read(min(size, _CHUNK))):
            pieces.append(piece)
            size -= len(piece)
        if size:
            raise EOFError
        return b"".join(pieces)

    def _decode(self, data: bytes) -> Any:
        try:
            return json.loads(data) if data else None
        except (ValueError, RecursionError):
            raise RotaError(f"What answers at {self.address} sent no JSON, and may not be a Rota server.") from None

    def _error(self, status: int, body: bytes) -> RotaError:
        try:
            error = json.loads(body)
            return BY_CODE.get(error.pop("error"), RotaError)(**error)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return RotaError(f"What answers at {self.address} gave status {status}, and may not be a Rota server.")


class Outage:
    """Paces the retries after a connection broke. A server that was never there is not waited for."""

    def __init__(self) -> None:
        self._since: float | None = None

    def wait_or_raise(self, error: Unavailable) -> None:
        """Pause before the next try, or raise `error` if there should be none."""
        if self._since is None:
            if isinstance(error, NoServer):
                raise error
            self._since = time.monotonic()
        elif time.monotonic() - self._since > _RETRY_FOR:
            raise error
        else:
            time.sleep(0.2)

    def end(self) -> None:
        self._since = None
