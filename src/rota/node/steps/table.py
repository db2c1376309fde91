"""The table of an attempt's steps, kept on its first node: which run and where, which wait, and how the others ended.

CPUs and GPUs are numbered from 0 within the attempt's share of each node.
"""

from __future__ import annotations

import signal
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Collection, Sequence

from rota.node.channel import Caller
from rota.node.isolation.cgroups import Cgroup
from rota.node.spool import Node, Step, load

MAX_STEPS = 400  # running or waiting. Each takes a descriptor, of which a supervisor may have only 1,024.
MAX_TASKS = 512  # on each node
_REMEMBERED = 100  # ended steps


@dataclass(frozen=True)
class Need:
    """The resources that srun requests for a step."""

    name: str
    tasks: int
    nodes: list[int]  # those that it may use. It must use the first `required` of them.
    node_count: int
    required: int = 0
    tasks_per_node: int | None = None
    cpus_per_task: int = 1
    gpus_per_task: int | None = None
    gpus_per_node: int | None = None  # with neither, it shares all that the node has
    owns_cpus: bool = False  # exclusively: it never shares them with another step that owns its CPUs
    owns_gpus: bool = False
    overcommit: bool = False


@dataclass(frozen=True)
class Part:
    """A step's tasks on one node. An empty `cpus` or a `gpus` of None means all of them, shared."""

    node: int
    tasks: int
    cpus: list[int] = field(default_factory=list)
    gpus: list[int] | None = None


def place(need: Need, nodes: Sequence[Node], running: Collection[tuple[Need, list[Part]]]) -> list[Part] | None:
    """Choose the nodes, CPUs and GPUs for a step's tasks. Return None if it does not fit beside the running steps."""
    free = {node: _free(need, node, nodes[node], running) for node in need.nodes}
    capacity = {node: _capacity(need, *free[node]) for node in need.nodes}
    optional = sorted(need.nodes[need.required :], key=lambda node: -min(capacity[node], need.tasks))
    chosen = sorted([*need.nodes[: need.required], *optional][: need.node_count])
    if not all(capacity[node] for node in chosen) or sum(capacity[node] for node in chosen) < need.tasks:
        return None
    counts, left = dict.fromkeys(chosen, 0), need.tasks
    while left:
        for node in [node for node in chosen if counts[node] < capacity[node]][:left]:
            counts[node] += 1
            left -= 1
    return [_part(need, node, tasks, *free[node]) for node, tasks in counts.items()]


def _free(
    need: Need, index: int, node: Node, running: Collection[tuple[Need, list[Part]]]
) -> tuple[list[int], list[int]]:
    """Return the CPUs and GPUs that a step could have on a node, the least used first."""
    here = [(other, part) for other, parts in running for part in parts if part.node == index]
    owned_cpus = {cpu for _, part in here if need.owns_cpus for cpu in part.cpus}
    owned_gpus = {gpu for other, part in here if need.owns_gpus and other.owns_gpus for gpu in part.gpus or ()}
    load = Counter(gpu for _, part in here for gpu in part.gpus or ())
    return (
        [cpu for cpu in range(node.cpus) if cpu not in owned_cpus],
        sorted((gpu for gpu in range(len(node.gpus)) if gpu not in owned_gpus), key=load.__getitem__),
    )


def _capacity(need: Need, cpus: list[int], gpus: list[int]) -> int:
    """Return how many of a step's tasks fit on those CPUs and GPUs."""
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


class Kills:
    """Attributes the kernel's out-of-memory kills to steps.

    The kernel counts kills only for the whole job, so this goes by when they came. `tell` is given a step's id and its
    number of kills.
    """

    def __init__(self, cgroup: Cgroup, tell: Callable[[int, int], None]) -> None:
        self._cgroup, self._tell = cgroup, tell
        self._before: dict[int, int] = {}  # for each running step, the count of kills that are not its own
        self._of_steps = 0

    @property
    def outside_steps(self) -> int:
        return self._cgroup.oom_kills() - self._of_steps

    def begin(self, step: int) -> None:
        self._before[step] = self._cgroup.oom_kills()

    def end(self, step: int, failed: bool) -> bool:
        """Return whether a step that has ended ran out of memory. Kills belong to the first step to fail after them."""
        before = self._before.pop(step)
        if not failed or (now := self._cgroup.oom_kills()) <= before:
            return False
        self._before = dict.fromkeys(self._before, now)
        self._of_steps += now - before
        self._tell(step, now - before)
        return True


class StepTable:
    """The waiting, running and ended steps. Each live step is identified by the connection of its srun."""

    def __init__(self, nodes: Sequence[Node], kills: Kills, changed: Callable[[list[Step]], None]) -> None:
        self._nodes, self._kills, self._changed = nodes, kills, changed
        self._waiting: dict[Caller, Need] = {}
        self._placed: dict[Caller, tuple[Need, list[Part]]] = {}
        self._running: dict[Caller, Step] = {}
        self._ended: list[Step] = []
        self._next_id = 0

    @property
    def sruns(self) -> list[Caller]:
        return list(self._running)

    def reserve(self, srun: Caller, asked: dict[str, Any]) -> None:
        need = self._checked(asked)
        if srun in self._waiting or srun in self._running:
            raise ValueError("one connection has one step")
        if refusal := self._refusal(need):
            srun.send({"error": refusal})
        elif len(self._waiting) + len(self._running) >= MAX_STEPS:
            retry_later(srun)
        elif not self._admit(srun, need):
            self._waiting[srun] = need
            srun.send({"waiting": True})

    def finish(self, srun: Caller, exit_code: int = 128 + signal.SIGKILL, number: int | None = signal.SIGKILL) -> None:
        """End a step, and start the waiting ones that now fit.

        The default status is for an srun that died, whose stepds kill the tasks.
        """
        if not (_within(exit_code, 0, 255) and (number is None or _within(number, 1, 64))):
            raise ValueError("that is not an exit status")
        self._waiting.pop(srun, None)
        if step := self._running.pop(srun, None):
            del self._placed[srun]
            starved = self._kills.end(step.id, failed=bool(exit_code))
            ended = replace(step, ended_at=time.time(), exit_code=exit_code, signal=number, out_of_memory=starved)
            self._ended = [*self._ended, ended][-_REMEMBERED:]
            self._publish()
            self._waiting = {other: need for other, need in self._waiting.items() if not self._admit(other, need)}

    def id_of(self, srun: Caller) -> int:
        return self._running[srun].id

    def set_peak_memory(self, step_id: int | None, peak: int) -> None:
        """Record a step's peak memory. Its last process may be reaped before or after its srun reports the end."""

        def measured(step: Step) -> Step:
            return replace(step, peak_memory=peak) if step.id == step_id else step

        self._running = {srun: measured(step) for srun, step in self._running.items()}
        self._ended = list(map(measured, self._ended))
        self._publish()

    def reject_waiting(self, reason: str) -> None:
        while self._waiting:
            self._waiting.popitem()[0].send({"error": reason})

    def _admit(self, srun: Caller, need: Need) -> bool:
        if not (parts := place(need, self._nodes, self._placed.values())):
            return False
        cpus = sum(len(part.cpus) or self._nodes[part.node].cpus for part in parts)
        self._placed[srun] = need, parts
        self._running[srun] = Step(self._next_id, need.name, need.tasks, cpus, time.time())
        self._kills.begin(self._next_id)
        srun.send({"step": self._next_id, "parts": parts})
        self._next_id += 1
        self._publish()
        return True

    def _publish(self) -> None:
        self._changed(sorted([*self._ended, *self._running.values()], key=lambda step: step.id))

    def _refusal(self, need: Need) -> str | None:
        if need.tasks > MAX_TASKS * need.node_count:
            return f"A step may have at most {MAX_TASKS} tasks on each node"
        if not place(replace(need, gpus_per_task=None, gpus_per_node=None), self._nodes, ()):
            return "More processors requested than permitted"
        if not place(need, self._nodes, ()):
            return "Invalid generic resource (gres) specification"
        return None

    def _checked(self, asked: dict[str, Any]) -> Need:
        """Parse and validate a request. It comes from the job, which is not trusted."""
        need, count, most = load(Need, asked), len(self._nodes), 1 << 30
        optional = (need.tasks_per_node, need.gpus_per_task, need.gpus_per_node)
        if not (
            all(_within(node, 0, count - 1) for node in need.nodes)
            and _within(need.node_count, 1, len(need.nodes))
            and len(set(need.nodes)) == len(need.nodes)
            and _within(need.required, 0, need.node_count)
            and _within(need.tasks, need.node_count, most)
            and _within(need.cpus_per_task, 1, most)
            and all(each is None or _within(each, 0, most) for each in optional)
        ):
            raise ValueError("a number is out of range")
        return replace(need, name="".join(char if char.isprintable() else "?" for char in str(need.name)[:64]))


def retry_later(srun: Caller) -> None:
    """Tell srun to try again later, and hang up, so that it holds no descriptor meanwhile."""
    srun.send({"busy": True})
    srun.close()


def _within(value: object, least: int, most: int) -> bool:
    return isinstance(value, int) and least <= value <= most
