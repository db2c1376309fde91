"""The guard's decisions: whom to warn, pause, kill and ban, and when to poll again."""

import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from rota.storage.guard.attempts import Attempt
from rota.storage.guard.growth import Evidence, Growth, SizeHistory, responsible
from rota.storage.guard.levels import Level, Reading
from rota.storage.guard.messages import HOW_TO_FREE_SPACE, Ban, State
from rota.storage.space import Resource

_SHORTEST_POLL, _LONGEST_POLL, _IDLE_POLL = 0.005, 0.25, 5
_TIME_TO_LOOK = 0.2
_SEARCH = 0.4  # seconds, for each kind of file
_LONGEST_PAUSE = 10  # seconds, after which a search is given up
_TIME_TO_FREE_SPACE = 3  # between pausing an attempt and killing it
_MOST_ENDED = 5000


class _Stop(NamedTuple):
    attempt: Attempt
    why: str
    due: float  # by the monotonic clock


class Watch:
    """Watches the free space under some folders, and warns, stops and bans those who fill it."""

    def __init__(self, folders: Sequence[str], earlier: State, save: Callable[[State], None]) -> None:
        """Set up the watch.

        `save` stores a state for the next guard, in case this one dies.
        """
        self._save = save
        by_device = {os.stat(folder).st_dev: folder for folder in reversed(folders) if os.path.isdir(folder)}
        self._levels = {(path, kind): Level(path, kind) for path in by_device.values() for kind in Resource}
        self._histories: defaultdict[Level, SizeHistory] = defaultdict(dict)
        self.live: dict[str, Attempt] = {}
        self._ended: deque[Attempt] = deque(maxlen=_MOST_ENDED)  # their files may be what fills it
        self._warned: dict[str, tuple[Level, str]] = {}
        self._stops: dict[str, _Stop] = {}
        self._left_paused = dict(earlier.stopping)
        self._bans = {(ban.uid, level): ban.needed for ban in earlier.bans if (level := self._levels.get(ban[1:3]))}

    @property
    def state(self) -> State:
        return State(
            os.getpid(),
            {attempt: text for attempt, (_, text) in self._warned.items()},
            {attempt: stop.why for attempt, stop in self._stops.items()},
            [Ban(uid, it.path, it.resource, needed, it.reserve.held) for (uid, it), needed in self._bans.items()],
            sum(level.reserve.held for level in self._levels.values() if level.resource is Resource.BYTES),
        )

    @property
    def seconds_to_next_poll(self) -> float:
        if not self.live:
            return _IDLE_POLL
        return max(min(_LONGEST_POLL, *(level.seconds_to_floor for level in self._levels.values())), _SHORTEST_POLL)

    def add(self, attempt: Attempt) -> None:
        self.live[attempt.id] = attempt
        if why := self._left_paused.pop(attempt.id, None):
            attempt.kill(why)

    def end(self, attempt_id: str) -> None:
        if attempt := self.live.pop(attempt_id, None):
            attempt.ended_at = time.time()
            self._ended.append(attempt)
        self._warned.pop(attempt_id, None)
        self._stops.pop(attempt_id, None)

    def poll(self) -> None:
        for level in self._levels.values():
            level.read()
            if level.free < level.floor:
                self._intervene(level)
            elif level.free < level.warn_below:
                self._warn(level)
            elif level.latest.left >= level.comfortable:
                self._warned = {attempt: each for attempt, each in self._warned.items() if each[0] is not level}
                self._histories.pop(level, None)
        self._bans = {key: needed for key, needed in self._bans.items() if key[1].latest.left < needed}
        for attempt_id, stop in list(self._stops.items()):
            if all(uid != stop.attempt.uid for uid, _ in self._bans):
                del self._stops[attempt_id]
                stop.attempt.tell("The disk has room again, so this run goes on.")
                stop.attempt.resume()
            elif stop.due <= time.monotonic():
                del self._stops[attempt_id]
                stop.attempt.kill(stop.why)

    def finish(self) -> None:
        """Kill the attempts that are paused, since nothing else would end them."""
        while self._stops:
            stop = self._stops.popitem()[1]
            stop.attempt.kill(stop.why)

    def _evidence(self, level: Level, recently: Reading) -> Evidence:
        ended = (each for each in self._ended if (each.ended_at or 0) >= level.roomy.at)
        attempts = sorted([*self.live.values(), *ended], key=lambda each: -each.started.at)
        return Evidence(level, recently, attempts, self._histories[level])

    def _warn(self, level: Level) -> None:
        level.warn_below = level.free - level.floor // 4
        since, now = level.above_warning, level.latest
        if (since.left - now.left) * _TIME_TO_LOOK > (level.free - level.floor) * (now.at - since.at):
            return  # at this rate it would pass the floor while the guard is looking
        evidence = self._evidence(level, since)
        evidence.add_own_files(_TIME_TO_LOOK)
        for attempt in responsible(evidence.growth, level.too_much / 2):
            if attempt.id in self.live and attempt.id not in self._warned:
                text = f"{_finding(level, evidence.growth[attempt])} It will be stopped if it goes on writing there."
                self._warned[attempt.id] = level, text
                attempt.tell(f"Warning: {text} {HOW_TO_FREE_SPACE}")

    def _intervene(self, level: Level) -> None:
        """Pause every attempt while finding those that are responsible. Only those stay paused."""
        paused = list(reversed(self.live.values()))
        with self._pausing(paused) as overdue:
            try:
                _wait_until_steady(level)
                level.read()
                left = level.latest.left
                culprits = self._find_culprits(level, [each for each in paused if each.id not in self._stops])
                if overdue.is_set():  # all were running again, so one may have been blamed for another's writes
                    culprits = {}
                for attempt, growth in culprits.items():
                    self._schedule_stop(attempt, _finding(level, growth), growth)
            finally:
                # Someone who has filled it once must not take the rest with their other runs.
                at_fault = {uid for uid, _ in self._bans} | {stop.attempt.uid for stop in self._stops.values()}
                level.plan(strict=any(each.uid in at_fault and each.id not in self._stops for each in paused))
        left = min(left, level.latest.left)  # what was freed during the search counts toward lifting the ban
        for uid in {attempt.uid for attempt in culprits}:
            taken = sum(growth.overall for attempt, growth in culprits.items() if attempt.uid == uid)
            needed = min(level.comfortable, left + int(taken) // 2)
            self._bans[uid, level] = max(needed, left + 1, self._bans.get((uid, level), 0))

    @contextmanager
    def _pausing(self, attempts: Sequence[Attempt]) -> Iterator[threading.Event]:
        """Pause attempts, and then resume those that are not to be stopped.

        If the block takes too long, a thread resumes them and sets the event. If the guard dies, the next one does.
        """
        done, overdue = threading.Event(), threading.Event()

        def resume() -> None:
            for attempt in attempts:
                if attempt.id not in self._stops:
                    attempt.resume()

        def resume_when_overdue() -> None:
            while not done.wait(_LONGEST_PAUSE):
                overdue.set()
                resume()

        self._save(replace(self.state, paused={each.id: [] for each in attempts}))
        threading.Thread(target=resume_when_overdue, daemon=True).start()
        try:
            for attempt in attempts:
                attempt.pause()
            self._save(replace(self.state, paused={each.id: each.suspended for each in attempts}))
            yield overdue
        finally:
            done.set()
            resume()

    def _find_culprits(self, level: Level, suspects: Sequence[Attempt]) -> dict[Attempt, Growth]:
        evidence = self._evidence(level, level.above_floor)
        evidence.add_own_files(_SEARCH)
        if not evidence.explains_fall:
            evidence.add_trial_runs(suspects)
        if not (evidence.explains_fall and responsible(evidence.growth, level.too_much)):
            evidence.add_other_files(_SEARCH)
        return {attempt: evidence.growth[attempt] for attempt in responsible(evidence.growth, level.too_much)}

    def _schedule_stop(self, attempt: Attempt, finding: str, growth: Growth) -> None:
        if attempt.id in self.live and attempt.id not in self._stops:
            self._stops[attempt.id] = _Stop(
                attempt, f"{finding} {HOW_TO_FREE_SPACE}", time.monotonic() + _TIME_TO_FREE_SPACE
            )
            place = "".join(f" Most is in {name}." for name, _ in growth.places.most_common(1))
            attempt.tell(f"Warning: {finding}{place} It is paused, and will be stopped. {HOW_TO_FREE_SPACE}")


def _finding(level: Level, growth: Growth) -> str:
    """Return a sentence on how much a run took. Others can read a run's reason, so it names no folder."""
    say, state = level.resource.say, "nearly full" if level.resource is Resource.BYTES else "nearly out of inodes"
    return f"The server's disk is {state} ({say(level.free)} free), and this run took at least {say(growth.overall)}."


def _wait_until_steady(level: Level) -> None:
    """Wait briefly for free space to stop falling.

    An fallocate that is under way cannot be paused, and must end before it is measured or the reserve is freed.
    """
    for _ in range(50):
        before = level.free_now()
        time.sleep(0.01)
        if before - level.free_now() < level.margin / 32:
            return
