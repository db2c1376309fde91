"""Follows the free bytes or inodes of one filesystem, keeps a reserve of them, and says when the guard must act."""

import ctypes
import os
import time
from contextlib import suppress
from typing import NamedTuple

from rota.model.sizes import RESERVE
from rota.model.units import GIB, MIB
from rota.node.processes import libc
from rota.storage.space import Resource, margin, space

_PLENTY_OF_INODES = 800_000  # the margin of a filesystem with so many is more than a run can take between two polls
# The most that runs are taken to use in a second. Only fallocate is faster, and the reserve is for that.
_FASTEST = {Resource.BYTES: 4 * GIB, Resource.INODES: 300_000}
# The reserve is given up altogether before less than this is free, since the server then refuses new runs.
_WORKING_ROOM = {Resource.BYTES: RESERVE * 3 // 2, Resource.INODES: 100}


class Reserve:
    """Bytes or inodes that the guard allocates ahead, to give up when a filesystem fills.

    They are files with no name, so they go when the guard does, and are in no backup.
    """

    def __init__(self, folder: str, resource: Resource) -> None:
        self._folder, self._resource = folder, resource
        self._files: list[int] = []
        self.held = 0

    def most(self, total: int) -> int:
        """Return the reserve's full size on a filesystem of `total` bytes or inodes."""
        if self._resource is Resource.INODES:
            return min(total // 16, 900) if total < _PLENTY_OF_INODES else 0  # each takes a descriptor
        return min(total // 5, 256 * MIB if os.geteuid() == 0 else 32 * MIB)

    def resize(self, wanted: int) -> None:
        """Hold that much, or as near to it as the filesystem allows."""
        with suppress(OSError):
            if self._resource is Resource.INODES:
                self._hold_inodes(wanted)
            elif wanted != self.held:
                self._hold_bytes(wanted)

    def _hold_inodes(self, count: int) -> None:
        while self.held > count:
            self.held -= 1
            os.close(self._files.pop())
        while self.held < count:
            self._add_file()
            self.held += 1

    def _hold_bytes(self, size: int) -> None:
        if not self._files:
            self._add_file()
        (file,) = self._files
        if size < self.held:
            os.ftruncate(file, size)
        else:  # posix_fallocate would write every block, on a filesystem that cannot preallocate
            libc.fallocate(file, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        self.held = min(os.fstat(file).st_blocks * 512, size)

    def _add_file(self) -> None:
        self._files.append(os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, 0o600))


class Reading(NamedTuple):
    at: float
    left: int  # free, with the reserve counted in


class Level:
    """The free bytes or inodes of one filesystem. The guard acts when `free` falls below `floor`.

    The floor starts at the margin. After each time that the guard has acted, it is half of what is then free.
    """

    def __init__(self, path: str, resource: Resource) -> None:
        self.path, self.resource = path, resource
        self.reserve = Reserve(path, resource)
        self._total, self.free = space(path, resource)
        self.margin = margin(self._total, resource)
        self.latest = Reading(time.time(), self.free)
        self.roomy = self.latest  # the last reading with plenty of room, or after much had been freed
        self._lowest = self.free  # since then
        self.plan()

    @property
    def comfortable(self) -> int:
        """The amount left at which nobody is kept from starting work."""
        return self.reserve.most(self._total) + 2 * self.margin

    @property
    def too_much(self) -> int:
        """The amount of recent growth at which one person is taking what others need."""
        return max(self.latest.left // 3, self.margin // 8)

    @property
    def seconds_to_floor(self) -> float:
        """The least time in which runs could bring the free space down to the floor."""
        return (self.free - self.floor) / _FASTEST[self.resource] if self.floor else float("inf")

    def free_now(self) -> int:
        return space(self.path, self.resource).free

    def read(self) -> None:
        before, now = self.latest, time.time()
        self.free = self.free_now()
        self.latest = Reading(now, left := self.free + self.reserve.held)
        rate = (before.left - left) / max(now - before.at, 0.001)
        self._lowest = min(self._lowest, left)
        if left >= self._planned_for + self.margin // 4:
            self.plan()
        if rate > _FASTEST[self.resource]:  # an fallocate is under way, whose file has the time at which it began
            return
        if left >= min(self.comfortable, self._lowest) + self.margin:
            self.roomy, self._lowest, self.warn_below = self.latest, left, self.floor * 7 // 4
        if self.free > self.warn_below + self.floor // 4:
            self.above_warning = self.latest
        if self.free > self.floor * 5 // 4:
            self.above_floor = self.latest

    def plan(self, *, strict: bool = False) -> None:
        """Size the reserve and the floor for what is left now. A `strict` floor is close under what is free."""
        self._total, free = space(self.path, self.resource)
        self.margin = margin(self._total, self.resource)
        left = self._planned_for = free + self.reserve.held
        wanted = min(self.reserve.most(self._total), left // 3, left - _WORKING_ROOM[self.resource])
        self.reserve.resize(max(wanted, 0))
        self.free = left - self.reserve.held
        floor = max(min(self.margin, self.free // 2), self.free - self.margin // 4 if strict else 0)
        self.floor = floor if self.free > self.margin // 16 else 0
        self.warn_below = 0 if strict else self.floor * 7 // 4
        # The last readings that were clearly above the floor, and above the level for a warning.
        self.latest = self.above_floor = self.above_warning = Reading(time.time(), left)
