"""A command that runs inside a run, seen from its client."""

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
_WINDOW = 4  # pieces of input that may be on their way


class Command:
    """It takes the transport's connection over."""

    def __init__(self, transport: Transport, name: object, opening: Json) -> None:
        self._socket, self._reader = transport.upgrade(run_path(name, "/exec"))
        self._room, self._sending = threading.Semaphore(_WINDOW), threading.Lock()
        self.send(opening)

    def send(self, message: Json, data: bytes = b"") -> None:
        with self._sending, suppress(OSError):  # `follow` tells of a break
            self._socket.sendall(json.dumps(message).encode() + b"\n" + data)

    def feed(self, read: Callable[[], bytes]) -> None:
        """In the background, until `read` gives nothing. It may give CHUNK at most."""

        def pass_on() -> None:
            data = b"?"
            while data:
                data = read()
                self._room.acquire()
                self.send({"size": len(data)}, data)

        threading.Thread(target=pass_on, daemon=True).start()

    def follow(self, write: Callable[[int, bytes], object]) -> int:
        """Gives its exit status. `write` gets 1 with its stdout, and 2 with its stderr."""
        with self._socket, self._reader:
            while "exit_code" not in (message := self._receive()):
                if "error" in message:
                    raise BY_CODE.get(message["error"], RotaError)(message["message"])
                if "taken" in message:
                    self._room.release()
                else:
                    write(1 + message["stderr"], message["data"])
        return int(message["exit_code"])

    def _receive(self) -> Json:
        try:
            message: Json = json.loads(self._reader.readline())
            return message | {"data": self._reader.read(message.get("size", 0))}
        except (OSError, ValueError):
            raise Unavailable("The connection to the server broke, which hangs the command up.") from None
