"""The settings that an admin may give for this machine. None leaves a value to detection."""

from dataclasses import dataclass, field

from rota.model.gpus import SlotKind
from rota.model.pools import Labels, Taint
from rota.model.storage.mounts import Mount
from rota.model.units import MIB


@dataclass(frozen=True, slots=True)
class ContainerSettings:
    sockets: tuple[str, ...] = ()  # where to look for the daemon
    expected: bool = False  # an admin named it, so its absence is a fault
    cdi_folders: tuple[str, ...] = ("/etc/cdi", "/var/run/cdi")
    mounts: tuple[Mount, ...] = ()  # for every container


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
    containers: ContainerSettings = field(default_factory=ContainerSettings)
    simulated_readings: str | None = None  # a folder, with a file for each slot's UUID
    workspace_paths: bool | None = None  # a plain job is given /workspace and /team
    scratch: str | None = None  # the folder that holds attempts' scratch space
