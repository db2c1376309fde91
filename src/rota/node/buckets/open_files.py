"""Finds the files of a copied bucket that a job has open for writing, or had open when it was killed.

Such a file may be half-written, and must not replace a good one in the store. Files are known by inode number, since
the job sees them under other paths. Two records lie in the plan's private folder:

    open        those open at the mounter's latest check, and its time
    unfinished  written once the job is gone: those that a signal caught open, each with the time of the signal
"""

from __future__ import annotations

import json
import os
import stat
import time
from contextlib import suppress
from typing import Any, Callable, Iterator

from rota.node.buckets.plans import BucketPlan
from rota.node.spool import Spool, boot_id

_OPEN, _UNFINISHED = "open", "unfinished"
_TO_DIE = 0.25  # a process that writes for longer than this after a signal has handled it
_WRITE_BACK = 60  # within which the kernel puts a file on the disk


def open_for_writing(plan: BucketPlan, *, mapped: bool = False) -> dict[int, bool]:
    """Return whether each such inode is only being appended to. `mapped` adds shared memory maps, which costs more."""
    device = os.stat(plan.folder).st_dev
    found: dict[int, bool] = {}
    for process in _processes_of(plan.owner.uid if plan.owner else os.geteuid()):
        for inode, appends in _descriptors(process, device):
            found[inode] = appends and found.get(inode, True)
        with suppress(OSError):
            found.update(dict.fromkeys(_shared_maps(process) if mapped else (), False))
    return found


def record_open(plan: BucketPlan) -> None:
    """Note the files that are being overwritten, in case the job or its node dies without warning."""
    began = time.time()
    record = {"boot": boot_id(), "at": began, "inodes": _overwritten(plan)}
    Spool(plan.private).swap(_OPEN, json.dumps(record).encode(), sync=False)


class Interruptions:
    """The supervisor's record of the files that were open for writing when it signalled the job."""

    def __init__(self, plan: BucketPlan) -> None:
        self._plan = plan
        self._caught: dict[int, float] = {}
        self._lately_open: dict[int, float] | None = None

    def before_signal(self) -> None:
        inodes, until = _overwritten(self._plan), time.time() + _TO_DIE
        self._caught.update(dict.fromkeys(inodes, until))
        if self._lately_open is None:
            self._lately_open = dict.fromkeys(_read(self._plan, _OPEN).get("inodes", ()), until)

    def conclude(self, succeeded: bool, sudden: bool) -> None:
        """Write the `unfinished` record.

        After a `sudden` death, such as for memory, the mounter's last check is all that is known.
        """
        self.before_signal()
        caught = {} if succeeded else {**((self._lately_open or {}) if sudden else {}), **self._caught}
        record = json.dumps({"caught": list(caught.items())}).encode()
        Spool(self._plan.private).swap(_UNFINISHED, record, sync=self._plan.kept)


def may_be_unfinished(plan: BucketPlan) -> Callable[[os.stat_result], bool]:
    """Return a function that says whether a file may be half-written. Use it once the job is gone."""
    if ended := _read(plan, _UNFINISHED):
        caught = dict(ended["caught"])
        return lambda file: bool(file.st_ctime <= caught.get(file.st_ino, 0))
    if not os.path.exists(path := f"{plan.private}/{_OPEN}"):  # an earlier release kept no records
        return lambda _: False
    last = _read(plan, _OPEN)
    inodes, rebooted = set(last.get("inodes", ())), plan.kept and last.get("boot") != boot_id()
    seen_at = last.get("at", os.stat(path).st_mtime) - (_WRITE_BACK if rebooted else 0)
    return lambda file: file.st_ino in inodes or file.st_ctime > seen_at


def _overwritten(plan: BucketPlan) -> list[int]:
    return [inode for inode, appends in open_for_writing(plan).items() if not appends]


def _read(plan: BucketPlan, name: str) -> dict[str, Any]:
    try:
        with open(f"{plan.private}/{name}") as file:
            return dict(json.load(file))
    except (FileNotFoundError, ValueError):
        return {}


def _processes_of(uid: int) -> Iterator[str]:
    for entry in os.scandir("/proc"):
        with suppress(OSError):
            if entry.name.isdigit() and entry.stat().st_uid == uid:
                yield entry.path


def _descriptors(process: str, device: int) -> Iterator[tuple[int, bool]]:
    with suppress(OSError):
        for number in os.listdir(f"{process}/fd"):
            link = f"{process}/fd/{number}"
            # The link's own mode says how the file was opened.
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR and (file := os.stat(link)).st_dev == device:
                    with open(f"{process}/fdinfo/{number}") as info:
                        flags = next(line for line in info if line.startswith("flags:"))
                    yield file.st_ino, bool(int(flags.split()[1], 8) & os.O_APPEND)


def _shared_maps(process: str) -> list[int]:
    with open(f"{process}/maps", "rb") as maps:
        return [int(fields[4]) for fields in map(bytes.split, maps) if fields[1][1::2] == b"ws"]
