"""Keeps each run's history of resource use, from its supervisor's counters and its GPUs' readings."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import NamedTuple

from rota.model.nodes import Reading
from rota.model.runs import AttemptId, Run
from rota.model.samples import Counters, Sample
from rota.server.attempts.service import Attempts
from rota.server.core.live import LiveRuns
from rota.server.runs.output.policy import sample_of, with_sample

_FOLDER = "samples"
_STALE = 120  # an older reading says nothing of the present
_SAVE_EVERY = 300
_SHORTEST = 0.1
_MOST_POLLS = 100  # between two samples; a supervisor of an earlier release gives none


def history_file(home: Path, run_id: int) -> Path:
    return home / _FOLDER / str(run_id // 1000) / f"{run_id}.json"


class Observation(NamedTuple):
    """One report of a run's resource use, as observers are given it."""

    run: Run
    counters: Counters
    readings: list[Reading]  # of its slots, since the last one; a blank for a slot that gave none


@dataclass
class _Track:
    history: list[Sample]
    saved_at: float
    counters: Counters | None = None
    polls: list[Sequence[Reading]] = field(default_factory=list)  # since the last sample
    poll: Sequence[Reading] = ()  # the latest
    polled_at: float = 0


class Samples:
    """Keeps each history in a file beside the database, since losing its last minutes to a crash does no harm."""

    def __init__(self, home: Path, live: LiveRuns, attempts: Attempts) -> None:
        self._home, self.folder = home, home / _FOLDER
        self._tracks: dict[AttemptId, _Track] = {}
        self._observers: list[Callable[[Observation], None]] = []
        live.observe(self._on_change)
        attempts.on_counters.append(self._on_counters)
        attempts.on_readings.append(self._on_readings)

    def observe(self, observer: Callable[[Observation], None]) -> None:
        self._observers.append(observer)

    def of(self, run: Run) -> list[Sample]:
        """Return a run's samples over all its attempts, oldest first."""
        track = self._tracks.get(run.attempt.id) if run.attempt else None
        return track.history if track else self._load(run)

    def latest(self) -> dict[int, Sample]:
        """Return the latest sample of each run that holds an instance, by run id."""
        tracks = self._tracks.items()
        return {attempt.run: track.history[-1] for attempt, track in tracks if track.counters and track.history}

    def _on_readings(self, run: Run, readings: Sequence[Reading]) -> None:
        track = self._track(run)
        track.poll, track.polled_at = readings, time.time()
        track.polls = [*track.polls, readings][-_MOST_POLLS:]

    def _on_counters(self, run: Run, counters: Counters) -> None:
        track, now = self._track(run), time.time()
        before = track.counters or Counters()
        if counters.seconds < before.seconds + _SHORTEST:
            return
        polls = track.polls or ([track.poll] if now - track.polled_at < _STALE else [])
        if track.counters or counters.seconds < _STALE:  # or else an earlier server heard its beginning
            track.history = with_sample(track.history, sample_of(before, counters, polls, now))
        track.counters, track.polls = counters, []
        if now - track.saved_at > _SAVE_EVERY:
            self._save(run, track)
        readings = [reading for poll in polls for reading in poll] or [Reading()] * run.grant.shape.gpus.count
        for observer in self._observers:
            observer(Observation(run, counters, readings))

    def _track(self, run: Run) -> _Track:
        attempt = run.attempts[-1].id
        if attempt not in self._tracks:
            self._tracks[attempt] = _Track(self._load(run), time.time())
        return self._tracks[attempt]

    def _on_change(self, before: Run | None, run: Run) -> None:
        if before and before.attempt and not run.attempt and (track := self._tracks.pop(before.attempt.id, None)):
            self._save(run, track)

    def _save(self, run: Run, track: _Track) -> None:
        track.saved_at, path = time.time(), history_file(self._home, run.id)
        with suppress(OSError):
            if track.history:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(list(map(astuple, track.history))))

    def _load(self, run: Run) -> list[Sample]:
        try:
            samples = [Sample(*row) for row in json.loads(history_file(self._home, run.id).read_bytes())]
        except (OSError, ValueError, TypeError):
            return []
        # Those from before the run are of another, which had the same id in an earlier database.
        return [each for each in samples if each.at > run.submitted_at]
