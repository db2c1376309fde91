"""Keeps each person's past usage, by `identity_key`, for the fair-share and responsive orders."""

import time
from dataclasses import replace
from fractions import Fraction
from functools import cache

from rota.model.credits import LedgerLine
from rota.model.nodes import Shape
from rota.model.pools import QueueOrder
from rota.model.runs import Run
from rota.model.units import CORE
from rota.planner.history import History
from rota.planner.snapshot import Ask, FairShareInputs
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import ended_attempt, lines_of

_HALF_LIVES = 8  # older use counts for less than half a percent


class FairShareUsage:
    def __init__(self, store: Store, live: LiveRuns, directory: Directory, pools: Pools, half_life: float) -> None:
        self._directory, self._pools = directory, pools
        self._history = history_until(store, half_life, store.last_id(LedgerLine) or 0)
        live.observe(self._on_change)

    def at(self, now: float) -> FairShareInputs:
        """Return the planner's inputs, with current names in place of identity keys."""
        if all(state.pool.order is QueueOrder.FIFO for state in self._pools):
            return FairShareInputs()
        teams = {team.name: team.weight for team in self._directory.teams.values()}
        people = self._directory.people.values()
        inputs = self._history.fair_share_inputs(now, teams, {each.name: each.weight for each in people})
        if {each.generation for each in people} | {each.generation for each in self._directory.teams.values()} == {1}:
            return inputs
        label = cache(self._directory.label)
        used = {(team and label("team", team), label("user", user)): it for (team, user), it in inputs.used.items()}
        return replace(inputs, used=used, recent={label("user", user): it for user, it in inputs.recent.items()})

    def _on_change(self, before: Run | None, run: Run) -> None:
        if attempt := ended_attempt(before, run):
            for line in lines_of(run, attempt, time.time()):
                key = self._directory.key
                keyed = replace(line, user=key("user", run.user), team=line.team and key("team", line.team))
                _record(self._history, keyed)


def history_until(store: Store, half_life: float, last_line: int) -> History:
    """Rebuild the history up to a ledger line, from the checkpoint if that has the same half-life."""
    checkpoint = store.checkpoint
    if checkpoint.past_use and checkpoint.past_use.half_life == half_life:
        history, lines = History.resumed(checkpoint.past_use), store.charges_after(checkpoint.last_line)
    else:
        history, lines = History(half_life), store.charges_since(time.time() - _HALF_LIVES * half_life)
    for line in lines:
        if line.id <= last_line:
            _record(history, line)
    return history


def _record(history: History, line: LedgerLine) -> None:
    shape = Shape(round(line.cpus * CORE), 0)
    ask = Ask(line.pool or "", shape, None, line.user or "", Fraction(line.gpueq), team=line.team)
    history.record(ask, line.at - line.seconds, line.at)
