"""Keeps one person's runs from filling the server's memory."""

from collections import Counter

from rota.control.live import LiveRuns
from rota.model.errors import Refused
from rota.model.runs import Run
from rota.model.sizes import MAX_QUEUED


class Backlogs:
    def __init__(self, live: LiveRuns) -> None:
        self.most = MAX_QUEUED
        self._counts = Counter[int]()
        live.observe(self._on_change)

    def require_room(self, owner: int, more: int) -> None:
        if self._counts[owner] + more > self.most:
            raise Refused(
                f"You have {self._counts[owner]:,} runs that have not ended, and the limit is {self.most:,}, "
                "so nothing was submitted.\nWait or cancel some, use --array, or ask an admin to raise max_queued."
            )

    def _on_change(self, before: Run | None, run: Run) -> None:
        self._counts[run.owner] += (not run.state.ended) - bool(before and not before.state.ended)
