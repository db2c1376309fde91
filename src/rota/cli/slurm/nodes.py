"""Presents Rota's nodes in Slurm's terms."""

from __future__ import annotations

import re

from rota.cli.slurm import units

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from rota.cli.slurm.server_state import ServerState
    from rota.wire.pools import NodeView, SlotView

SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


class Node:
    """A node, with Slurm's state and GRES. `info` is the node as the API gave it."""

    def __init__(self, node: NodeView) -> None:
        self.info = node
        self.name: str = node["name"]
        self.pool: str = node["pool"]
        self.cpus = units.whole_cpus(node["cpus"])
        self.cpus_held = min(units.whole_cpus(node["cpus_held"]), self.cpus)
        self.memory_free: int = max(node["memory"] - node["memory_held"], 0)
        self.closed = node["state"] in ("closed", "unreachable")
        self.use = "idle"
        if self.cpus_held:
            self.use = "allocated" if node["cpus_held"] >= node["cpus"] else "mixed"

    @property
    def state(self) -> str:
        if self.info["state"] == "unreachable":
            return "down*"
        if self.closed:
            return "draining" if self.cpus_held else "drained"
        return self.use

    @property
    def gres(self) -> str:
        return ",".join(f"gpu:{kind}:{len(slots)}" for kind, slots in self._slots_by_type().items()) or units.NULL

    @property
    def gres_used(self) -> str:
        held = {kind: [at for at, slot in slots if slot["run"]] for kind, slots in self._slots_by_type().items()}
        parts = (f"gpu:{kind}:{len(used)}(IDX:{units.ranges(used) or 'N/A'})" for kind, used in held.items())
        return ",".join(parts) or units.NULL

    def _slots_by_type(self) -> dict[str, list[tuple[int, SlotView]]]:
        """Return the slots with their numbers, by the type that `--gres=gpu:TYPE:1` would name."""
        kinds: dict[str, list[tuple[int, SlotView]]] = {}
        for at, slot in enumerate(self.info["slots"]):
            kinds.setdefault(re.sub(r"\s+", "_", slot["profile"] or slot["model"]).lower(), []).append((at, slot))
        return kinds

    def slots_among(self, uuids: Container[str]) -> dict[str, list[int]]:
        """Return the numbers of this node's slots that have one of the UUIDs, by type."""
        found = {
            kind: [at for at, slot in slots if slot["uuid"] in uuids] for kind, slots in self._slots_by_type().items()
        }
        return {kind: numbers for kind, numbers in found.items() if numbers}


def fetch_nodes(cluster: ServerState) -> list[Node]:
    return [Node(node) for node in cluster.transport.get("/nodes")]
