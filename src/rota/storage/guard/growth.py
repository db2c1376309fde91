"""Measures how much of a filesystem's fall in free space each attempt has caused.

There are three kinds of evidence, of which the later are sought only if the earlier do not explain the fall:

1. the files in an attempt's own folders, and those that it has open;
2. how far free space falls while it runs and all others are paused;
3. its owner's new files anywhere else, if the attempt's counters show that it could have made them.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from rota.storage.guard.attempts import Attempt
from rota.storage.guard.files import LARGE, File, Filesystem
from rota.storage.guard.levels import Level, Reading
from rota.storage.space import Resource

_CLOCK_TICK = 0.01  # files' times come from a coarser clock
_TRIAL = 0.08  # seconds
_FILES_A_SYSTEM_SECOND = 1_000_000  # at most

SizeHistory = dict[int, list[tuple[float, int]]]  # of large files, by inode: times, and the size at each


@dataclass
class Growth:
    overall: float = 0  # since the filesystem had plenty of room
    recent: float = 0  # in the last stretch of the fall
    places: Counter[str] = field(default_factory=Counter)  # the overall growth, by folder


class Evidence:
    def __init__(self, level: Level, recently: Reading, attempts: Sequence[Attempt], history: SizeHistory) -> None:
        """`attempts` are newest first. `history` is added to, and makes the next measurement more exact."""
        self._level, self._attempts, self._history = level, attempts, history
        self._since, self._recently = level.roomy.at - _CLOCK_TICK, recently.at - _CLOCK_TICK
        self._left_recently = recently.left
        self._filesystem = Filesystem(level.path, min(self._since, self._recently))
        self._folders: list[str] = []  # in which processes were seen to work
        self._capacities: dict[Attempt, float] = {}
        self.growth: defaultdict[Attempt, Growth] = defaultdict(Growth)

    @property
    def explains_fall(self) -> bool:
        fall = self._left_recently - self._level.latest.left
        return sum(each.recent for each in self.growth.values()) >= fall / 2

    def add_own_files(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        for attempt in sorted(self._attempts, key=lambda each: bool(each.ended_at)):
            if (left := until - time.monotonic()) < 0 and attempt.ended_at:
                return
            for name, folder in attempt.started.own:
                for file in self._filesystem.files_in(folder, left / 4):
                    self._add(attempt, file, name)
            for pid in attempt.pids():
                with suppress(OSError):
                    self._folders.append(os.readlink(f"/proc/{pid}/cwd"))
                for file, folder in self._filesystem.files_open_in(pid):
                    self._folders.insert(0, folder)
                    if self._could_have_made(attempt, file):
                        self._add(attempt, file, folder)

    def add_trial_runs(self, paused: Sequence[Attempt]) -> None:
        """Find by bisection an attempt that makes free space fall. Those given must be paused, and are left so."""
        least = self._level.margin / 2000
        if not paused or self._fall_while([]) > least:  # something outside Rota is writing
            return
        while len(paused) > 1:
            half = paused[: len(paused) // 2]
            falls = self._fall_while(half), self._fall_while(rest := paused[len(half) :])
            if max(falls) <= least:
                return
            paused = half if falls[0] >= falls[1] else rest
        (attempt,), growth = paused, self.growth[paused[0]]
        if (fall := min(self._fall_while(paused), self._fall_while(paused))) <= least:
            return
        level, now = self._level, time.time()
        level.read()

        def at_that_rate(since: float, left_then: int) -> float:
            return min(fall / _TRIAL * (now - max(since, attempt.started.at)), left_then - level.latest.left)

        others = sum(each.overall for each in self.growth.values()) - growth.overall
        growth.overall = max(growth.overall, at_that_rate(level.roomy.at, level.roomy.left - int(others)))
        growth.recent = max(growth.recent, at_that_rate(self._recently, self._left_recently))

    def add_other_files(self, seconds: float) -> None:
        named = (folder for attempt in self._attempts for folder in attempt.started.shared)
        folders = [each for each in dict.fromkeys([*self._folders, *named, "/tmp", "/var/tmp"]) if each != "/"]
        folders = self._filesystem.reachable(folders)
        until = time.monotonic() + seconds
        by_owner = defaultdict(list)
        for attempt in sorted(self._attempts, key=lambda each: -self.growth[each].recent):
            by_owner[attempt.uid].append(attempt)
        for folder in (*folders, self._filesystem.top):
            if (left := until - time.monotonic()) < 0:
                return
            for file in self._filesystem.files_in(folder, left if folder is self._filesystem.top else left / 3):
                if maker := next((each for each in by_owner[file.uid] if self._could_have_made(each, file)), None):
                    self._add(maker, file, folder)

    def _fall_while(self, running: Sequence[Attempt]) -> float:
        """Return how far free space falls in a trial's time while only those run. A steep fall is cut short."""
        before, start = self._level.free_now(), time.monotonic()
        for attempt in running:
            attempt.resume()
        while time.monotonic() - start < _TRIAL and before - self._level.free_now() < self._level.margin / 32:
            time.sleep(0.001)
        for attempt in running:
            attempt.pause()
        fall, took = before - self._level.free_now(), time.monotonic() - start
        time.sleep(0.005)  # for writes that were under way
        return fall * _TRIAL / took

    def _could_have_made(self, attempt: Attempt, file: File) -> bool:
        if not attempt.started.at - _CLOCK_TICK <= file.changed_at <= (attempt.ended_at or file.changed_at):
            return False
        if attempt.ended_at or file.preallocated:
            return True
        if attempt not in self._capacities:
            by_bytes = self._level.resource is Resource.BYTES
            capacity = attempt.bytes_written() if by_bytes else attempt.system_seconds() * _FILES_A_SYSTEM_SECOND
            self._capacities[attempt] = capacity
        # A small file takes a whole block, so it can be much larger than what was written to it.
        allowed = self._capacities[attempt] * (2 if file.size >= LARGE else 64)
        return self.growth[attempt].overall + self._gain(file, self._since) <= allowed

    def _add(self, attempt: Attempt, file: File, place: str) -> None:
        growth, gain = self.growth[attempt], self._gain(file, self._since)
        growth.overall += gain
        growth.recent += self._gain(file, self._recently)
        growth.places[place] += round(gain)
        if file.size >= LARGE:
            self._history.setdefault(file.inode, []).append((time.time(), file.size))

    def _gain(self, file: File, since: float) -> float:
        """Estimate how much a file has gained, taking it to have grown evenly between the sizes that are known."""
        if file.born_at >= since:
            return 1 if self._level.resource is Resource.INODES else file.size
        if self._level.resource is Resource.INODES or file.changed_at < since:
            return 0
        known = (each for each in self._history.get(file.inode, ()) if file.born_at < each[0] < file.changed_at)
        for (start, first), (end, last) in pairwise([(file.born_at, 0), *known, (file.changed_at, file.size)]):
            if start < since <= end:
                return max(file.size - first - (last - first) * (since - start) / (end - start), 0)
        return 0
