"""The supervisor on a cloud machine, which runs only this attempt. Its folders are laid out as a pod's are.

    news/   gains a file when the status or the log changes
    done    made once all that the server is to fetch is in the spool

`main` may be started any number of times, and runs the job at most once.
"""

from __future__ import annotations

import fcntl
import os
import resource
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
from rota.node.supervisor.uploads import UploadedFolder

NEWS, DONE = f"{TOP}/news", f"{TOP}/done"
# The watchdog's files: see engines/cloud/watchdog.py.
LEASE, HALTED = f"{TOP}/lease", f"{TOP}/halted"

_POLL_EVERY = 0.25


def main() -> None:
    """Start the attempt in a daemon process, which outlives the caller's connection, and return at once."""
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
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # a login's 1,024 are too few for data loaders and NCCL
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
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
    signal.signal(signal.SIGTERM, lambda *_: None)  # survive a shutdown's SIGTERM, in case there is time to pack
    if pid := os.fork():
        while os.wait()[0] != pid:
            pass
        return
    try:
        artifacts.make_folders()
        _CloudSupervisor(spool).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _salvage(spool: Spool) -> None:
    """Pack the outputs, stage out the buckets and record the attempt as lost, after its supervisor or machine died."""
    processes.send(processes.descendants(os.getpid()), signal.SIGKILL)
    upload, status, at = UploadedFolder(spool, spool.spec()), spool.status(), spool.last_beat()
    error = upload.unpack() or upload.pack()
    note = f"Its supervisor died, or its machine restarted. {error}".strip()
    status = replace(status, started_at=status.started_at or at, ended_at=status.ended_at or at)
    if status.unsent_in and (plan := BucketPlan.read(spool)):
        status = status if status.finishing else replace(status, finishing="lost", note=note)
        spool.write_status(resume.sending(status))
        resume.stage_out(spool, plan, lambda text: spool.write_status(replace(status, sending=text[:600])))
        spool.write_status(resume.staged_out(status))
    else:
        spool.write_status(replace(status, cause="lost", note=note))


class _WatchedSpool(Spool):
    """A spool that leaves a file in news/ at each change of status."""

    def write_status(self, status: Status, *, sync: bool = False) -> None:
        super().write_status(status, sync=sync)
        self.announce()

    def announce(self) -> None:
        with suppress(OSError):  # without it the server hears only later
            Spool(NEWS).write("changed", b"")


class _CloudSupervisor(RemoteSupervisor):
    def __init__(self, spool: _WatchedSpool) -> None:
        super().__init__(spool, _POLL_EVERY)
        self._announce = spool.announce

    def _apply(self, op: str, request: dict[str, Any]) -> None:
        if op in ("fence", "abandoned"):
            self._stop("lost", request.get("why", ""))
        else:
            super()._apply(op, request)

    def _on_log(self) -> None:
        self._announce()
        super()._on_log()
