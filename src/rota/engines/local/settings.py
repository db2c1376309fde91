"""What an admin may say about this machine. None leaves it to detection."""

from dataclasses import dataclass

from rota.model.computes import Labels, Taint
from rota.model.gpus import SlotKind
from rota.model.units import MIB


@dataclass(frozen=True, slots=True)
class Settings:
    millicpus: int | None = None
    memory: int | None = None
    simulated_cards: tuple[tuple[SlotKind, ...], ...] | None = None
    max_processes: int | None = None
    outside_memory: int = 64 * MIB  # an outside process that holds less does not keep a GPU from runs
    ignore_processes: tuple[str, ...] = ()
    labels: Labels = ()
    taints: tuple[Taint, ...] = ()
    enabled: bool = True  # otherwise the pool has no node
