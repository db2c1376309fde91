"""Which step the kernel killed for memory. It counts kills only for the whole job, so this goes by when they came."""

from __future__ import annotations

from typing import Callable

from rota.supervisor.cgroups import Cgroup


class Kills:
    """`tell` is given a step's id and its number of kills."""

    def __init__(self, cgroup: Cgroup, tell: Callable[[int, int], None]) -> None:
        self._cgroup, self._tell = cgroup, tell
        self._before: dict[int, int] = {}  # for each running step, the count that is none of its doing
        self._of_steps = 0

    @property
    def outside_steps(self) -> int:
        return self._cgroup.oom_kills() - self._of_steps

    def begin(self, step: int) -> None:
        self._before[step] = self._cgroup.oom_kills()

    def end(self, step: int, failed: bool) -> bool:
        """Whether it ran out of memory. Kills belong to the first step to fail after them."""
        before = self._before.pop(step)
        if not failed or (now := self._cgroup.oom_kills()) <= before:
            return False
        self._before = dict.fromkeys(self._before, now)
        self._of_steps += now - before
        self._tell(step, now - before)
        return True
