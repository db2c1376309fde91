"""Measures the peak memory of a whole job or step. Page cache is left out, since the kernel can drop it."""

from __future__ import annotations

import resource
import time
from typing import Sequence

from rota.node import processes
from rota.node.isolation.cgroups import Cgroup

_BLOCK = 512  # the unit of ru_inblock and ru_oublock
_TOO_SMALL_TO_CORRECT = 16 << 20
_RECOUNT_AT_GROWTH, _RECOUNT_AFTER = 1.02, 30


class ProcessPeak:
    """The highest sampled sum over some processes, with each shared page counted once."""

    def __init__(self) -> None:
        self.value = 0
        self._resident, self._counted_at = 0, 0.0

    def sample(self, pids: Sequence[int], shared_memory: int = 0) -> None:
        """Update the peak.

        An exact count reads every page table, so it is made only when the quick one suggests a new peak.
        """
        resident, now = processes.resident_memory(pids) + shared_memory, time.monotonic()
        due = resident > self._resident * _RECOUNT_AT_GROWTH or now > self._counted_at + _RECOUNT_AFTER
        if resident > self.value and due:
            self._resident, self._counted_at = resident, now
            self.value = max(self.value, processes.private_memory(pids, shared_memory))

    def reaped(self, usage: resource.struct_rusage) -> None:
        """Include a reaped process. The kernel knows the peak of the largest single process, however brief."""
        self.value = max(self.value, usage.ru_maxrss * 1024)


class CgroupPeak:
    """A cgroup's peak, less its page cache.

    The kernel's own peak misses no burst, but includes the cache. Samples leave the cache out, but can miss a burst.
    So the result is the highest of three lower bounds: the samples, the kernel's peak less the most cache that there
    can have been, and the largest process less its mapped files.
    """

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._needed = self._cache = self._mapped = self._largest_process = self._disk_io = 0

    def sample(self) -> None:
        now = self._cgroup.memory_use()
        self._needed = max(self._needed, now.needed)
        self._cache = max(self._cache, now.total - now.needed)
        self._mapped = max(self._mapped, now.mapped)

    def reaped(self, usage: resource.struct_rusage) -> None:
        self._largest_process = max(self._largest_process, usage.ru_maxrss * 1024)
        self._disk_io += (usage.ru_inblock + usage.ru_oublock) * _BLOCK

    def finish(self) -> int:
        """Return the peak. Call it while the cgroup still exists."""
        peak = self._cgroup.peak_memory()
        if 0 < peak < _TOO_SMALL_TO_CORRECT:
            return peak
        self.sample()
        bound = max(self._needed, peak - max(self._cache, self._disk_io), self._largest_process - self._mapped)
        return min(bound, peak) if peak else bound
