"""Bytes or inodes that the guard allocates ahead, to give up when a filesystem fills.

They are files with no name, so they go when the guard does, and are in no backup.
"""

import ctypes
import os
from contextlib import suppress

from rota.model.units import MIB
from rota.storage.space import Resource
from rota.supervisor.tree import libc

_PLENTY_OF_INODES = 800_000  # the margin of a filesystem with so many is more than a run can take between two polls


class Reserve:
    def __init__(self, folder: str, resource: Resource) -> None:
        self._folder, self._resource = folder, resource
        self._files: list[int] = []
        self.held = 0

    def most(self, total: int) -> int:
        """Return its full size on a filesystem of that size."""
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
