"""Keeps a run in `finishing` while its writes are uploaded to its buckets.

By then its slots are free, and it is no longer charged.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from rota.engines.protocol import Report
from rota.model.runs import Attempt, AttemptId, Outcome, Run
from rota.model.states import State
from rota.model.words import format_duration
from rota.server.core.live import LiveRuns

DEFAULT_DEADLINE = 3600


class StageOut:
    def __init__(self, live: LiveRuns, conclude: Callable[[Run, Attempt, Outcome], None]) -> None:
        self._live, self._conclude = live, conclude
        self.deadline: float = DEFAULT_DEADLINE
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._notes: dict[int, str] = {}
        self._sending: set[AttemptId] = set()  # includes those whose run has stopped waiting
        live.observe(self._on_change)

    def __contains__(self, attempt: AttemptId) -> bool:
        """Return whether the attempt's engine has yet to report that its stage-out is over."""
        return attempt in self._sending

    def begin(self, run: Run, attempt: Attempt, outcome: Outcome, note: str) -> None:
        """Put a run in `finishing`. Its attempt is over, but is concluded only after the stage-out."""
        self._notes[run.id] = note
        self._sending.add(attempt.id)
        self._live.update(replace(run.with_attempt(replace(attempt, outcome=outcome)), state=State.FINISHING))

    def is_sending(self, run: Run) -> bool:
        """Return whether a run's writes are still being uploaded, and so could overwrite another attempt's."""
        return run.state is State.FINISHING or any(attempt.id in self._sending for attempt in run.attempts[-1:])

    def hear(self, report: Report) -> None:
        """Take a report on a stage-out, and conclude the attempt if that is over."""
        if report.outcome:
            self._sending.discard(report.attempt)
        elif report.finishing:
            self._sending.add(report.attempt)
        run = self._live.get(report.attempt.run)
        if not (run and run.state is State.FINISHING and (attempt := run.attempts[-1]).id == report.attempt):
            return
        if (last := report.outcome) and (first := attempt.outcome):
            if not last.drained:
                unsent = f"Its writes did not all reach its buckets. {last.detail} {self._notes.get(run.id, '')}"
                last = replace(first, unsent=" ".join(unsent.split()))
            self._conclude(run, attempt, replace(last, at=first.at))  # it was charged until then
        elif report.note:
            self._notes[run.id] = report.note
            self._live.wake(run.id)

    def explain(self, run: Run) -> str:
        note = self._notes.get(run.id, "")
        return f"Its processes are gone, and it ends when its buckets have its writes. {note}".strip()

    def give_up(self, run_id: int, why: str) -> None:
        """Stop waiting, and fail the run. The upload goes on."""
        run = self._live[run_id]
        if run.state is State.FINISHING and (outcome := run.attempts[-1].outcome):
            unsent = " ".join(filter(None, (why, self._notes.get(run_id), "The upload goes on.")))
            self._conclude(run, run.attempts[-1], replace(outcome, unsent=unsent))

    def _on_change(self, _: Run | None, run: Run) -> None:
        if timer := self._timers.pop(run.id, None):
            timer.cancel()
        if run.state is not State.FINISHING or not (outcome := run.attempts[-1].outcome):
            self._notes.pop(run.id, None)
            return
        # After a restart its engine must have time to report a stage-out that ended meanwhile.
        left = max(outcome.at + self.deadline - time.time(), min(self.deadline, 60))
        why = f"Its writes had not reached its buckets after {format_duration(self.deadline)}."
        self._timers[run.id] = asyncio.get_running_loop().call_later(left, self.give_up, run.id, why)
