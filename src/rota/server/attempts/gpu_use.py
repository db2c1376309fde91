"""Adds up how busy each attempt's GPUs were, and for how long they were idle."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rota.model.nodes import Reading
from rota.model.runs import Attempt, AttemptId
from rota.model.samples import GpuUse
from rota.server.core.live import LiveRuns
from rota.server.runs.output.policy import gpu_memory

_LONGEST_GAP = 120  # the most seconds that one reading counts for
_SAVE_EVERY = 300  # a crash of the server forgets at most this many seconds


class GpuUseTracker:
    def __init__(self, live: LiveRuns) -> None:
        self._live = live
        self._counts: dict[AttemptId, tuple[float, float]] = {}  # idle seconds, and up to when
        self._uses: dict[AttemptId, GpuUse] = {}

    def sample(self, attempts: Iterable[Attempt], readings: Mapping[str, Reading]) -> None:
        """Add one reading of the GPUs to each attempt's totals. A slot with no reading, as under MIG, is not idle."""
        now = time.time()
        for attempt in attempts:
            own = readings_of(attempt, readings)
            uses, seconds = [reading.utilization for reading in own], 0.0
            if attempt.started_at and any(use is not None for use in uses):
                # A saved count comes from an earlier server, so counting goes on from now.
                first = (0, attempt.started_at) if attempt.idle is None else (attempt.idle, now)
                idle, since = self._counts.get(attempt.id, first)
                seconds = min(max(now - since, 0), _LONGEST_GAP)
                self._counts[attempt.id] = idle + seconds * uses.count(0) / len(uses), now
            if attempt.started_at and (seconds or gpu_memory(own) is not None):
                saved = attempt.gpu_use or GpuUse()
                use = self._uses[attempt.id] = _with_readings(self._uses.get(attempt.id, saved), own, seconds)
                if use.seconds - saved.seconds > _SAVE_EVERY:
                    self._live.update(self._live[attempt.id.run].with_attempt(self.counted(attempt)))

    def counted(self, attempt: Attempt) -> Attempt:
        """Return the attempt with its latest totals."""
        attempt = replace(attempt, gpu_use=self._uses[attempt.id]) if attempt.id in self._uses else attempt
        return replace(attempt, idle=self._counts[attempt.id][0]) if attempt.id in self._counts else attempt

    def forget(self, attempt_id: AttemptId) -> None:
        self._counts.pop(attempt_id, None)
        self._uses.pop(attempt_id, None)


def readings_of(attempt: Attempt, readings: Mapping[str, Reading]) -> list[Reading]:
    return [readings.get(uuid, Reading()) for share in attempt.shares for uuid in share.slots]


def _with_readings(use: GpuUse, readings: Sequence[Reading], seconds: float) -> GpuUse:
    known = [reading.utilization for reading in readings if reading.utilization is not None]
    busy = seconds * sum(known) / 100 / len(known) if known else 0
    peak = max((size for size in (use.peak_memory, gpu_memory(readings)) if size is not None), default=None)
    return GpuUse(use.seconds + seconds, use.busy_seconds + busy, peak)
