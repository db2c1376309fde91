"""Which nodes, CPUs and GPUs a step's tasks get. CPUs and GPUs are numbered from 0 within the attempt's share."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Collection, Sequence

from rota.supervisor.spool import Node


@dataclass(frozen=True)
class Need:
    name: str
    tasks: int
    nodes: list[int]  # those that it may use, of which the first `required` must be
    node_count: int
    required: int = 0
    tasks_per_node: int | None = None
    cpus_per_task: int = 1
    gpus_per_task: int | None = None
    gpus_per_node: int | None = None  # with neither, it shares all that the node has
    owns_cpus: bool = False  # it waits for other owners, and they for it
    owns_gpus: bool = False
    overcommit: bool = False


@dataclass(frozen=True)
class Part:
    """A step on one node. An empty `cpus` or a `gpus` of None is all of them, shared."""

    node: int
    tasks: int
    cpus: list[int] = field(default_factory=list)
    gpus: list[int] | None = None


def place(need: Need, nodes: Sequence[Node], running: Collection[tuple[Need, list[Part]]]) -> list[Part] | None:
    """None if it does not fit beside the running steps."""
    free = {node: _free(need, node, nodes[node], running) for node in need.nodes}
    room = {node: _room(need, *free[node]) for node in need.nodes}
    optional = sorted(need.nodes[need.required :], key=lambda node: -min(room[node], need.tasks))
    chosen = sorted([*need.nodes[: need.required], *optional][: need.node_count])
    if not all(room[node] for node in chosen) or sum(room[node] for node in chosen) < need.tasks:
        return None
    counts, left = dict.fromkeys(chosen, 0), need.tasks
    while left:
        for node in [node for node in chosen if counts[node] < room[node]][:left]:
            counts[node] += 1
            left -= 1
    return [_part(need, node, tasks, *free[node]) for node, tasks in counts.items()]


def _free(
    need: Need, index: int, node: Node, running: Collection[tuple[Need, list[Part]]]
) -> tuple[list[int], list[int]]:
    """The CPUs and GPUs that it could have there, the least used first."""
    here = [(other, part) for other, parts in running for part in parts if part.node == index]
    owned_cpus = {cpu for _, part in here if need.owns_cpus for cpu in part.cpus}
    owned_gpus = {gpu for other, part in here if need.owns_gpus and other.owns_gpus for gpu in part.gpus or ()}
    load = Counter(gpu for _, part in here for gpu in part.gpus or ())
    return (
        [cpu for cpu in range(node.cpus) if cpu not in owned_cpus],
        sorted((gpu for gpu in range(len(node.gpus)) if gpu not in owned_gpus), key=load.__getitem__),
    )


def _room(need: Need, cpus: list[int], gpus: list[int]) -> int:
    """For how many tasks."""
    if len(gpus) < (need.gpus_per_node or 0):
        return 0
    limits = [need.tasks_per_node or need.tasks]
    if not need.overcommit:
        limits.append(len(cpus) // need.cpus_per_task)
    if need.gpus_per_task:
        limits.append(len(gpus) // need.gpus_per_task)
    return min(limits)


def _part(need: Need, node: int, tasks: int, cpus: list[int], gpus: list[int]) -> Part:
    gpu_count = need.gpus_per_node if need.gpus_per_task is None else tasks * need.gpus_per_task
    return Part(
        node,
        tasks,
        cpus[: tasks * need.cpus_per_task] if need.owns_cpus and not need.overcommit else [],
        None if gpu_count is None else sorted(gpus[:gpu_count]),
    )
