"""Nodes, what a run needs of them and is given, and the machines that a cloud pool can rent."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from rota.model.errors import BadInput, quoted
from rota.model.gpus import GpuRequest, Slot, SlotKind
from rota.model.pools import Labels, Taint
from rota.model.units import parse_span
from rota.model.words import format_cpus, format_size


@dataclass(frozen=True, slots=True)
class Shape:
    """What a run needs on each of its nodes."""

    millicpus: int
    memory: int
    gpus: GpuRequest = field(default_factory=GpuRequest)
    nodes: int = 1
    spot: bool = False  # spot machines, which the cloud may take back

    def __str__(self) -> str:
        gpus = f"{self.gpus}, " if self.gpus.count else ""
        each = f" on each of {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{gpus}{format_cpus(self.millicpus)} and {format_size(self.memory)} of memory{each}"


@dataclass(frozen=True, slots=True)
class Share:
    """The part of one node that an attempt holds. An attempt's shares are its instance."""

    node: str
    millicpus: int
    memory: int
    slots: tuple[str, ...] = ()
    gpueq: Fraction = Fraction(0)


@dataclass(frozen=True, slots=True)
class Bounds:
    """The least and the most that one run may have of a node, as a Kubernetes LimitRange sets them."""

    least_millicpus: int = 0
    most_millicpus: int = sys.maxsize
    least_memory: int = 0
    most_memory: int = sys.maxsize

    def clamp(self, millicpus: int, memory: int) -> tuple[int, int]:
        """Return the nearest millicpus and memory that are within the bounds."""
        return (
            min(max(millicpus, self.least_millicpus), self.most_millicpus),
            min(max(memory, self.least_memory), self.most_memory),
        )


@dataclass(frozen=True)
class Node:
    name: str
    millicpus: int
    memory: int
    slots: tuple[Slot, ...] = ()
    trouble: str | None = None  # why it takes no new run
    gpu_error: str | None = None  # the driver fails, so `slots` is only what was last seen
    notes: tuple[str, ...] = ()  # about hardware that gives no slot
    labels: Labels = ()
    taints: tuple[Taint, ...] = ()
    taken: str | None = None  # what other tenants hold, in words; it is left out of the amounts above
    bounds: Bounds = Bounds()
    partitions: tuple[str, ...] = ()  # the parts of its pool that it is in, by the engine's own names
    is_server: bool = False  # it is the machine that the server runs on
    # By a card's UUID: the number of its group for each kind of link, fastest first (NVLink, PCIe switch, socket).
    groups: Mapping[str, tuple[int, ...]] = field(default_factory=dict, hash=False)

    @cached_property
    def usable(self) -> tuple[tuple[SlotKind, tuple[str, ...]], ...]:
        """The UUIDs of the slots that a new run may have, by kind, smallest kind first."""
        kinds: dict[SlotKind, list[str]] = {}
        for slot in sorted(self.slots, key=lambda slot: slot.kind.gpueq):
            if not slot.trouble:
                kinds.setdefault(slot.kind, []).append(slot.uuid)
        return tuple((kind, tuple(uuids)) for kind, uuids in kinds.items())

    @cached_property
    def kind_number(self) -> Mapping[str, int]:
        """The index in `usable` of each usable slot's kind, by the slot's UUID."""
        return {uuid: number for number, (_, uuids) in enumerate(self.usable) for uuid in uuids}

    def slots_for(self, gpus: GpuRequest) -> list[Slot]:
        return [slot for slot in self.slots if gpus.accepts(slot.kind)]

    def could_hold(self, shape: Shape) -> bool:
        """Return whether one node's worth of `shape` would fit if this node were empty and healthy."""
        return (
            shape.millicpus <= min(self.millicpus, self.bounds.most_millicpus)
            and shape.memory <= min(self.memory, self.bounds.most_memory)
            and shape.gpus.count <= len(self.slots_for(shape.gpus))
        )

    def without(self, foreign: Share) -> "Node":
        """Return the node less what other tenants hold, for the planner.

        A request is still validated against the whole node, since the tenants may leave.
        """
        return replace(
            self,
            millicpus=max(self.millicpus - foreign.millicpus, 0),
            memory=max(self.memory - foreign.memory, 0),
            taken=f"{format_cpus(foreign.millicpus)} and {format_size(foreign.memory)} of memory",
        )

    def describe(self) -> str:
        gpus = f"{describe_slots(self.slots)}, " if self.slots else "no GPUs, "
        whole = f"{gpus}{format_cpus(self.millicpus)} and {format_size(self.memory)} of memory"
        millicpus, memory = self.bounds.clamp(self.millicpus, self.memory)
        if millicpus < self.millicpus or memory < self.memory:
            return f"{whole}, of which its LimitRange allows a run {format_cpus(millicpus)} and {format_size(memory)}"
        return whole


def describe_slots(slots: Iterable[Slot]) -> str:
    kinds = [slot.kind for slot in slots]
    return ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))


@dataclass(frozen=True, slots=True)
class Offer:
    """One type of machine that can be rented in one region, either spot or on demand."""

    type: str
    region: str
    millicpus: int
    memory: int
    gpus: GpuRequest
    spot: bool
    price: int  # millionths of a credit for an hour

    def has(self, gpus: GpuRequest) -> bool:
        """Return whether it has exactly these GPUs. More will not do, since a machine is paid for whole."""
        return gpus.count == self.gpus.count and (not gpus.count or gpus.accepts(SlotKind(self.gpus.model or "")))

    def holds(self, shape: Shape) -> bool:
        fits = shape.millicpus <= self.millicpus and shape.memory <= self.memory
        return fits and shape.spot == self.spot and self.has(shape.gpus)


@dataclass(frozen=True, slots=True)
class Market:
    """What a pool may rent."""

    offers: tuple[Offer, ...]  # cheapest first
    machines: int  # the most that it may rent at once
    gangs: bool = True  # whether one run may have several machines
    buckets: bool = True

    def candidates(self, shape: Shape) -> list[Offer]:
        """Return the cheapest type of machine that holds the shape, in each region that has that type."""
        if not (best := next((offer for offer in self.offers if offer.holds(shape)), None)):
            return []
        return [each for each in self.offers if (each.type, each.gpus, each.spot) == (best.type, best.gpus, best.spot)]

    def highest_rate(self, shape: Shape) -> int:
        return max((offer.price for offer in self.candidates(shape)), default=0) * shape.nodes


@dataclass(frozen=True, slots=True)
class Spill:
    """A value of `--spill`: the pool that a run may move to once it has waited `after` seconds for free capacity."""

    pool: str
    after: int

    @classmethod
    def parse(cls, text: str) -> "Spill":
        pool, _, wait = (part.strip() for part in text.partition(":"))
        if not (pool and wait):
            raise BadInput(f"{quoted(text)} is not a pool and a wait. Write it like aws:30m.")
        return cls(pool, parse_span(wait))


@dataclass(frozen=True, slots=True)
class GpuProcess:
    pid: int
    memory: int | None
    name: str | None = None
    user: str | None = None
    run_id: int | None = None
    draws: bool = False  # it uses the GPU for graphics too


@dataclass(frozen=True, slots=True)
class Reading:
    """How busy a slot is. None is unknown, which is never the same as zero."""

    utilization: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    processes: tuple[GpuProcess, ...] = ()


@dataclass(frozen=True, slots=True)
class Inventory:
    """An engine's latest report of a pool's nodes."""

    nodes: tuple[Node, ...] = ()
    readings: Mapping[str, Reading] = field(default_factory=dict)
    foreign: tuple[Share, ...] = ()  # held by work that is not Rota's; where Rota places work, one for each node
    partitions: tuple[str, ...] = ()  # the engine's own names for parts of the pool, by which a run may ask for it
    market: Market | None = None  # set for a pool that rents its nodes
    listing_gpus: bool = False  # a slow driver has yet to say which GPUs there are
