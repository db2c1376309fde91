"""Keeps each person's past use, which fair share and the responsive order go by."""

import time
from fractions import Fraction

from rota.control.directory import Directory
from rota.control.ledger import ended_attempt, lines_of
from rota.control.live import LiveRuns
from rota.control.pools import Pools
from rota.model.credits import LedgerLine
from rota.model.nodes import Shape
from rota.model.pools import Order
from rota.model.runs import Run
from rota.model.units import CORE
from rota.policy.history import History
from rota.policy.snapshot import Ask, Standing
from rota.store.store import Store

_HALF_LIVES = 8  # older use counts for less than half a percent


class Standings:
    def __init__(self, store: Store, live: LiveRuns, directory: Directory, pools: Pools, half_life: float) -> None:
        self._directory, self._pools = directory, pools
        self._history = history_until(store, half_life, store.last_id(LedgerLine) or 0)
        live.observe(self._on_change)

    def at(self, now: float) -> Standing:
        if all(state.pool.order is Order.FIFO for state in self._pools):
            return Standing()
        teams = {team.name: team.weight for team in self._directory.teams.values()}
        return self._history.standing(now, teams, {each.name: each.weight for each in self._directory.people.values()})

    def _on_change(self, before: Run | None, run: Run) -> None:
        if attempt := ended_attempt(before, run):
            for line in lines_of(run, attempt, time.time()):
                _record(self._history, line)


def history_until(store: Store, half_life: float, last_line: int) -> History:
    recap = store.recap
    if recap.past_use and recap.past_use.half_life == half_life:
        history, lines = History.resumed(recap.past_use), store.charges_after(recap.last_line)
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
