"""Requests that come as files, where a socket cannot be reached from the server's side.

A file is removed once its request has been carried out, which tells the sender that the supervisor lives.
"""

from __future__ import annotations

import errno
import json
import os
from contextlib import suppress
from functools import partial
from typing import Any, Callable

from rota.supervisor.spool import Spool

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
