"""The supervisor's side of its carrier."""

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

_BETWEEN_CARRIERS = 5
_BY_SIGNAL = 128  # an exit code above this


class Buckets:
    """With no plan in the spool, it has nothing to wait for."""

    def __init__(
        self, reactor: Reactor, spool: Spool, hear: Callable[[str, str], None], plan: BucketPlan | None = None
    ) -> None:
        """`hear` is given `say`, `note` or `failed`, and a sentence. `plan` stands in for the spool's."""
        self._reactor, self._spool, self._hear, self._plan = reactor, spool, hear, plan or BucketPlan.read(spool)
        self._line: Caller | None = None
        self._group = 0
        self._when_drained: Callable[[], None] | None = None
        self.ready = self._drained = not self._plan
        self._interruptions = Interruptions(self._plan) if self._plan and self._plan.writes else None
        if self._plan and not (plan or self._plan.kept):
            os.unlink(spool.file(PLAN))  # the job could read it there

    @property
    def unsent_in(self) -> str:
        """The folder that may have writes that the store has not."""
        return self._plan.folder if self._plan and self._plan.writes and self.ready and not self._drained else ""

    def open(self) -> None:
        """Before this process adopts orphans, so that the carrier is not taken for a part of the job."""
        try:
            self._start(resuming=False)
        except OSError as error:
            self._drained = True
            self._hear("failed", f"Its buckets cannot be opened: {error.strerror}.")

    def note_open_files(self) -> None:
        """Call it just before a signal that may kill the job in the middle of a write."""
        if self._interruptions:
            with suppress(OSError):
                self._interruptions.before_signal()

    def resume(self, done: Callable[[], None]) -> None:
        """Drain what another supervisor left."""
        self.ready, self._when_drained = True, done
        self._resume()

    def drain(self, done: Callable[[], None], cause: str = "exited", exit_code: int | None = 0) -> None:
        """Call it once the job is gone, with how that ended."""
        if self._interruptions and self.ready:
            sudden = cause in ("lost", "out_of_memory") or (cause == "exited" and (exit_code or 0) > _BY_SIGNAL)
            with suppress(OSError):
                self._interruptions.conclude(exit_code == 0, sudden)
        self._when_drained = done
        if self._drained:
            done()
        elif not self._line:
            self._resume()
        elif self.ready:
            self._line.wake()
        else:  # it may have much left to copy in. The next one only clears away.
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)

    def _start(self, resuming: bool) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            if not (pid := os.fork()):
                self._become_carrier(theirs, resuming)
        os.waitpid(pid, 0)
        self._group, self._line = pid, Caller(self._reactor, ours, self._on_news)
        self._line.on_close = lambda: self._on_end(resuming)

    def _become_carrier(self, line: socket.socket, resuming: bool) -> None:
        try:
            os.setsid()
            if self._plan and not os.fork():
                signal.set_wakeup_fd(-1)
                descriptors.close_all_but(line.fileno())  # the supervisor's sockets must go when it does
                from rota.node.buckets.mounter import Mounter

                Mounter(self._spool, self._plan, line).run(resuming)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _on_news(self, _: Caller, news: dict[str, Any]) -> None:
        ((kind, value),) = news.items()
        if kind == "ready":
            self.ready = True
        elif kind == "drained":
            self._drained = True
        else:
            self._hear(kind, value)

    def _on_end(self, resumed: bool) -> None:
        self._line = None
        if not self._when_drained:
            if not self._drained:
                self._hear("failed", "The process that held its buckets died.")
        elif self._drained or (resumed and not self.ready):
            self._when_drained()
        else:
            self._reactor.after(_BETWEEN_CARRIERS if resumed else 0, self._resume)

    def _resume(self) -> None:
        try:
            self._start(resuming=True)
        except OSError:
            self._reactor.after(_BETWEEN_CARRIERS, self._resume)
