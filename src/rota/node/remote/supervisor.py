"""Requests that come as files, where a socket cannot be reached from the server's side.

A file is removed once its request has been carried out, which tells the sender that the supervisor lives.

A supervisor that its server can reach only through files, as on a cluster or a rented machine.
"""

from __future__ import annotations

import errno
import json
import os
from contextlib import suppress
from functools import partial
from typing import Any, Callable

from rota.node.spool import Spool
from rota.node.supervisor.main import Supervisor

INBOX = "inbox"
FENCE = {"op": "fence"}  # the attempt has been given up, and the next waits for its end
_ABANDONED = {"op": "abandoned"}  # the next may be running already


class Inbox:
    def __init__(self, spool: Spool, handle: Callable[[dict[str, Any], Callable[[], None]], None]) -> None:
        """`handle` is given each request, and what to call when it is done with it."""
        self._folder, self._handle = spool.file(INBOX), handle
        self._in_hand: set[str] = set()

    def read(self) -> None:
        try:
            names = sorted(os.listdir(self._folder))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):  # only a spool that has been given up is removed
                self._handle(_ABANDONED, lambda: None)
            return
        for name in names:
            if not (name.startswith(".") or name in self._in_hand):
                with suppress(OSError, ValueError, KeyError), open(os.path.join(self._folder, name)) as file:
                    self._in_hand.add(name)
                    self._handle(json.load(file), partial(self._remove, name))

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(os.path.join(self._folder, name))
            self._in_hand.discard(name)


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
            self.exec_server.publish(self._spool)
        else:
            self._obey(op, request)
        done()
