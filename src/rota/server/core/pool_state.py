"""A pool as the server knows it now: its settings, its engine, and the nodes that the engine last reported."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rota.engines.protocol import Engine
from rota.model.gpus import Slot
from rota.model.nodes import Inventory
from rota.model.pools import Pool
from rota.planner.snapshot import PoolSnapshot


@dataclass
class PoolState:
    pool: Pool
    engine: Engine
    inventory: Inventory = field(default_factory=Inventory)
    error: str | None = "it has not answered yet."  # why the pool is unreachable, if it is
    tried: asyncio.Event = field(default_factory=asyncio.Event)  # its engine has answered or failed, at least once
    # Given the pool's GPUs, it says why another server has some of them, by UUID.
    taken_gpus: Callable[[Sequence[Slot]], Mapping[str, str]] | None = None

    def with_taken_gpus(self, inventory: Inventory) -> Inventory:
        """Return an inventory in which the GPUs that another server has are skipped."""
        taken = self.taken_gpus and self.taken_gpus([slot for node in inventory.nodes for slot in node.slots])
        if not taken:
            return inventory
        nodes = (
            replace(node, slots=tuple(replace(slot, trouble=taken.get(slot.uuid, slot.trouble)) for slot in node.slots))
            for node in inventory.nodes
        )
        return replace(inventory, nodes=tuple(nodes))

    def reaches(self, folder: str) -> bool:
        """Return whether a job in this pool can start in a folder. An empty one means its owner's home there."""
        return not folder or self.engine.abilities.sees(folder)

    @property
    def snapshot(self) -> PoolSnapshot:
        """The pool as the planner sees it: drained nodes are marked, and what other work holds is taken off."""
        drained = self.pool.drained
        nodes = [
            replace(node, trouble=drained[node.name]) if node.name in drained else node for node in self.inventory.nodes
        ]
        if self.inventory.foreign and not self.engine.abilities.places_work:
            held = {share.node: share for share in self.inventory.foreign}
            nodes = [node.without(held[node.name]) if node.name in held else node for node in nodes]
        return PoolSnapshot(self.pool, nodes, self.engine.abilities.places_work, self.error)
