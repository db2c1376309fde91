"""Finishes the stage-out of an interrupted attempt: on a login node, in a pod or after a reboot."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Callable

from rota.node import descriptors
from rota.node.buckets.client import Buckets
from rota.node.buckets.plans import BucketPlan
from rota.node.reactor import Reactor
from rota.node.spool import Spool, Status

STAGED_OUT, SENDING, NO_RCLONE = 0, 75, 76  # exit statuses of `main`


def stage_out(spool: Spool, plan: BucketPlan, tell: Callable[[str], None]) -> None:
    """Upload what is left, and return once the stores have everything.

    `tell` is given a sentence on the progress now and then.
    """
    reactor = Reactor()

    def on_message(kind: str, text: str) -> None:
        with suppress(OSError):
            if kind == "say":
                add_to_log(spool, text)
            else:
                tell(text)

    Buckets(reactor, spool, on_message, plan).resume(reactor.stop)
    reactor.run()


def add_to_log(spool: Spool, text: str) -> None:
    """Add a line from Rota to a log that no supervisor is writing any more."""
    with suppress(OSError), open(spool.file("log"), "ab") as log:
        log.write(os.fsencode(f"rota: {text}\n"))


def sending(status: Status) -> Status:
    """Return the status of an attempt whose supervisor died, for as long as its writes are being sent."""
    return replace(status, sending=f"They are kept in {status.unsent_in} meanwhile.")


def staged_out(status: Status) -> Status:
    """Return the final status of an attempt whose supervisor died, once its writes have been sent."""
    return replace(status, cause=status.finishing, finishing=None, unsent_in="", sending="")


def main(spool: str) -> None:
    """Start the stage-out of the plan on stdin unless it is under way, print its progress, and exit at once."""
    plan = BucketPlan.load(json.load(sys.stdin))
    notes = Spool(plan.private)
    if not os.path.isdir(notes.path) or os.path.exists(notes.file("drained")):
        sys.exit(STAGED_OUT)
    if not any(map(shutil.which, plan.programs)):
        sys.exit(NO_RCLONE)
    # A lock in a cluster's folder may not work, and a second sender on another login node does no harm.
    lock = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        lock.bind(f"\0rota-drain-{os.getuid()}-{hashlib.sha256(os.fsencode(plan.folder)).hexdigest()}")
        if not os.fork():
            _stage_out_detached(Spool(spool), plan, lock)
    with suppress(FileNotFoundError), open(notes.file("note")) as note:
        print(note.read())
    sys.exit(SENDING)


def _stage_out_detached(spool: Spool, plan: BucketPlan, lock: socket.socket) -> None:
    notes = Spool(plan.private)
    try:
        os.setsid()
        for fd in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
        descriptors.close_all_but(lock.fileno())
        stage_out(spool, plan, lambda text: notes.write("note", os.fsencode(text)))
        notes.write("drained", b"")  # where the folder could not be removed
    finally:
        os._exit(0)
