"""A pool as the server knows it now: its settings, its engine, and the nodes that the engine last reported."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rota.engines.protocol import Engine
from rota.model.gpus import Slot
from rota.model.nodes import Inventory, Node
from rota.model.pools import Pool
from rota.planner.snapshot import PoolSnapshot

ALL_MACHINES = "*"  # stands for a node's name in a pool that rents a new machine each time


@dataclass(frozen=True, slots=True)
class GpuFault:
    """A supervisor's finding that a node's GPUs cannot be used. See attempts/gpu_faults.py."""

    reason: str
    at: float
    pause: float  # the seconds for which they stay closed
    only_for: str | None = None  # the one person who has met it, whose own image or variables could be the cause
    closed: bool = True


@dataclass
class PoolState:
    pool: Pool
    engine: Engine
    inventory: Inventory = field(default_factory=Inventory)
    error: str | None = "it has not answered yet."  # why the pool is unreachable, if it is
    tried: asyncio.Event = field(default_factory=asyncio.Event)  # its engine has answered or failed, at least once
    gpu_faults: dict[str, GpuFault] = field(default_factory=dict)  # by node
    # Given the pool's GPUs, it says why another server has some of them, by UUID.
    taken_gpus: Callable[[Sequence[Slot]], Mapping[str, str]] | None = None
    # Set by pools/ownership.py, where the server's machine is in several pools.
    withheld: Mapping[str, str] = field(default_factory=dict)  # the slots that take no new run, each with why
    ceded_to: str | None = None  # the pool that they belong to, unless they are only waited for

    def with_taken_gpus(self, inventory: Inventory) -> Inventory:
        """Return an inventory in which the GPUs that another server has are skipped."""
        taken = self.taken_gpus and self.taken_gpus([slot for node in inventory.nodes for slot in node.slots])
        if not taken:
            return inventory
        return replace(inventory, nodes=tuple(_with_trouble(node, taken) for node in inventory.nodes))

    def closed_gpus(self, only_for: str | None = None) -> dict[str, str]:
        """Return the nodes whose GPUs a fault closes to everyone, or else to this person alone, each with why."""
        faults = self.gpu_faults.items()
        return {node: fault.reason for node, fault in faults if fault.closed and fault.only_for == only_for}

    def reaches(self, folder: str) -> bool:
        """Return whether a job in this pool can start in a folder. An empty one means its owner's home there."""
        return not folder or self.engine.abilities.sees(folder)

    def nodes_for(self, asked: str | None) -> Sequence[Node]:
        """Return the nodes that a run may ever have if its --pool or --partition is `asked`, less ceded GPUs."""
        nodes: Sequence[Node] = self.inventory.nodes
        if asked and asked != self.pool.name and self.inventory.partitions:
            named = set(map(str.strip, asked.split(",")))
            nodes = [node for node in nodes if named.intersection(node.partitions)] or nodes
        if not self.ceded_to:
            return nodes
        return [replace(node, slots=tuple(it for it in node.slots if it.uuid not in self.withheld)) for node in nodes]

    def state_of(self, node: Node) -> str:
        """Return whether one of its snapshot's nodes is up, closed, in error or unreachable."""
        if self.error:
            return "unreachable"
        if node.trouble:
            return "closed"
        return "error" if node.gpu_error else "up"

    @property
    def snapshot(self) -> PoolSnapshot:
        """The pool as the planner sees it: what is closed is marked, and what other work holds is taken off."""
        drained = self.pool.drained
        nodes = [
            replace(node, trouble=drained[node.name]) if node.name in drained else node for node in self.inventory.nodes
        ]
        if self.inventory.foreign and not self.engine.abilities.places_work:
            held = {share.node: share for share in self.inventory.foreign}
            nodes = [node.without(held[node.name]) if node.name in held else node for node in nodes]
        if self.withheld:
            nodes = [_with_trouble(node, self.withheld) for node in nodes]
        if closed := self.closed_gpus():
            nodes = [_without_gpus(node, closed[node.name]) if node.name in closed else node for node in nodes]
        return PoolSnapshot(self.pool, nodes, self.engine.abilities.places_work, self.error, closed.get(ALL_MACHINES))


def _without_gpus(node: Node, why: str) -> Node:
    slots = tuple(replace(slot, trouble="the driver is failing") for slot in node.slots)
    return replace(node, slots=slots, gpu_error=node.gpu_error or why)


def _with_trouble(node: Node, reasons: Mapping[str, str]) -> Node:
    """Return the node with the slots that have a reason closed."""
    slots = (replace(slot, trouble=reasons.get(slot.uuid, slot.trouble)) for slot in node.slots)
    return replace(node, slots=tuple(slots))
