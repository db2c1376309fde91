"""The combinations of a node's slots that can make up a shape. Identical nodes share the cached answers."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from rota.model.gpus import GpuRequest, SlotKind
from rota.model.nodes import Node
from rota.planner.timeline import pack

_MAX_MIXES = 64


class SlotChoice(NamedTuple):
    """One mix of a node's slot kinds that makes up a shape."""

    need: int  # the CPUs, memory and slots, packed as timeline.py describes
    counts: tuple[int, ...]  # of each kind of slot


class Layout:
    """What a node has when it is empty. Compared by identity, which keeps it a cheap key."""

    __slots__ = ("capacity", "memory", "millicpus", "stock")

    def __init__(self, millicpus: int, memory: int, stock: tuple[tuple[SlotKind, int], ...]) -> None:
        self.millicpus, self.memory, self.stock = millicpus, memory, stock
        self.capacity = pack(millicpus, memory, [count for _, count in stock])


_layout = lru_cache(maxsize=1024)(Layout)


def layout_of(node: Node) -> Layout:
    return _layout(node.millicpus, node.memory, tuple([(kind, len(uuids)) for kind, uuids in node.usable]))


@lru_cache(maxsize=16384)
def slot_choices(layout: Layout, millicpus: int, memory: int, gpus: int, model: str | None) -> tuple[SlotChoice, ...]:
    """Return the choices that fit an empty node of this layout, best first."""
    if millicpus > layout.millicpus or memory > layout.memory:
        return ()
    return tuple([SlotChoice(pack(millicpus, memory, mix), mix) for mix in _best_mixes(layout, gpus, model)])


@lru_cache(maxsize=4096)
def _best_mixes(layout: Layout, gpus: int, model: str | None) -> tuple[tuple[int, ...], ...]:
    """Return the counts by kind of slot that add up to `gpus`.

    Slots of one kind come before mixes, since a mix runs at the pace of its slowest card.
    """
    request = GpuRequest(gpus, model)
    stock = tuple(count if request.accepts(kind) else 0 for kind, count in layout.stock)
    kinds = range(len(stock))
    unmixed = [tuple(gpus if at == kind else 0 for at in kinds) for kind in kinds if gpus <= stock[kind]]
    return tuple(dict.fromkeys([*unmixed, *islice(_mixes(gpus, stock), _MAX_MIXES)]))


def best_linked(free: list[str], count: int, groups: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Choose `count` of these free slots, as closely linked as they can be. `groups` is `Node.groups`.

    For each kind of link, fastest first, it keeps to the smallest group that has enough, which leaves the larger ones
    whole for larger runs. Links only decide which slots a run gets, and never make it wait.
    """

    def split(level: int) -> list[list[str]]:
        found: dict[tuple[int, ...], list[str]] = {}
        for uuid in free:
            found.setdefault(groups.get(uuid, ())[level : level + 1], []).append(uuid)
        return list(found.values())

    levels = range(max(map(len, groups.values())))
    for level in levels:
        free = min((group for group in split(level) if len(group) >= count), key=len, default=free)
    for level in reversed(levels):  # a run that must span groups takes the largest, whole
        free = [uuid for group in sorted(split(level), key=len, reverse=True) for uuid in group]
    return sorted(free[:count], key=[*groups, *free].index)


def _mixes(count: int, stock: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if not stock:
        if not count:
            yield ()
        return
    for first in range(min(count, stock[0]), max(count - sum(stock[1:]), 0) - 1, -1):
        for rest in _mixes(count - first, stock[1:]):
            yield (first, *rest)
