"""The client's side of the `rota exec` protocol."""

from __future__ import annotations

import json
import threading
from contextlib import suppress

from rota.client.calls import run_path
from rota.model.errors import BY_CODE, RotaError, Unavailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rota.client.calls import Json
    from rota.client.transport import Transport

CHUNK = 1 << 18
_WINDOW = 4  # how many chunks of input may be unacknowledged


class Command:
    """A command that runs inside a run. It takes over the transport's connection."""

    def __init__(self, transport: Transport, name: object, request: Json) -> None:
        self._socket, self._reader = transport.upgrade(run_path(name, "/exec"))
        self._window, self._sending = threading.Semaphore(_WINDOW), threading.Lock()
        self.send(request)

    def send(self, message: Json, data: bytes = b"") -> None:
        with self._sending, suppress(OSError):  # `follow` reports a broken connection
            self._socket.sendall(json.dumps(message).encode() + b"\n" + data)

    def feed(self, read: Callable[[], bytes]) -> None:
        """Send input from a background thread, until `read` returns nothing. It may return at most CHUNK bytes."""

        def forward() -> None:
            while True:
                data = read()
                self._window.acquire()
                self.send({"size": len(data)}, data)
                if not data:
                    return

        threading.Thread(target=forward, daemon=True).start()

    def follow(self, write: Callable[[int, bytes], object]) -> int:
        """Pass the command's output to `write`, with 1 for stdout and 2 for stderr, and return its exit status."""
        with self._socket, self._reader:
            while "exit_code" not in (message := self._receive()):
                if "error" in message:
                    raise BY_CODE.get(message["error"], RotaError)(message["message"])
                if "taken" in message:
                    self._window.release()
                else:
                    write(2 if message["stderr"] else 1, message["data"])
        return int(message["exit_code"])

    def _receive(self) -> Json:
        try:
            message: Json = json.loads(self._reader.readline())
            return message | {"data": self._reader.read(message.get("size", 0))}
        except (OSError, ValueError):
            raise Unavailable("The connection to the server broke, which hangs the command up.") from None
