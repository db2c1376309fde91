"""Which run holds each slot of each node, at one moment. The values are frozen, so a thread can render them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rota.model.gpus import Slot
from rota.model.nodes import Node, Reading, Share
from rota.model.runs import Run
from rota.model.states import State
from rota.server.core.core import Core
from rota.server.core.pool_state import PoolState
from rota.server.pools.registry import Pools
from rota.server.scheduler.queue import Queue

_WARM_UP = 20  # seconds; no program has its GPU busy from the first


class SlotCell(NamedTuple):
    """A GPU slot, with its latest reading and the run that holds it."""

    slot: Slot
    reading: Reading
    run: Run | None = None
    idle: bool = False
    left: float | None = None  # seconds of its holder's time


class Machine(NamedTuple):
    """A node, with its state and what runs hold of it."""

    pool: str
    node: Node
    error: str | None
    state: str
    millicpus_held: int
    memory_held: int
    cells: Sequence[SlotCell]
    runs: Sequence[Run]


class Totals(NamedTuple):
    """Counts of slots over all nodes."""

    slots: int
    held: int
    free: int
    idle: int | None  # None where no held slot gives a reading


def machines(core: Core, now: float) -> list[Machine]:
    held: dict[tuple[str, str], list[tuple[Run, Share]]] = defaultdict(list)
    for holder in core[Queue].holders.values():
        for share in holder.shares:
            held[holder.ask.pool, share.node].append((core.live[holder.run_id], share))
    return [
        _machine(state, node, held[state.pool.name, node.name], now)
        for state in core[Pools]
        for node in state.snapshot.nodes
    ]


def totals(found: Sequence[Machine]) -> Totals:
    held = [cell for machine in found for cell in machine.cells if cell.run]
    usable = [cell for machine in found if not machine.error for cell in machine.cells if not cell.slot.trouble]
    idle = [cell for cell in held if cell.idle]
    unknown = held and all(cell.reading.utilization is None for cell in held)
    return Totals(
        sum(len(machine.cells) for machine in found),
        len(held),
        sum(not cell.run for cell in usable),
        None if unknown else len(idle),
    )


def ends_at(run: Run) -> float | None:
    """Return when a run reaches its time limit, or None if it has none or is not running, or is an array."""
    return run.started_at + run.grant.time if run.attempt and run.started_at and run.grant.time else None


def _machine(state: PoolState, node: Node, held: Sequence[tuple[Run, Share]], now: float) -> Machine:
    holders = {uuid: run for run, share in held for uuid in share.slots}
    return Machine(
        state.pool.name,
        node,
        state.error or node.trouble,
        state.state_of(node),
        sum(share.millicpus for _, share in held),
        sum(share.memory for _, share in held),
        [_cell(slot, holders.get(slot.uuid), state.inventory.readings, now) for slot in node.slots],
        [run for run, _ in held],
    )


def _cell(slot: Slot, run: Run | None, readings: Mapping[str, Reading], now: float) -> SlotCell:
    reading = readings.get(slot.uuid) or Reading()
    if not run:
        return SlotCell(slot, reading)
    warm = run.state is not State.STARTING and now - (run.started_at or now) > _WARM_UP
    end = ends_at(run)
    return SlotCell(slot, reading, run, warm and reading.utilization == 0, end and max(end - now, 0))
