"""What a vendor's driver says about a node's GPUs. None is unknown, which is never the same as zero."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class DriverError(Exception):
    """There are GPUs, or should be, but they cannot be used. The message says why, as part of a sentence."""


class Device(NamedTuple):
    major: int
    minor: int


@dataclass(frozen=True)
class Instance:
    """A part of a card that the hardware keeps apart, such as a MIG instance."""

    uuid: str
    profile: str
    devices: list[Device]  # what a process opens to use it, beside its card's


@dataclass(frozen=True)
class Card:
    uuid: str
    index: int
    model: str
    pci: str | None  # its name in /sys/bus/pci/devices
    devices: list[Device]  # what a process opens to use it
    persistent: bool | None  # it stays started while no process has it open
    unified_memory: bool = False  # it has no memory of its own, and uses the machine's
    slices: int = 0  # how many its instances can have together; 0 unless it is split into instances
    instances: list[Instance] = field(default_factory=list)
    instance_devices: list[Device] = field(default_factory=list)  # even those of instances yet to be made


@dataclass(frozen=True)
class Discovery:
    cards: list[Card] = field(default_factory=list)  # those that answer
    failed: dict[int, str] = field(default_factory=dict)  # why each of the others does not, by index
    driver: str | None = None  # its version
    kernel_module: bool = False  # the driver is one of this kernel's, and not a host's as under WSL


@dataclass(frozen=True)
class Process:
    """A process that computes on a GPU."""

    pid: int
    memory: int | None
    draws: bool = False  # it uses the GPU for graphics too


@dataclass(frozen=True)
class Reading:
    utilization: int | None = None  # percent
    memory_used: int | None = None
    memory_total: int | None = None
    processes: list[Process] = field(default_factory=list)


class Link(NamedTuple):
    """What two cards share, from the fastest way between them to the slowest."""

    direct: bool  # a link of their own, such as NVLink
    switch: bool  # PCIe switches, with no need to cross the CPU
    socket: bool
