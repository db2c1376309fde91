"""A supervisor that its server can reach only through files, as on a Slurm cluster or a cloud machine."""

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
_ABANDONED = {"op": "abandoned"}  # the next attempt may be running already
_POLL_EVERY_ATTACHED = 0.05  # someone is typing


class Inbox:
    """A folder of requests, one in each file.

    A file is removed once its request has been carried out, which tells the sender that the supervisor is alive.
    """

    def __init__(self, spool: Spool, handle: Callable[[dict[str, Any], Callable[[], None]], None]) -> None:
        """Pass the server's requests to `handle`.

        `handle` is given each request, and a function to call once the request is done.
        """
        self._folder, self._handle = spool.file(INBOX), handle
        self._in_progress: set[str] = set()

    def read(self) -> None:
        try:
            names = sorted(os.listdir(self._folder))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):  # only a spool that has been given up is removed
                self._handle(_ABANDONED, lambda: None)
            return
        for name in names:
            if not (name.startswith(".") or name in self._in_progress):
                with suppress(OSError, ValueError, KeyError), open(os.path.join(self._folder, name)) as file:
                    self._in_progress.add(name)
                    self._handle(json.load(file), partial(self._remove, name))

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(os.path.join(self._folder, name))
            self._in_progress.discard(name)


class RemoteSupervisor(Supervisor):
    """A supervisor that has no control socket, and takes the same requests from its inbox."""

    def __init__(self, spool: Spool, poll_every: float) -> None:
        super().__init__(spool, None)
        self._inbox = Inbox(spool, self._take)
        self._poll_every = poll_every if self._spec.attachment == "none" else _POLL_EVERY_ATTACHED

    def run(self) -> None:
        self._reactor.after(0, self._keep_polling)
        super().run()

    def _keep_polling(self) -> None:
        self._poll()
        self._reactor.after(self._poll_every, self._keep_polling)

    def _poll(self) -> None:
        self._inbox.read()

    def _take(self, request: dict[str, Any], done: Callable[[], None]) -> None:
        op = request["op"]
        if op == "input":
            self._feed(request, done)
            return
        if op == "publish":
            self.exec_server.publish(self._spool)
        else:
            self._apply(op, request)
        done()
