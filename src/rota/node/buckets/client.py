"""The supervisor's client of the mounter process."""

from __future__ import annotations

import os
import signal
import socket
import traceback
from contextlib import suppress
from typing import Any, Callable

from rota.node import descriptors
from rota.node.buckets.open_files import Interruptions
from rota.node.buckets.plans import PLAN, BucketPlan
from rota.node.channel import Caller
from rota.node.reactor import Reactor
from rota.node.spool import Spool

_RESTART_AFTER = 5
_BY_SIGNAL = 128  # an exit code above this


class Buckets:
    """Starts the mounter and follows its progress. With no plan in the spool, there is nothing to wait for."""

    def __init__(
        self, reactor: Reactor, spool: Spool, on_message: Callable[[str, str], None], plan: BucketPlan | None = None
    ) -> None:
        """Make a client for the run's mounter.

        `on_message` is given `say`, `note` or `failed`, and a sentence. `plan` is used in place of the spool's.
        """
        self._reactor, self._spool, self._on_message, self._plan = (
            reactor,
            spool,
            on_message,
            plan or BucketPlan.read(spool),
        )
        self._connection: Caller | None = None
        self._group = 0
        self._when_staged_out: Callable[[], None] | None = None
        self.ready = self._staged_out = not self._plan
        self._interruptions = Interruptions(self._plan) if self._plan and self._plan.writes else None
        if self._plan and not (plan or self._plan.kept):
            os.unlink(spool.file(PLAN))  # the job could read it there

    @property
    def unsent_in(self) -> str:
        """The folder that may hold writes that are not uploaded yet, or an empty string."""
        return self._plan.folder if self._plan and self._plan.writes and self.ready and not self._staged_out else ""

    def open(self) -> None:
        """Start the mounter.

        Call it before this process adopts orphans, so that the mounter is not taken for a part of the job.
        """
        try:
            self._start(resuming=False)
        except OSError as error:
            self._staged_out = True
            self._on_message("failed", f"Its buckets cannot be opened: {error.strerror}.")

    def note_open_files(self) -> None:
        """Record which files are open for writing.

        Call it just before a signal that may kill the job in the middle of a write.
        """
        if self._interruptions:
            with suppress(OSError):
                self._interruptions.before_signal()

    def resume(self, done: Callable[[], None]) -> None:
        """Stage out what another supervisor left, and then call `done`."""
        self.ready, self._when_staged_out = True, done
        self._resume()

    def stage_out(self, done: Callable[[], None], cause: str = "exited", exit_code: int | None = 0) -> None:
        """Upload the remaining writes, and then call `done`. Call it once the job is gone, with how that ended."""
        if self._interruptions and self.ready:
            sudden = cause in ("lost", "out_of_memory") or (cause == "exited" and (exit_code or 0) > _BY_SIGNAL)
            with suppress(OSError):
                self._interruptions.conclude(exit_code == 0, sudden)
        self._when_staged_out = done
        if self._staged_out:
            done()
        elif not self._connection:
            self._resume()
        elif self.ready:
            self._connection.wake()
        else:  # it may have much left to copy in. The next mounter only cleans up.
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)

    def _start(self, resuming: bool) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            if not (pid := os.fork()):
                self._become_mounter(theirs, resuming)
        os.waitpid(pid, 0)
        self._group, self._connection = pid, Caller(self._reactor, ours, self._receive)
        self._connection.on_close = lambda: self._on_end(resuming)

    def _become_mounter(self, connection: socket.socket, resuming: bool) -> None:
        try:
            os.setsid()
            if self._plan and not os.fork():
                signal.set_wakeup_fd(-1)
                descriptors.close_all_but(connection.fileno())  # the supervisor's sockets must go when it does
                from rota.node.buckets.mounter import Mounter

                Mounter(self._spool, self._plan, connection).run(resuming)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _receive(self, _: Caller, message: dict[str, Any]) -> None:
        ((kind, value),) = message.items()
        if kind == "ready":
            self.ready = True
        elif kind == "drained":
            self._staged_out = True
        else:
            self._on_message(kind, value)

    def _on_end(self, resumed: bool) -> None:
        self._connection = None
        if not self._when_staged_out:
            if not self._staged_out:
                self._on_message("failed", "The process that held its buckets died.")
        elif self._staged_out or (resumed and not self.ready):
            self._when_staged_out()
        else:
            self._reactor.after(_RESTART_AFTER if resumed else 0, self._resume)

    def _resume(self) -> None:
        try:
            self._start(resuming=True)
        except OSError:
            self._reactor.after(_RESTART_AFTER, self._resume)
