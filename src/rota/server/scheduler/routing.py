"""Moves waiting runs that named no pool to another that has room for them now.

Choosing late, and not at submit, needs no guess about another site's queue. One that then waits in an engine's own
queue after all is taken back, once, when a pool that Rota places has room.

Whether a pool has room for one more run at this moment, as far as can be seen from outside it.

Moves a run to the pool that its owner named for that, once it has waited long enough for room.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from rota.model.errors import RotaError
from rota.model.nodes import Node, Shape, Share
from rota.model.requests import Grant
from rota.model.runs import Ending, Run
from rota.model.states import Awaited, State
from rota.server.core.live import LiveRuns
from rota.server.core.pool_state import PoolState
from rota.server.pools.registry import Pools
from rota.server.runs.arrays import Arrays
from rota.server.runs.stopping import stop_attempt
from rota.server.runs.submit.admission import Admission
from rota.server.runs.submit.node_choice import barred_nodes
from rota.server.scheduler.queue import Queue


class Vacancy:
    def __init__(self, nodes: Sequence[Node], held: Iterable[Share]) -> None:
        usable = (replace(node, slots=tuple(slot for slot in node.slots if not slot.trouble)) for node in nodes)
        self._left = {node.name: node for node in usable if not node.trouble}
        for share in held:
            self._take(share)

    def claim(self, shape: Shape, barred: Collection[str] = ()) -> bool:
        """Takes room for it, if there is any."""
        found = [node for node in self._left.values() if node.could_hold(shape) and node.name not in barred]
        if len(found) < shape.nodes:
            return False
        for node in found[: shape.nodes]:
            slots = tuple(slot.uuid for slot in node.slots_for(shape.gpus)[: shape.gpus.count])
            self._take(Share(node.name, shape.millicpus, shape.memory, slots))
        return True

    def _take(self, share: Share) -> None:
        if node := self._left.get(share.node):
            slots = tuple(slot for slot in node.slots if slot.uuid not in share.slots)
            self._left[node.name] = Node(node.name, node.millicpus - share.millicpus, node.memory - share.memory, slots)


FOR_WANT_OF_ROOM = (Awaited.ROOM, Awaited.TURN, Awaited.NODES)


class Spills:
    def __init__(self, live: LiveRuns, admission: Admission) -> None:
        self._live, self._admission = live, admission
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
                    self._move(run, self._admission.spilled(self._admission.owner(run), run.request, now))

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


_RECALLS = 20  # looked at in one pass


class Router:
    patience = 60.0  # seconds in an engine's own queue before a run may be taken back

    def __init__(self, live: LiveRuns, queue: Queue, pools: Pools, admission: Admission, arrays: Arrays) -> None:
        self._live, self._queue, self._pools, self._admission, self._arrays = live, queue, pools, admission, arrays
        self._returning: dict[int, Grant] = {}
        self.spills = Spills(live, admission)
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
            for granted in self._admission.alternatives(self._admission.owner(run), run.request, now):
                barred = barred_nodes(granted.choice, self._pools[granted.pool].inventory.nodes)
                if granted.pool in vacancies and vacancies[granted.pool].claim(granted.shape, barred):
                    return granted
        return None


def _is_stranded(run: Run, since: float) -> bool:
    first, *later = run.attempts
    return run.request.movable and run.state is State.PENDING and not later and first.admitted_at <= since
