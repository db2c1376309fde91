"""Connects this process's terminal or pipes to a run until the run ends."""

from __future__ import annotations

import signal
import sys
import threading
from contextlib import ExitStack, suppress

from rota.cli.exits import exit_status
from rota.cli.output import note
from rota.cli.terminals import LINUX_SIGINT, make_raw, read_input, window
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.wire.runs import RunView


class Foreground:
    """A run that this process is attached to.

    Only `on_waiting`, `on_start` and `on_end` print messages, so that srun and salloc can use Slurm's words.
    """

    def __init__(self, transport: Transport, run: RunView, terminal: bool) -> None:
        self._transport, self._run, self._terminal = transport, run, terminal
        self._interrupts = 0
        self._last_reason = ""
        self.started = False
        self._input: _InputSender | None = None

    def follow(self) -> int:
        """Relay input, output and signals until the run ends, and return the exit status."""
        signal.signal(signal.SIGINT, self._on_interrupt)
        for name in ("SIGTERM", "SIGHUP"):
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), lambda *_: self.send("/cancel"))
        try:
            with ExitStack() as restore:
                for kind, content in calls.attach(self._transport, self._run["id"]):
                    if kind == b"r":  # the run itself; the others are its stdout and stderr
                        self._on_update(content, restore)
                    else:
                        self._notice_start()
                        stream = (sys.stdout if kind == b"o" else sys.stderr).buffer
                        stream.write(content)
                        stream.flush()
        except OSError:
            self.send("/cancel")
            raise
        status = self.on_end(self._run)
        if upload := self._run["shipment"]:
            from rota.cli.commands.runs.fetch import fetch_outputs

            signal.signal(signal.SIGINT, signal.default_int_handler)
            if not fetch_outputs(self._transport, self._run, upload):
                status = status or 1
        return 130 if self._interrupts and self._run["state"] == "cancelled" else status

    def on_waiting(self, run: RunView) -> None:
        note(f"Run {run['id']} is waiting. {run['reason']}")

    def on_start(self, run: RunView) -> None:
        pass

    def on_end(self, run: RunView) -> int:
        if not run["reason"].startswith("Exited"):
            note(f"Run {run['id']} ended as {run['state']}. {run['reason']}")
        return exit_status(run)

    def _notice_start(self) -> None:
        """Call `on_start` once. A quick run's output, or its end, can arrive before any update says it is running."""
        if not self.started:
            self.started = True
            self.on_start(self._run)

    def _on_update(self, run: RunView, restore: ExitStack) -> None:
        self._run = run
        if run["state"] == "pending" and run["reason"] != self._last_reason:
            self._last_reason = run["reason"]
            self.on_waiting(run)
        if run["started_at"]:
            self._notice_start()
        if run["state"] == "running":
            if not self._input:
                if self._terminal and sys.platform != "win32":
                    self._take_terminal(restore)
                self._input = _InputSender(Transport(self._transport.address), run["id"])
                self._input.start()
            elif self._input.at_end:  # a new attempt must not wait for input that an earlier one had
                self.send("/input", offset=0, end=True)

    def _take_terminal(self, restore: ExitStack) -> None:
        make_raw(restore)
        signal.signal(signal.SIGWINCH, self._on_resize)
        self._on_resize()

    def _on_resize(self, *_: object) -> None:
        rows, columns = window()
        self.send("/resize", rows=rows, columns=columns)

    def _on_interrupt(self, *_: object) -> None:
        """Handle Ctrl-C. The first goes to the job; the second, or one before the job has started, cancels it."""
        self._interrupts += 1
        if self._interrupts > 1 or not self.send("/signal", number=LINUX_SIGINT):
            self.send("/cancel")
        if self._interrupts > 2:
            raise KeyboardInterrupt

    def send(self, action: str, **query: object) -> bool:
        """Post an action on the run, and return whether it succeeded.

        It opens a connection of its own, since it may be called from a signal handler.
        """
        transport = Transport(self._transport.address)
        try:
            transport.call("POST", calls.run_path(self._run["id"], action), None, query, repeatable=False)
        except RotaError:
            return False
        finally:
            transport.close()
        return True


class _InputSender(threading.Thread):
    """Sends stdin to the run. It is a thread because Windows cannot wait on stdin and a socket together."""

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
