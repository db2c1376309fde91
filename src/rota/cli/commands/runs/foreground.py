"""Joins this terminal, or these pipes, to a run until it ends."""

from __future__ import annotations

import signal
import sys
import threading
from contextlib import ExitStack, suppress

from rota.cli.exits import exit_status
from rota.cli.output import note
from rota.cli.terminals import make_raw, read_input, window
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.client.calls import Json

_LINUX_SIGINT = 2


class Foreground:
    """The `on_` methods say all that it says, so that another command can use other words."""

    def __init__(self, transport: Transport, run: Json, terminal: bool) -> None:
        self._transport, self._run, self._terminal = transport, run, terminal
        self._interrupts = 0
        self._told = ""
        self.started = False
        self._feeder: _Feeder | None = None

    def follow(self) -> int:
        signal.signal(signal.SIGINT, self._on_interrupt)
        for name in ("SIGTERM", "SIGHUP"):
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), lambda *_: self.ask("/cancel"))
        try:
            with ExitStack() as restore:
                for letter, content in calls.attach(self._transport, self._run["id"]):
                    if letter == b"r":
                        self._on_news(content, restore)
                    else:
                        self._notice_start()
                        stream = (sys.stdout if letter == b"o" else sys.stderr).buffer
                        stream.write(content)
                        stream.flush()
        except OSError:
            self.ask("/cancel")
            raise
        status = self.on_end(self._run)
        if self._run["shipment"]:
            from rota.cli.commands.runs.fetch import bring_back

            signal.signal(signal.SIGINT, signal.default_int_handler)
            status = status if bring_back(self._transport, self._run) else status or 1
        return 130 if self._interrupts and self._run["state"] == "cancelled" else status

    def on_waiting(self, run: Json) -> None:
        note(f"Run {run['id']} is waiting. {run['reason']}")

    def on_start(self, run: Json) -> None:
        pass

    def on_end(self, run: Json) -> int:
        if not run["reason"].startswith("Exited"):
            note(f"Run {run['id']} ended as {run['state']}. {run['reason']}")
        return exit_status(run)

    def _notice_start(self) -> None:
        """A quick run's output, or its end, can come before any news that it is running."""
        if not self.started:
            self.started = True
            self.on_start(self._run)

    def _on_news(self, run: Json, restore: ExitStack) -> None:
        self._run = run
        if run["state"] == "pending" and run["reason"] != self._told:
            self._told = run["reason"]
            self.on_waiting(run)
        if run["started_at"]:
            self._notice_start()
        if run["state"] == "running":
            if not self._feeder:
                if self._terminal and sys.platform != "win32":
                    self._take_terminal(restore)
                self._feeder = _Feeder(Transport(self._transport.address), run["id"])
                self._feeder.start()
            elif self._feeder.at_end:  # a new attempt must not wait for input that an earlier one had
                self.ask("/input", offset=0, end=True)

    def _take_terminal(self, restore: ExitStack) -> None:
        make_raw(restore)
        signal.signal(signal.SIGWINCH, self._on_resize)
        self._on_resize()

    def _on_resize(self, *_: object) -> None:
        rows, columns = window()
        self.ask("/resize", rows=rows, columns=columns)

    def _on_interrupt(self, *_: object) -> None:
        """The first goes to the job. The second, or one before it has started, cancels it."""
        self._interrupts += 1
        if self._interrupts > 1 or not self.ask("/signal", number=_LINUX_SIGINT):
            self.ask("/cancel")
        if self._interrupts > 2:
            raise KeyboardInterrupt

    def ask(self, action: str, **query: object) -> bool:
        """On a connection of its own, since this may be a signal handler."""
        transport = Transport(self._transport.address)
        try:
            transport.call("POST", calls.run_path(self._run["id"], action), None, query, repeatable=False)
        except RotaError:
            return False
        finally:
            transport.close()
        return True


class _Feeder(threading.Thread):
    """Passes stdin on. A thread, since Windows cannot wait on stdin and a socket together."""

    def __init__(self, transport: Transport, run_id: int) -> None:
        super().__init__(daemon=True)
        self._transport, self._path = transport, calls.run_path(run_id, "/input")
        self.at_end = False

    def run(self) -> None:
        offset = 0
        while not self.at_end:
            data = read_input()
            self.at_end = not data
            with suppress(RotaError):  # between attempts there is nothing to write to
                self._transport.post(self._path, data, repeatable=True, offset=offset, end=not data)
            offset += len(data)
