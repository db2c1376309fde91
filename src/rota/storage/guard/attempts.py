"""An attempt as the guard controls it: it pauses and kills the processes, and sends notices to the supervisor."""

import os
import signal
import socket
from collections.abc import Collection
from contextlib import suppress

from rota.node import processes
from rota.node.channel import encode
from rota.node.spool import Spool, boot_id
from rota.storage.guard.messages import VERDICT, Started

_MOST_ROUNDS = 20
_TICKS = os.sysconf("SC_CLK_TCK")


class Attempt:
    def __init__(self, home: str, started: Started) -> None:
        self.id, self.uid, self.started = started.attempt, started.uid, started
        self.spool = Spool(f"{home}/spool/{self.id}")
        self.ended_at: float | None = None
        self._paused: list[int] = []  # parents first; not those that were suspended already
        self.suspended: list[int] = []  # those that were suspended already, at the latest pause

    def supervisor(self) -> int | None:
        """Return its supervisor's pid, while the attempt can have processes."""
        with suppress(OSError, ValueError, TypeError, AttributeError):  # its status may be damaged
            status = None if self.ended_at else self.spool.status()
            if status and status.boot == boot_id() and not (status.cause or status.finishing) and self._call(b""):
                return status.pid
        return None

    def may_be_running(self) -> bool:
        """Return whether it has a supervisor, which may not have written its status yet."""
        return self._call(b"")

    def pids(self) -> list[int]:
        return processes.descendants(supervisor) if (supervisor := self.supervisor()) else []

    def pause(self) -> None:
        """Stop its processes, until a round finds no new one: a process may fork just before it is stopped."""
        supervisor, seen = self.supervisor(), set[int]()
        self.suspended = []
        for _ in range(_MOST_ROUNDS):
            if not (supervisor and (new := [pid for pid in processes.descendants(supervisor) if pid not in seen])):
                return
            seen.update(new)
            awake = [pid for pid in new if processes.stat(pid)[:1] != [b"T"]]
            processes.send(awake, signal.SIGSTOP)
            self._paused += awake
            self.suspended += set(new).difference(self._paused)

    def resume(self) -> None:
        """Continue the processes that `pause` stopped. Any thread may call this."""
        with suppress(IndexError):
            while True:
                processes.send([self._paused.pop()], signal.SIGCONT)

    def resume_all_but(self, suspended: Collection[int]) -> None:
        """Continue the processes that an earlier guard stopped."""
        processes.send((pid for pid in reversed(self.pids()) if pid not in suspended), signal.SIGCONT)

    def kill(self, why: str) -> None:
        """Kill the attempt with no grace period, since whatever it wrote in one would come out of others' space."""
        if not self.supervisor():
            return
        with suppress(OSError):
            self.spool.write(VERDICT, why.encode())
        self.pause()
        processes.send(self.pids(), signal.SIGKILL)
        self._call(encode({"op": "stop"}))
        self._paused = []

    def tell(self, text: str) -> None:
        """Put a line in its log, and on its terminals."""
        self._call(encode({"op": "notice", "text": text}))

    def bytes_written(self) -> int:
        """Return how much its processes have written, to any file or pipe."""
        total = 0
        for pid in self._with_supervisor():
            counts = dict(connection.split(b": ") for connection in processes.read(pid, "io").splitlines())
            total += max(int(counts.get(b"wchar", 0)), int(counts.get(b"write_bytes", 0)))
        return total

    def system_seconds(self) -> float:
        """Return how long its processes have spent in the kernel."""
        return sum(int(ticks) for pid in self._with_supervisor() for ticks in processes.stat(pid)[12:15:2]) / _TICKS

    def _with_supervisor(self) -> list[int]:
        """Return the supervisor's pid and the job's.

        The supervisor's counters include those of the processes that it has reaped.
        """
        return [supervisor, *processes.descendants(supervisor)] if (supervisor := self.supervisor()) else []

    def _call(self, request: bytes) -> bool:
        """Send a request without waiting for the answer. Return whether a supervisor is listening."""
        try:
            with socket.socket(socket.AF_UNIX) as connection, self.spool.address() as address:
                connection.setblocking(False)
                connection.connect(address)
                connection.sendall(request)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True
