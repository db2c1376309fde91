"""Keeps runs out of the queue until their `not_before`, which is a time to begin or the end of a backoff."""

import asyncio
import heapq
import math
from dataclasses import replace

from rota.model.runs import Run
from rota.server.attempts import backoff
from rota.server.core.live import LiveRuns


class Deferrals:
    """Lets runs into the queue when their time to begin has come."""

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


class Backoffs:
    """Extends a task's backoff to its array, and ends each backoff by the monotonic clock, which nobody can set."""

    def __init__(self, live: LiveRuns) -> None:
        self._live = live
        live.observe(self._on_change)

    def _on_change(self, before: Run | None, run: Run) -> None:
        if not run.not_before or (before and before.not_before) or run.not_before != backoff.until(run):
            return
        waiting = [run.id]
        # Otherwise the array's next tasks would take what this one gave back, and fail to start in the same way.
        array = self._live.get(run.task.id) if run.task and run.attempts[-1].started_at is None else None
        if array and array.unadmitted and (array.not_before or 0) <= run.not_before:
            waiting.append(self._live.update(replace(array, not_before=run.not_before)).id)
        asyncio.get_running_loop().call_later(backoff.delay(run), self._end, waiting, run.not_before)

    def _end(self, run_ids: list[int], until: float) -> None:
        for run in map(self._live.get, run_ids):
            if run and run.not_before == until:
                self._live.update(replace(run, not_before=None))
