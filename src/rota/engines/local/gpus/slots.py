"""Turns what the driver found into slots, each with its devices and its place in the machine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rota.engines.local.cores import near_device
from rota.model.gpus import Slot, SlotKind
from rota.model.nodes import GpuProcess, Reading
from rota.node.gpus import model
from rota.node.gpus.model import Card, Device, Link


@dataclass(frozen=True, slots=True)
class Gpu:
    slot: Slot
    card: str = ""  # the UUID of the card that it is, or is part of
    devices: frozenset[Device] = frozenset()  # what a process opens to use it
    neighbours: frozenset[Device] = frozenset()  # those of its card's instances, even of ones yet to be made
    reading: Reading = field(default_factory=Reading)
    near: frozenset[int] = frozenset()  # the CPUs of its own socket or NUMA node; empty if that is unknown

    @property
    def separable(self) -> bool:
        """Whether denying devices is enough to leave a process with this slot alone."""
        return bool(self.neighbours if self.slot.kind.profile else self.devices)


def gpus_on(card: Card, readings: Mapping[str, model.Reading]) -> Iterator[Gpu]:
    """Yield the whole card, or each of its instances. Raises BadInput for a profile that cannot be read."""
    near = near_device(card.pci) if card.pci else frozenset()
    if not card.slices:
        slot = Slot(card.uuid, SlotKind(card.model), card.index)
        yield Gpu(slot, card.uuid, frozenset(card.devices), reading=_reading(readings[card.uuid]), near=near)
    for instance in card.instances:
        slot = Slot(instance.uuid, SlotKind.mig(card.model, instance.profile, card.slices), card.index)
        devices, neighbours = frozenset([*card.devices, *instance.devices]), frozenset(card.instance_devices)
        yield Gpu(slot, card.uuid, devices, neighbours, _reading(readings[instance.uuid]), near)


def link_groups(links: Mapping[str, Mapping[str, Link]]) -> dict[str, tuple[int, ...]]:
    """Return `Node.groups`: each card's group for each kind of link, such that all in a group share that link.

    A kind is left out if it tells no cards apart, as when all are on one socket.
    """
    levels = []
    for kind in Link._fields:
        groups: list[list[str]] = []
        for card in links:
            linked = {other for other, to in links.items() if card in to and getattr(to[card], kind)}
            if group := next((each for each in groups if linked.issuperset(each)), None):
                group.append(card)
            else:
                groups.append([card])
        if 1 < len(groups) < len(links):
            levels.append({card: number for number, group in enumerate(groups) for card in group})
    return {card: tuple(level[card] for level in levels) for card in links if levels}


def _reading(found: model.Reading) -> Reading:
    processes = tuple(GpuProcess(each.pid, each.memory, draws=each.draws) for each in found.processes)
    return Reading(found.utilization, found.memory_used, found.memory_total, processes)
