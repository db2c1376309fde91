"""A supervisor that its server can reach only through files, as on a cluster or a rented machine."""

from __future__ import annotations

from typing import Any, Callable

from rota.supervisor.inbox import Inbox
from rota.supervisor.spool import Spool
from rota.supervisor.supervision import Supervisor

_LOOK_EVERY_ATTACHED = 0.05  # someone is typing


class RemoteSupervisor(Supervisor):
    """It has no control socket, and takes the same requests from its inbox."""

    def __init__(self, spool: Spool, look_every: float) -> None:
        super().__init__(spool, None)
        self._inbox = Inbox(spool, self._take)
        self._look_every = look_every if self._spec.attachment == "none" else _LOOK_EVERY_ATTACHED

    def run(self) -> None:
        self._reactor.after(0, self._keep_looking)
        super().run()

    def _keep_looking(self) -> None:
        self._look()
        self._reactor.after(self._look_every, self._keep_looking)

    def _look(self) -> None:
        self._inbox.read()

    def _take(self, request: dict[str, Any], done: Callable[[], None]) -> None:
        op = request["op"]
        if op == "input":
            self._feed(request, done)
            return
        if op == "publish":
            self.lobby.publish(self._spool)
        else:
            self._obey(op, request)
        done()
