"""Moves waiting runs that named no pool to another that has room for them now.

Choosing late, and not at submit, needs no guess about another site's queue. One that then waits in an engine's own
queue after all is taken back, once, when a pool that Rota places has room.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rota.control.arrays import Arrays
from rota.control.live import LiveRuns
from rota.control.pools import Pools, PoolState
from rota.control.queue import Queue
from rota.control.spills import FOR_WANT_OF_ROOM, Spills
from rota.control.stopping import stop_attempt
from rota.control.terms import Terms
from rota.model.errors import RotaError
from rota.model.requests import Grant
from rota.model.runs import Ending, Run
from rota.model.states import Awaited, State
from rota.policy.choices import barred_nodes
from rota.policy.routing import Vacancy

_RECALLS = 20  # looked at in one pass


class Router:
    patience = 60.0  # seconds in an engine's own queue before a run may be taken back

    def __init__(self, live: LiveRuns, queue: Queue, pools: Pools, terms: Terms, arrays: Arrays) -> None:
        self._live, self._queue, self._pools, self._terms, self._arrays = live, queue, pools, terms, arrays
        self._returning: dict[int, Grant] = {}
        self.spills = Spills(live, terms)
        live.observe(self._on_change)

    def reroute(self, awaited: Callable[[int], Awaited | None], now: float) -> None:
        """`awaited` says what a run waits for, by the latest plan."""
        if len(list(self._pools)) == 1:
            return
        groups = sorted(self._queue.groups().items(), key=lambda group: group[1][0])
        crowded = [(claim, entries) for claim, entries in groups if awaited(entries[-1].run_id) in FOR_WANT_OF_ROOM]
        # A newcomer must not pass those who wait there already.
        full = {claim.ask.pool for claim, _ in crowded}
        vacancies = {each.pool.name: self._vacancy(each) for each in self._pools if each.pool.name not in full}
        for claim, entries in crowded if vacancies else ():
            turns = (entry.run_id for entry in entries for _ in range(entry.copies))
            for run_id in turns if claim.movable else ():
                if not self._move(self._live[run_id], vacancies, now):
                    break

    def recall(self, now: float) -> None:
        """Does nothing while others wait, or while earlier ones are on their way back, since they come first."""
        if self._queue or self._returning:
            return
        unplaced = (self._live[each.run_id] for each in self._queue.holders.values() if not each.shares)
        stranded = [run for run in unplaced if _is_stranded(run, now - self.patience)]
        ours = (each for each in self._pools if stranded and not each.engine.abilities.places_work)
        vacancies = {each.pool.name: self._vacancy(each) for each in ours}
        for run in stranded[:_RECALLS] if vacancies else ():
            if granted := self._claim(run, vacancies, now):
                self._returning[run.id] = granted
                stop_attempt(self._live, run, Ending(State.PENDING, f"Moved, since pool {granted.pool} has room."))

    def _on_change(self, _: Run | None, run: Run) -> None:
        if not run.attempt and (granted := self._returning.pop(run.id, None)) and run.unadmitted:
            self._live.update(replace(self._live[run.id], grant=granted))

    def _vacancy(self, state: PoolState) -> Vacancy:
        holders = [each for each in self._queue.holders.values() if each.ask.pool == state.pool.name]
        held = [*state.inventory.foreign, *(share for holder in holders for share in holder.shares)]
        vacancy = Vacancy(() if state.trouble else state.site.nodes, held)
        for holder in holders:
            if not holder.shares and not vacancy.claim(holder.ask.shape):
                return Vacancy((), ())  # Rota's own work is waiting in the engine's queue
        return vacancy

    def _move(self, run: Run, vacancies: dict[str, Vacancy], now: float) -> bool:
        if granted := self._claim(run, vacancies, now):
            moving = self._arrays.make_task(run, run.progress.unmade.first) if run.progress else run
            self._live.update(replace(moving, grant=granted))
        return bool(granted)

    def _claim(self, run: Run, vacancies: dict[str, Vacancy], now: float) -> Grant | None:
        with suppress(RotaError):  # its owner may have been removed
            for granted in self._terms.alternatives(self._terms.owner(run), run.request, now):
                barred = barred_nodes(granted.choice, self._pools[granted.pool].inventory.nodes)
                if granted.pool in vacancies and vacancies[granted.pool].claim(granted.shape, barred):
                    return granted
        return None


def _is_stranded(run: Run, since: float) -> bool:
    first, *later = run.attempts
    return run.request.movable and run.state is State.PENDING and not later and first.admitted_at <= since
