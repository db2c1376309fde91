"""Adds up, for each attempt, the time for which its GPUs were held but doing nothing."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from rota.control.live import LiveRuns
from rota.model.nodes import Reading
from rota.model.runs import Attempt, AttemptId

_LONGEST_GAP = 120  # one reading does not speak for longer than this
_SAVE_EVERY = 300  # idle seconds; a crash of the server forgets at most this many


class Idleness:
    def __init__(self, live: LiveRuns) -> None:
        self._live = live
        self._counts: dict[AttemptId, tuple[float, float]] = {}  # idle seconds, and up to when

    def sample(self, attempts: Iterable[Attempt], readings: Mapping[str, Reading]) -> None:
        """A slot with no reading, as under MIG, is not idle."""
        now = time.time()
        for attempt in attempts:
            uses = [readings.get(uuid, Reading()).utilization for share in attempt.shares for uuid in share.slots]
            if attempt.started_at and any(use is not None for use in uses):
                # With a saved count, an earlier server has watched its start.
                first = (0, attempt.started_at) if attempt.idle is None else (attempt.idle, now)
                idle, since = self._counts.get(attempt.id, first)
                idle += min(max(now - since, 0), _LONGEST_GAP) * uses.count(0) / len(uses)
                self._counts[attempt.id] = idle, now
                if idle - (attempt.idle or 0) > _SAVE_EVERY:
                    self._live.update(self._live[attempt.id.run].with_attempt(self.counted(attempt)))

    def counted(self, attempt: Attempt) -> Attempt:
        """With its idle time up to date."""
        return replace(attempt, idle=self._counts[attempt.id][0]) if attempt.id in self._counts else attempt

    def forget(self, attempt_id: AttemptId) -> None:
        self._counts.pop(attempt_id, None)
