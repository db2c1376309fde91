"""Measures how much of a filesystem's fall in free space each attempt has caused, and decides which are responsible.

There are three kinds of evidence, of which the later are sought only if the earlier do not explain the fall:

1. the files in an attempt's own folders, and those that it has open;
2. how far free space falls while it runs and all others are paused;
3. its owner's new files anywhere else, if the attempt's counters show that it could have made them.
"""

import ctypes
import errno
import os
import stat
import struct
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rota.model.units import MIB
from rota.node import processes
from rota.node.folders import mount_id, walk
from rota.storage.guard.attempts import Attempt
from rota.storage.guard.levels import Level, Reading
from rota.storage.space import Resource

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX = struct.Struct("I76xqI164x")  # the mask, and the time of birth
LARGE = MIB
_TIME_TO_OPEN, _MOST_STALLED = 0.2, 256
_CLOCK_TICK = 0.01  # files' times come from a coarser clock
_TRIAL = 0.08  # seconds
_FILES_A_SYSTEM_SECOND = 1_000_000  # at most

SizeHistory = dict[int, list[tuple[float, int]]]  # of large files, by inode: times, and the size at each

_opening: set[str] = set()  # the folders that a thread is still trying to open


class File(NamedTuple):
    inode: int
    uid: int
    size: int  # as allocated
    born_at: float  # the same as `changed_at`, where the filesystem does not say
    changed_at: float
    preallocated: bool  # it is large, and has blocks but no data


class _Mount(NamedTuple):
    device: bytes
    point: str
    kind: bytes


class Filesystem:
    """Finds the files that have lately changed on one filesystem, in folders and among processes' open files.

    A mount is identified by its id, so nothing here touches a filesystem that may have stalled, such as a bucket's.
    """

    def __init__(self, path: str, since: float) -> None:
        """Search the filesystem that holds `path`. Each file that has changed after `since` is yielded only once."""
        self._since, self._seen = since, set[int]()
        self._mounts, self._blocks = _mounts(os.getpid()), os.statvfs(path).f_blocks
        handle = os.open(path, os.O_PATH)
        try:
            self._device, self.top, _ = self._mounts.get(mount_id(handle), _Mount(b"", path, b""))
        finally:
            os.close(handle)

    def reachable(self, folders: Sequence[str]) -> list[str]:
        """Return the folders that are on this filesystem and open promptly.

        A user's path may lead through a stalled mount, where no signal ends the wait. So each is tried in a thread.
        """
        until, found, threads = time.monotonic() + _TIME_TO_OPEN, set[str](), []

        def try_to_open(folder: str) -> None:
            if (handle := self._open(folder)) is not None:
                os.close(handle)
                found.add(folder)
            _opening.discard(folder)

        for folder in folders:
            if folder not in _opening and len(_opening) < _MOST_STALLED and time.monotonic() < until:
                _opening.add(folder)
                threads.append(threading.Thread(target=try_to_open, args=[folder], daemon=True))
                threads[-1].start()
        for thread in threads:
            thread.join(until - time.monotonic())
        return [folder for folder in folders if folder in found]

    def files_in(self, folder: str, seconds: float) -> Iterator[File]:
        """Yield the changed files that are found in a folder within that time.

        There are none if the folder is on another filesystem.
        """
        until = time.monotonic() + seconds
        if (handle := self._open(folder)) is None:
            return
        try:
            with closing(walk(f"/proc/self/fd/{handle}/.")) as entries:
                for entry in entries:
                    yield from self._file(entry.name, entry.folder)
                    if time.monotonic() > until:
                        return
        finally:
            os.close(handle)

    def files_open_in(self, pid: int) -> Iterator[tuple[File, str]]:
        """Yield the changed files that a process has open for writing, deleted or not, each with its folder."""
        mounts = None
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError, KeyError):
                    if not (target := os.readlink(link := f"/proc/{pid}/fd/{fd}")).startswith("/"):
                        continue
                    words = processes.read(pid, f"fdinfo/{fd}").split()
                    about = dict(zip(words[:6:2], words[1:6:2], strict=False))
                    mounts = mounts or self._mounts | _mounts(pid)
                    if int(about[b"flags:"], 8) & os.O_ACCMODE and self._holds(mounts[int(about[b"mnt_id:"])], link):
                        yield from ((file, os.path.dirname(target)) for file in self._file(link, None))

    def _open(self, folder: str) -> int | None:
        """Return a descriptor of a folder, if it is on this filesystem."""
        try:
            handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        except (OSError, ValueError):
            return None
        with suppress(OSError, KeyError):
            if self._mounts[mount_id(handle)].device == self._device:
                return handle
        os.close(handle)
        return None

    def _holds(self, mount: _Mount, path: str) -> bool:
        """Return whether a mount writes to this filesystem.

        A container's own files are on an overlay, which has the size of the filesystem that takes its writes.
        """
        return mount.device == self._device or (mount.kind == b"overlay" and os.statvfs(path).f_blocks == self._blocks)

    def _file(self, name: str, folder: int | None) -> Iterator[File]:
        """Yield a file if it has changed and is not yet seen.

        With no folder, the name is a link in /proc, which is followed.
        """
        try:
            found = os.stat(name, dir_fd=folder, follow_symlinks=folder is None)
        except OSError:
            return
        if found.st_ctime >= self._since and found.st_ino not in self._seen:
            self._seen.add(found.st_ino)
            size = found.st_blocks * 512
            preallocated = size >= LARGE and stat.S_ISREG(found.st_mode) and not _has_data(name, folder)
            born_at = _born_at(name, folder) or found.st_ctime
            yield File(found.st_ino, found.st_uid, size, born_at, found.st_ctime, preallocated)


def _mounts(pid: int) -> dict[int, _Mount]:
    rows = (line.split() for line in processes.read(pid, "mountinfo").splitlines())
    return {int(row[0]): _Mount(row[2], os.fsdecode(row[4]), row[row.index(b"-", 6) + 1]) for row in rows}


def _born_at(name: str, folder: int | None) -> float | None:
    answer = ctypes.create_string_buffer(_STATX.size)
    start, flags = (_AT_FDCWD, 0) if folder is None else (folder, _AT_SYMLINK_NOFOLLOW)
    processes.libc.statx(start, os.fsencode(name), flags, _STATX_BTIME, answer)
    mask, seconds, nanoseconds = _STATX.unpack(answer.raw)
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME else None


def _has_data(name: str, folder: int | None) -> bool:
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if folder is None else os.O_NOFOLLOW)
    try:
        with open(os.open(name, flags, dir_fd=folder), "rb", buffering=0) as file:
            file.seek(0, os.SEEK_DATA)
    except OSError as error:
        return error.errno != errno.ENXIO
    return True


@dataclass
class Growth:
    """How many bytes or inodes one attempt has taken."""

    overall: float = 0  # since the filesystem had plenty of room
    recent: float = 0  # in the last stretch of the fall
    places: Counter[str] = field(default_factory=Counter)  # the overall growth, by folder


class Evidence:
    """One search for who is filling a filesystem. Each `add_` method gathers one kind of evidence into `growth`."""

    def __init__(self, level: Level, recently: Reading, attempts: Sequence[Attempt], history: SizeHistory) -> None:
        """Set up one measurement of the attempts' growth.

        `attempts` are newest first. `history` is added to, and makes the next measurement more exact.
        """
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


def responsible(growth: Mapping[Attempt, Growth], too_much: float) -> list[Attempt]:
    """Return the large writers of each person who has taken `too_much` and is one of those who are taking most now.

    A person's attempts are added up, so that many small tasks count as one flood. Nobody is picked for a small write
    that happens to cross the floor, nor for files that were there before the latest fall.
    """
    overall, recent, largest = (defaultdict[int, float](float) for _ in range(3))
    for attempt, each in growth.items():
        overall[attempt.uid] += each.overall
        recent[attempt.uid] += each.recent
        largest[attempt.uid] = max(largest[attempt.uid], each.overall)
    fastest = max(recent.values(), default=0)
    people = {uid for uid in overall if overall[uid] >= too_much and recent[uid] >= max(fastest / 2, too_much / 64)}
    return [it for it, each in growth.items() if it.uid in people and each.overall >= largest[it.uid] / 8]
