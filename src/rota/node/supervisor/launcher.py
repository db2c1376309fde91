"""A long-lived process that forks supervisors, so that starting one costs no interpreter start-up.

Each message on its socket is a request: an owner, a space and a spool's path, with that spool's listening socket
attached. An empty owner asks for a supervisor that is not reused. The launcher exits when the server does, and its
supervisors go on.

A fork's first touch of each page costs more than a short job does. So a supervisor that is done stays for a moment, as
a *spare*, for its owner's next attempt. It serves nobody else, since its memory has held that owner's secrets.
"""

from __future__ import annotations

import gc
import io
import json
import os
import select
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress
from typing import NamedTuple, NoReturn

from rota.node import descriptors, processes
from rota.node.isolation import ports
from rota.node.isolation.binds import Template
from rota.node.isolation.cgroups import SUPERVISORS_CGROUP, Cgroup
from rota.node.spool import Hierarchy, Spool, load
from rota.node.supervisor.main import Supervisor

_LONGEST_REQUEST = 8192
_SPARE_LIFETIME = 0.5
_MOST_SPARES = 64


class _Spare(NamedTuple):
    owner: bytes
    connection: socket.socket  # takes one request. Closing it makes the spare exit.
    until: float  # by the monotonic clock


def main(arguments: list[str]) -> None:
    """Run the launcher. `arguments` are the descriptor of the server's socket, and the cgroup hierarchies as JSON."""
    server = socket.socket(fileno=int(arguments[0]))
    # Leave the server's cgroup, since a service manager ends all that is in it along with the server.
    for each in json.loads(arguments[1]):
        with suppress(OSError):
            cgroup = Cgroup([load(Hierarchy, each)], SUPERVISORS_CGROUP)
            cgroup.create()
            cgroup.enter()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    launcher = _Launcher(server)
    gc.freeze()  # keeps the pages that forks share from being written to
    launcher.run()


class _Launcher:
    def __init__(self, server: socket.socket) -> None:
        self._server = server
        # A spare offers itself by sending on `_offer_sender`, which it inherits.
        self._offers, self._offer_sender = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._spares: list[_Spare] = []  # the oldest first

    def run(self) -> None:
        while True:
            ready = select.select([self._offers, self._server], [], [], self._dismiss_stale())[0]
            if self._offers in ready:
                self._take_offer()
            elif ready:
                request, listener = descriptors.receive(self._server, _LONGEST_REQUEST)
                if listener is None:
                    return
                if not self._give_to_spare(request, listener) and os.fork() == 0:
                    self._become_supervisor(request, listener)
                os.close(listener)

    def _take_offer(self) -> None:
        owner, connection = descriptors.receive(self._offers, _LONGEST_REQUEST)
        if connection is not None:
            self._spares.append(_Spare(owner, socket.socket(fileno=connection), time.monotonic() + _SPARE_LIFETIME))

    def _dismiss_stale(self) -> float | None:
        """Dismiss the spares that are too old or too many.

        Return the seconds until the next expires, if any is left.
        """
        now = time.monotonic()
        while self._spares and (self._spares[0].until <= now or len(self._spares) > _MOST_SPARES):
            self._spares.pop(0).connection.close()
        return self._spares[0].until - now if self._spares else None

    def _give_to_spare(self, request: bytes, listener: int) -> bool:
        for spare in reversed(self._spares):
            if spare.owner == request.partition(b" ")[0]:
                self._spares.remove(spare)
                with spare.connection, suppress(OSError):
                    descriptors.send(spare.connection, request, listener)
                    return True
        return False

    def _become_supervisor(self, request: bytes, listener: int | None) -> NoReturn:
        try:
            for connection in (self._server, self._offers, *(spare.connection for spare in self._spares)):
                connection.close()
            os.setsid()
            template = None  # not worth making for a lone attempt
            while listener is not None:
                owner, _, path = request.partition(b" ")
                Supervisor(Spool(os.fsdecode(path)), socket.socket(fileno=listener), template).run()
                template = template or Template()
                kept = self._offer_sender.fileno(), *template.descriptors, *ports.filters.descriptors
                if not (owner and _reset_process(*kept)):
                    break
                request, listener = _next_request(self._offer_sender, owner)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)


def _reset_process(*kept: int) -> bool:
    """Undo what a supervisor does to its process. Return False if anything of its attempt is still alive."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    processes.adopt_orphans(False)
    if threading.active_count() > 1 or processes.has_children():
        return False
    # An object that outlived its descriptor would close that number later, when the next attempt has reused it. So the
    # objects are closed first. Those that the launcher made before gc.freeze(), such as its sockets, are not listed.
    for each in gc.get_objects():
        if isinstance(each, (socket.socket, io.FileIO)):
            each.close()
    gc.collect()
    descriptors.close_all_but(*kept)
    return True


def _next_request(offer_sender: socket.socket, owner: bytes) -> tuple[bytes, int | None]:
    """Offer this process as a spare, and return its next request and listener.

    The listener is None if it is dismissed.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, suppress(OSError):  # the launcher has left
        with theirs:
            descriptors.send(offer_sender, owner, theirs.fileno())
        return descriptors.receive(ours, _LONGEST_REQUEST)
    return b"", None
