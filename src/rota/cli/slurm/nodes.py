"""Nodes, as Slurm would tell of them."""

from __future__ import annotations

import re

from rota.cli.slurm import units

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from rota.cli.slurm.server_state import ServerState
    from rota.client.calls import Json

SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


class Host:
    def __init__(self, node: Json) -> None:
        self.node = node
        self.name: str = node["name"]
        self.pool: str = node["pool"]
        self.cpus = units.whole(node["cpus"])
        self.cpus_held = min(units.whole(node["cpus_held"]), self.cpus)
        self.memory_free: int = max(node["memory"] - node["memory_held"], 0)
        self.closed = node["state"] in ("closed", "unreachable")
        self.use = "idle" if not self.cpus_held else "allocated" if node["cpus_held"] >= node["cpus"] else "mixed"

    @property
    def state(self) -> str:
        if self.node["state"] == "unreachable":
            return "down*"
        return self.use if not self.closed else "draining" if self.cpus_held else "drained"

    @property
    def gres(self) -> str:
        return ",".join(f"gpu:{kind}:{len(slots)}" for kind, slots in self._kinds().items()) or units.NULL

    @property
    def gres_used(self) -> str:
        held = {kind: [at for at, slot in slots if slot["run"]] for kind, slots in self._kinds().items()}
        parts = (f"gpu:{kind}:{len(used)}(IDX:{units.ranges(used) or 'N/A'})" for kind, used in held.items())
        return ",".join(parts) or units.NULL

    def _kinds(self) -> dict[str, list[tuple[int, Json]]]:
        """Its numbered slots, by the type that `--gres=gpu:TYPE:1` would name."""
        kinds: dict[str, list[tuple[int, Json]]] = {}
        for at, slot in enumerate(self.node["slots"]):
            kinds.setdefault(re.sub(r"\s+", "_", slot["profile"] or slot["model"]).lower(), []).append((at, slot))
        return kinds

    def slots_among(self, uuids: Container[str]) -> dict[str, list[int]]:
        """Return the numbers of those of its slots, by their type."""
        found = {kind: [at for at, slot in slots if slot["uuid"] in uuids] for kind, slots in self._kinds().items()}
        return {kind: numbers for kind, numbers in found.items() if numbers}


def hosts_of(cluster: ServerState) -> list[Host]:
    return [Host(node) for node in cluster.transport.get("/nodes")]
