"""What one node has free, from now on.

The planner's inner loop asks one thing: does this need fit in what is free? So an amount of every resource is packed
into one integer, a 64-bit field each, and amounts add and subtract as integers do. A free amount also has the top bit
of each field set. Taking too much of any resource borrows that bit, so a single subtraction and a mask compare all
resources at once.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

_FIELD = 64


def pack(millicpus: int, memory: int, slots: Sequence[int] = ()) -> int:
    """Pack amounts into one integer. `slots` has a count for each kind of slot on the node."""
    packed = millicpus + (memory << _FIELD)
    if slots:
        packed += sum([count * one_slot(kind) for kind, count in enumerate(slots)])
    return packed


@cache
def one_slot(kind: int) -> int:
    return 1 << _FIELD * (2 + kind)


@cache
def _top_bits(kinds: int) -> int:
    top = 1 << _FIELD - 1
    return pack(top, top, [top] * kinds)


class Timeline:
    """A step function: `free[i]` is free from `times[i]` until the next time."""

    __slots__ = ("_kinds", "_top", "free", "times")

    def __init__(self, capacity: int, kinds: int, now: float, releases: dict[float, int]) -> None:
        """Build the timeline of what is free from now on.

        `releases` maps each time after `now` to the amount that running work gives back then.
        """
        self._kinds, self._top = kinds, _top_bits(kinds)
        ends = sorted(releases)
        free_now = self._top + capacity - sum(releases.values())
        self.times = [now, *ends]
        self.free = list(accumulate(map(releases.__getitem__, ends), initial=free_now))

    def fits(self, need: int, free: int) -> bool:
        return (free - need) & self._top == self._top

    def slots_at(self, time: float) -> list[int]:
        """Return how many slots of each kind are free at `time`."""
        free = self.free[bisect_right(self.times, time) - 1]
        return [(free // one_slot(kind)) % (1 << _FIELD - 1) for kind in range(self._kinds)]

    def has(self, need: int, start: float, end: float) -> bool:
        top, times = self._top, self.times
        steps = self.free[bisect_right(times, start) - 1 : bisect_left(times, end)]
        return all((free - need) & top == top for free in steps)

    def earliest(self, need: int, after: float, length: float) -> float:
        """Return the first time from `after` at which `need` is free for `length`. It must fit the empty node."""
        top, times, free = self._top, self.times, self.free
        start = after
        for step in range(bisect_right(times, after) - 1, len(times) - 1):
            if (free[step] - need) & top != top:
                start = times[step + 1]
            elif times[step + 1] >= start + length:
                break
        return start

    def take(self, need: int, start: float, end: float) -> None:
        first, last = self._step_at(start), self._step_at(end)
        self.free[first:last] = [free - need for free in self.free[first:last]]

    def _step_at(self, time: float) -> int:
        """Return the index of the step that begins at `time`, splitting a step if none does."""
        step = bisect_left(self.times, time)
        if step == len(self.times) or self.times[step] != time:
            self.times.insert(step, time)
            self.free.insert(step, self.free[step - 1])
        return step
