"""The supervisor on a rented machine, which is its attempt's alone. Its folders are laid out as a pod's are.

    news/   gains a file when the status or the log changes
    done    made once all that the server is to fetch is in the spool

`main` may be started any number of times, and runs the job at most once.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rota.node import processes
from rota.node.buckets import resume
from rota.node.buckets.plans import BucketPlan
from rota.node.pods import SPOOL, TOP, artifacts
from rota.node.remote.supervisor import RemoteSupervisor
from rota.node.spool import Spool, Status
from rota.node.supervisor.uploads import Shipped

NEWS, DONE = f"{TOP}/news", f"{TOP}/done"
# The backstop's own: see engines/cloud/backstop.py.
LEASE, HALTED = f"{TOP}/lease", f"{TOP}/halted"

_LOOK_EVERY = 0.25


def main() -> None:
    """Returns at once, and leaves the rest to a process that outlives its caller's connection."""
    spool = _WatchedSpool(SPOOL)
    lock = os.open(SPOOL, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    if os.path.exists(DONE) or os.fork():
        return
    os.setsid()
    _detach(spool.file("errors"))
    processes.adopt_orphans()
    if not spool.status().pid:
        _supervise(spool)
    if not spool.status().cause:
        _salvage(spool)
    artifacts.pack(spool, most_bytes=sys.maxsize)
    os.sync()
    open(DONE, "w").close()
    spool.announce()


def _detach(errors: str) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for fd in (1, 2):
        os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), fd)


def _supervise(spool: _WatchedSpool) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # outlives a shutdown's, in case there is time to pack
    if pid := os.fork():
        while os.wait()[0] != pid:
            pass
        return
    try:
        artifacts.make_folders()
        _RentedSupervisor(spool).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _salvage(spool: Spool) -> None:
    """Its supervisor died, or the machine did. What the job wrote is still worth having."""
    processes.send(processes.descendants(os.getpid()), signal.SIGKILL)
    shipped, status, at = Shipped(spool, spool.spec()), spool.status(), spool.last_beat()
    trouble = shipped.unpack() or shipped.pack()
    note = f"Its supervisor died, or its machine restarted. {trouble}".strip()
    status = replace(status, started_at=status.started_at or at, ended_at=status.ended_at or at)
    if status.unsent_in and (plan := BucketPlan.read(spool)):
        status = status if status.finishing else replace(status, finishing="lost", note=note)
        spool.write_status(resume.sending(status))
        resume.drain(spool, plan, lambda text: spool.write_status(replace(status, sending=text[:600])))
        spool.write_status(resume.drained(status))
    else:
        spool.write_status(replace(status, cause="lost", note=note))


class _WatchedSpool(Spool):
    def write_status(self, status: Status, *, sync: bool = False) -> None:
        super().write_status(status, sync=sync)
        self.announce()

    def announce(self) -> None:
        with suppress(OSError):  # without it the server hears only later
            Spool(NEWS).write("changed", b"")


class _RentedSupervisor(RemoteSupervisor):
    def __init__(self, spool: _WatchedSpool) -> None:
        super().__init__(spool, _LOOK_EVERY)
        self._announce = spool.announce

    def _obey(self, op: str, request: dict[str, Any]) -> None:
        if op in ("fence", "abandoned"):
            self._stop("lost", request.get("why", ""))
        else:
            super()._obey(op, request)

    def _on_log(self) -> None:
        self._announce()
        super()._on_log()
