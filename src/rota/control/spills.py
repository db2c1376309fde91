"""Moves a run to the pool that its owner named for that, once it has waited long enough for room."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rota.control.live import LiveRuns
from rota.control.stopping import stop_attempt
from rota.control.terms import Terms
from rota.model.errors import RotaError
from rota.model.requests import Grant
from rota.model.runs import Ending, Run
from rota.model.states import Awaited, State

FOR_WANT_OF_ROOM = (Awaited.ROOM, Awaited.TURN, Awaited.NODES)


class Spills:
    def __init__(self, live: LiveRuns, terms: Terms) -> None:
        self._live, self._terms = live, terms
        self._due: dict[int, float | None] = {}  # by run; None until a pass has seen it wait
        self._leaving: dict[int, Grant] = {}  # new grants, for runs that are being taken out of an engine's own queue
        live.observe(self._on_change)

    def next_due(self, now: float) -> float:
        return min((due for due in self._due.values() if due and due > now), default=math.inf)

    def review(self, awaited: Callable[[int], Awaited | None], now: float) -> None:
        """One that the other pool would refuse at present goes on waiting."""
        for run in [self._live[run_id] for run_id in self._due]:
            assert run.request.spill
            due = self._due[run.id] = self._due[run.id] or now + run.request.spill.after
            if due <= now and (run.attempt or awaited(run.id) in FOR_WANT_OF_ROOM):
                with suppress(RotaError):
                    self._move(run, self._terms.spilled(self._terms.owner(run), run.request, now))

    def _move(self, run: Run, granted: Grant) -> None:
        if run.attempt:
            self._leaving[run.id] = granted
            stop_attempt(self._live, run, Ending(State.PENDING, f"Spilled to pool {granted.pool}."))
        else:
            self._live.update(replace(run, grant=granted))

    def _on_change(self, _: Run | None, run: Run) -> None:
        if _may_spill(run):
            self._due.setdefault(run.id, None)
        else:
            self._due.pop(run.id, None)
        if not run.attempt and (granted := self._leaving.pop(run.id, None)) and run.unadmitted:
            self._live.update(replace(self._live[run.id], grant=granted))


def _may_spill(run: Run) -> bool:
    """Once it has run, its logs and checkpoints are in that pool."""
    if not (spill := run.request.spill) or spill.pool == run.grant.pool:
        return False
    waiting = run.state is State.PENDING if run.attempt else run.unadmitted
    held_back = run.hold or run.awaiting or run.not_before
    return bool(waiting and not held_back and not any(each.started_at for each in run.attempts))
