"""What one node has free, from now on.

The planner's inner loop asks one thing: does this need fit in that much room? So an amount of every
resource is packed into one integer, a 64-bit field each, and amounts add and subtract as integers do.
Room also has the top bit of each field set. Taking too much of any resource borrows that bit, so a
single subtraction and a mask compare all resources at once.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

_FIELD = 64


def pack(millicpus: int, memory: int, slots: Sequence[int] = ()) -> int:
    """`slots` has a count for each kind of slot on the node."""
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
    """A step function: `room[i]` is free from `times[i]` until the next time."""

    __slots__ = ("_kinds", "_top", "room", "times")

    def __init__(self, capacity: int, kinds: int, now: float, releases: dict[float, int]) -> None:
        """`releases` has what running work gives back, by the time after `now` at which it does."""
        self._kinds, self._top = kinds, _top_bits(kinds)
        ends = sorted(releases)
        free = self._top + capacity - sum(releases.values())
        self.times = [now, *ends]
        self.room = list(accumulate(map(releases.__getitem__, ends), initial=free))

    def fits(self, need: int, room: int) -> bool:
        return (room - need) & self._top == self._top

    def slots_at(self, time: float) -> list[int]:
        """How many of each kind are free then."""
        room = self.room[bisect_right(self.times, time) - 1]
        return [(room // one_slot(kind)) % (1 << _FIELD - 1) for kind in range(self._kinds)]

    def has(self, need: int, start: float, end: float) -> bool:
        top, times = self._top, self.times
        steps = self.room[bisect_right(times, start) - 1 : bisect_left(times, end)]
        return all((room - need) & top == top for room in steps)

    def earliest(self, need: int, after: float, length: float) -> float:
        """The first time from `after` at which `need` is free for `length`. It must fit the empty node."""
        top, times, room = self._top, self.times, self.room
        start = after
        for step in range(bisect_right(times, after) - 1, len(times) - 1):
            if (room[step] - need) & top != top:
                start = times[step + 1]
            elif times[step + 1] >= start + length:
                break
        return start

    def take(self, need: int, start: float, end: float) -> None:
        first, last = self._step_at(start), self._step_at(end)
        self.room[first:last] = [room - need for room in self.room[first:last]]

    def _step_at(self, time: float) -> int:
        step = bisect_left(self.times, time)
        if step == len(self.times) or self.times[step] != time:
            self.times.insert(step, time)
            self.room.insert(step, self.room[step - 1])
        return step
