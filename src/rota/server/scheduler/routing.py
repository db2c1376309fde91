"""Moves waiting runs between pools.

A run that named no pool moves to another that has free capacity for it now. Choosing late, and not at submit, needs no
guess about another cluster's queue. If it then waits in an engine's own queue after all, it is recalled, once, when a
pool in which Rota places work has free capacity.

A run with `--spill` moves to the pool that its owner named, once it has waited long enough.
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

_LACKS_CAPACITY = (Awaited.ROOM, Awaited.TURN, Awaited.NODES)
_MAX_RECALLS = 20  # runs that are considered in one pass


class Vacancy:
    """A pool's free capacity at this moment, as far as it can be seen from outside the pool."""

    def __init__(self, nodes: Sequence[Node], held: Iterable[Share]) -> None:
        usable = (replace(node, slots=tuple(slot for slot in node.slots if not slot.trouble)) for node in nodes)
        self._left = {node.name: node for node in usable if not node.trouble}
        for share in held:
            self._take(share)

    def claim(self, shape: Shape, barred: Collection[str] = ()) -> bool:
        """Take capacity for a shape, and return whether there was enough."""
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


class Router:
    patience = 60.0  # seconds in an engine's own queue before a run may be taken back

    def __init__(self, live: LiveRuns, queue: Queue, pools: Pools, admission: Admission, arrays: Arrays) -> None:
        self._live, self._queue, self._pools, self._admission, self._arrays = live, queue, pools, admission, arrays
        self._returning: dict[int, Grant] = {}  # new grants, for runs that are being recalled
        self.spills = Spills(live, admission)
        live.observe(self._on_change)

    def reroute(self, awaited: Callable[[int], Awaited | None], now: float) -> None:
        """Move runs that wait for capacity to pools that have it.

        `awaited` says what a run waits for, by the latest plan.
        """
        if len(list(self._pools)) == 1:
            return
        groups = sorted(self._queue.groups().items(), key=lambda group: group[1][0])
        blocked = [(claim, entries) for claim, entries in groups if awaited(entries[-1].run_id) in _LACKS_CAPACITY]
        # A moved run must not pass the runs that already wait in a pool.
        full = {claim.ask.pool for claim, _ in blocked}
        vacancies = {each.pool.name: self._vacancy(each) for each in self._pools if each.pool.name not in full}
        if not vacancies:
            return
        for claim, entries in blocked:
            if not claim.movable:
                continue
            for run_id in (entry.run_id for entry in entries for _ in range(entry.copies)):
                if not self._move(self._live[run_id], vacancies, now):
                    break

    def recall(self, now: float) -> None:
        """Take runs back from an engine's own queue to a pool that has capacity.

        It does nothing while other runs wait, or while earlier ones are on their way back, since those come first.
        """
        if self._queue or self._returning:
            return
        unplaced = (self._live[each.run_id] for each in self._queue.holders.values() if not each.shares)
        stranded = [run for run in unplaced if _is_stranded(run, now - self.patience)]
        if not stranded:
            return
        placed_by_rota = (each for each in self._pools if not each.engine.abilities.places_work)
        vacancies = {each.pool.name: self._vacancy(each) for each in placed_by_rota}
        if not vacancies:
            return
        for run in stranded[:_MAX_RECALLS]:
            if granted := self._claim(run, vacancies, now):
                self._returning[run.id] = granted
                stop_attempt(self._live, run, Ending(State.PENDING, f"Moved, since pool {granted.pool} has room."))

    def _on_change(self, _: Run | None, run: Run) -> None:
        if not run.attempt and (granted := self._returning.pop(run.id, None)) and run.unadmitted:
            self._live.update(replace(self._live[run.id], grant=granted))

    def _vacancy(self, state: PoolState) -> Vacancy:
        holders = [each for each in self._queue.holders.values() if each.ask.pool == state.pool.name]
        held = [*state.inventory.foreign, *(share for holder in holders for share in holder.shares)]
        vacancy = Vacancy(() if state.error else state.snapshot.nodes, held)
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
    """Return whether a movable run's first attempt has been in an engine's own queue from `since` or before."""
    first, *later = run.attempts
    return run.request.movable and run.state is State.PENDING and not later and first.admitted_at <= since


class Spills:
    """Moves runs to their `--spill` pool when their wait is over."""

    def __init__(self, live: LiveRuns, admission: Admission) -> None:
        self._live, self._admission = live, admission
        self._due: dict[int, float | None] = {}  # by run; None until a pass has seen it wait
        self._leaving: dict[int, Grant] = {}  # new grants, for runs that are being taken out of an engine's own queue
        live.observe(self._on_change)

    def next_due(self, now: float) -> float:
        return min((due for due in self._due.values() if due and due > now), default=math.inf)

    def review(self, awaited: Callable[[int], Awaited | None], now: float) -> None:
        """Move the runs that are due. One that the other pool would refuse at present goes on waiting."""
        for run in [self._live[run_id] for run_id in self._due]:
            assert run.request.spill
            due = self._due[run.id] = self._due[run.id] or now + run.request.spill.after
            if due <= now and (run.attempt or awaited(run.id) in _LACKS_CAPACITY):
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
    """Return whether a run is waiting and may spill.

    One that has run may not: its logs and checkpoints are in its pool.
    """
    if not (spill := run.request.spill) or spill.pool == run.grant.pool:
        return False
    waiting = run.state is State.PENDING if run.attempt else run.unadmitted
    held_back = run.hold or run.awaiting or run.not_before
    return bool(waiting and not held_back and not any(each.started_at for each in run.attempts))
