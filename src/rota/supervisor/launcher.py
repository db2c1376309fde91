"""A warm process that forks supervisors, so that starting one costs no interpreter start-up.

Each message on its socket is a spool's path, with that spool's listening socket attached. It leaves
when the server does, and its supervisors go on.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import traceback
from contextlib import suppress

from rota.supervisor import descriptors
from rota.supervisor.cgroups import Cgroup
from rota.supervisor.spool import Hierarchy, Spool, load
from rota.supervisor.supervision import Supervisor

OWN_CGROUP = "supervisors"


def main(arguments: list[str]) -> None:
    """`arguments` are the server's socket, and the hierarchies as JSON."""
    server = socket.socket(fileno=int(arguments[0]))
    # Out of the server's cgroup, since a service manager ends all that is in it along with the server.
    for each in json.loads(arguments[1]):
        with suppress(OSError):
            cgroup = Cgroup([load(Hierarchy, each)], OWN_CGROUP)
            cgroup.create()
            cgroup.enter()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # keeps the pages that forks share from being written to
    while True:
        path, fd = descriptors.receive(server, 8192)
        if fd is None:
            return
        with socket.socket(fileno=fd) as listener:
            if os.fork() == 0:
                server.close()
                _supervise(Spool(os.fsdecode(path)), listener)


def _supervise(spool: Spool, listener: socket.socket) -> None:
    try:
        os.setsid()
        Supervisor(spool, listener).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
