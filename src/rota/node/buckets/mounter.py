"""The mounter: the process that mounts or copies an attempt's buckets, and stages them out.

Its supervisor wakes it when the job is gone. It reports in lines of JSON:

    say      a sentence for the job's log
    note     its progress, for the run's reason
    ready    the job may start
    failed   why the job cannot start, or cannot go on
    drained  the stage-out is done: the store has everything

If the supervisor dies first, so does the mounter, and every cache stays. Run this module with the spool's path to
stage them out.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from rota.model.words import counted
from rota.node.buckets.copies import Copied
from rota.node.buckets.mounts import Mounted, NoFuse
from rota.node.buckets.plans import PLAN, BucketPlan
from rota.node.buckets.sources import Failed, Source
from rota.node.channel import encode
from rota.node.spool import Spool

_MONITOR_EVERY = 1
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_PAUSE = 0.01, 0.25, 600


class Mounter:
    def __init__(self, spool: Spool, plan: BucketPlan, connection: socket.socket) -> None:
        self._spool, self._plan, self._connection = spool, plan, connection
        self._sources: list[Source] = []
        self._note = ""

    def run(self, resuming: bool) -> None:
        # Slurm and a shutdown send it to everything, and what the job writes in its grace period must be uploaded too.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.umask(0o022)
        try:
            self._prepare_folders()
            if resuming:
                self._sources = [self._left_at(number) for number in range(len(self._plan.orders))]
            elif self._open() and not self._monitor():
                return
        except OSError as error:
            self._tell(failed=f"Its buckets cannot be kept in {self._plan.folder}: {error.strerror}.")
            if resuming or self._sources:
                return
        self._stage_out()
        self._clean_up()
        self._tell(drained=True)

    def _prepare_folders(self) -> None:
        if self._plan.kept and os.path.exists(self._spool.file(PLAN)):
            fcntl.flock(plan := os.open(self._spool.file(PLAN), os.O_RDONLY), fcntl.LOCK_EX)
            os.fsync(plan)
        os.makedirs(os.path.dirname(self._plan.folder), 0o711, exist_ok=True)
        for folder, mode in ((self._plan.folder, 0o711), (self._plan.private, 0o700)):
            os.makedirs(folder, mode, exist_ok=True)
        os.chdir(self._plan.private)

    def _left_at(self, number: int) -> Source:
        """Return the bucket that an earlier mounter left under that number."""
        return (Copied if os.path.exists(f"{number}.copied") else Mounted)(self._plan, number)

    def _open(self) -> bool:
        for number, bucket in enumerate(self._plan.orders):
            try:
                if bucket.copied or not self._mount(number):
                    self._copy(number)
            except Failed as error:
                self._tell(failed=f"Bucket {bucket.name} cannot be used: {error}.")
                return False
        self._tell(ready=True)
        return True

    def _mount(self, number: int) -> bool:
        self._sources.append(mounted := Mounted(self._plan, number))
        try:
            mounted.open()
        except NoFuse as reason:
            self._sources.pop().remove()
            self._tell(say=f"Bucket {mounted.bucket.name} is copied in and out, since it cannot be mounted: {reason}.")
            return False
        return True

    def _copy(self, number: int) -> None:
        self._tell(note=f"Bucket {self._plan.orders[number].name} is being copied in.")
        with open(f"{number}.copied", "w") as mark:
            os.fsync(mark.fileno())
        self._sources.append(Copied(self._plan, number))
        self._sources[-1].open()

    def _monitor(self) -> bool:
        """Monitor the buckets until the job is gone. Return False if the supervisor died instead."""
        monitored = list(self._sources)
        while not select.select([self._connection], [], [], _MONITOR_EVERY)[0]:
            for source in list(monitored):
                try:
                    source.monitor()
                except Failed as error:
                    monitored.remove(source)
                    self._tell(failed=f"Bucket {source.bucket.name} was lost: {error}.")
            self._report([source for source in self._sources if source.error])
        with suppress(ConnectionError):
            return bool(self._connection.recv(1))
        return False

    def _stage_out(self) -> None:
        left, pause, warned, began = self._sources, _FIRST_PAUSE, False, time.monotonic()
        while left := [source for source in left if not source.stage_out()]:
            self._report(left)
            if not warned and (warned := any(source.error for source in left)):
                self._tell(say=f"The job has ended, and its writes wait to be sent. {self._note}")
            stuck = all(source.error for source in left)
            time.sleep(_retry_pause(time.monotonic() - began) if stuck else pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        for source in self._sources:
            for remark in source.remarks:
                self._tell(say=remark)

    def _clean_up(self) -> None:
        for source in self._sources:
            source.remove()
        with suppress(OSError):
            for name in os.listdir(self._plan.private):
                os.unlink(os.path.join(self._plan.private, name))
            os.rmdir(self._plan.private)
            os.rmdir(self._plan.folder)
        with suppress(FileNotFoundError):
            os.unlink(self._spool.file(PLAN))

    def _report(self, sources: list[Source]) -> None:
        if (note := " ".join(map(_progress, sources))) != self._note:
            self._note = note
            self._tell(note=note)

    def _tell(self, **message: object) -> None:
        with suppress(OSError):
            self._connection.sendall(encode(message))


def _retry_pause(waited: float) -> float:
    """Return the pause before another try, which grows with the wait.

    A file that its store will never take is tried for ever, and each try may send all the others again.
    """
    return min(max(waited / 20, 0.5), _LONGEST_RETRY_PAUSE)


def _progress(source: Source) -> str:
    files = counted(source.unsent, "file") if source.unsent else "its writes"
    if source.error:
        return f"Bucket {source.bucket.name} is failing: {source.error}. Kept in {source.unsent_folder}: {files}."
    return f"Sending {files} from {source.unsent_folder} to bucket {source.bucket.name}."


if __name__ == "__main__":
    if left_over := BucketPlan.read(Spool(sys.argv[1])):
        Mounter(Spool(sys.argv[1]), left_over, socket.socket(fileno=0)).run(resuming=True)
