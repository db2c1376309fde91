"""Lets runs into the queue when their time to begin has come."""

import heapq
import math
from dataclasses import replace

from rota.control.live import LiveRuns
from rota.model.runs import Run


class Deferrals:
    def __init__(self, live: LiveRuns) -> None:
        self._live = live
        self._due: list[tuple[float, int]] = []
        live.observe(self._on_change)

    @property
    def next_due(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def release(self, now: float) -> None:
        while self.next_due <= now:
            at, run_id = heapq.heappop(self._due)
            if (run := self._live.get(run_id)) and run.not_before == at:
                self._live.update(replace(run, not_before=None))

    def _on_change(self, before: Run | None, run: Run) -> None:
        if run.not_before and (not before or before.state.ended or before.not_before != run.not_before):
            heapq.heappush(self._due, (run.not_before, run.id))
