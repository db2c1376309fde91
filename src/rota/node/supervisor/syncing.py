"""Keeps a spool's log and status on disk, so that a power cut loses at most the last second of output.

The kernel alone would wait half a minute. A sync can take long on a busy disk, so it is done in a thread, and the job's
start never waits for one.
"""

from __future__ import annotations

import threading
from contextlib import suppress

from rota.node.folders import sync_to_disk
from rota.node.reactor import Reactor
from rota.node.spool import Spool
from rota.node.supervisor.metrics import METRICS

_AT_MOST_EVERY = 1  # second
_FILES = ("status", "log.stderr", "log", METRICS)  # the status first, since it says that the log's job was started


class Syncer:
    """Syncs at once when there is new output, and then at intervals for as long as more comes."""

    def __init__(self, reactor: Reactor, spool: Spool) -> None:
        self._reactor, self._spool = reactor, spool
        self._thread: threading.Thread | None = None
        self._unsynced = self._resting = False

    def changed(self) -> None:
        self._unsynced = True
        if not self._resting:
            self._start()

    def finish(self) -> None:
        """Return once all output is on disk. Call it before an outcome, which the server makes durable at once."""
        if self._thread:
            self._thread.join()
        if self._unsynced:
            self._unsynced = False
            self._sync()

    def _start(self) -> None:
        self._resting = self._unsynced
        if not self._unsynced:
            return
        self._reactor.after(_AT_MOST_EVERY, self._start)
        if not (self._thread and self._thread.is_alive()):
            thread = threading.Thread(target=self._sync, daemon=True)
            with suppress(RuntimeError):  # the job has used up its owner's processes
                thread.start()
                self._thread, self._unsynced = thread, False

    def _sync(self) -> None:
        for name in _FILES:
            with suppress(OSError):
                sync_to_disk(self._spool.file(name))
