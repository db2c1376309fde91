"""Works out what a request for tasks, or for so much a GPU, comes to on each node."""

from collections.abc import Sequence
from dataclasses import replace

from rota.model.errors import Refused
from rota.model.gpus import GpuRequest
from rota.model.nodes import Node, Shape
from rota.model.requests import Request, Sizing
from rota.model.units import CORE, GIB, whole_cores
from rota.model.words import format_cpus, format_size
from rota.policy.grants import allowed_nodes, grant


def settle(request: Request, pool: str, nodes: Sequence[Node]) -> Request:
    """The same request in plain amounts, on the fewest nodes that hold it. An amount that it states already stays."""
    if not (sizing := request.sizing):
        return request
    most = max(min(sizing.most_nodes, len(nodes)), request.nodes)
    for count in range(request.nodes, most):
        try:
            return _on(replace(request, nodes=count), sizing, pool, nodes)
        except Refused:
            continue
    return _on(replace(request, nodes=most), sizing, pool, nodes)


def memory_warnings(asked: Request, shape: Shape) -> list[str]:
    """At most sites the default memory grows with the CPUs, so scripts leave it out. Rota's does not."""
    sizing = asked.sizing or Sizing()
    chosen = asked.memory or sizing.memory_per_cpu or sizing.memory_per_gpu or sizing.all_memory or sizing.whole_nodes
    if chosen or shape.gpus.count or shape.memory >= whole_cores(shape.millicpus) * GIB:
        return []
    has = f"{format_cpus(shape.millicpus)} share the default {format_size(shape.memory)} of memory"
    return [f"{has}. Ask for more with --mem or --mem-per-cpu."]


def _on(request: Request, sizing: Sizing, pool: str, nodes: Sequence[Node]) -> Request:
    tasks, gpus = _for_each_node(request, sizing)
    cpus = (1 if sizing.overcommit else tasks) * (request.tasks.cpus or 1)
    if sizing.cpus_per_gpu:
        stated = max(gpus.count * sizing.cpus_per_gpu, 1)
    else:  # whoever asks for memory by the CPU counts on Slurm's one for each task
        stated = cpus if request.tasks.cpus or sizing.memory_per_cpu else 0
    least = max(sizing.least_millicpus, cpus * CORE if cpus > 1 and not stated else 0)
    sized = replace(request, gpus=gpus, millicpus=request.millicpus or stated * CORE or None)
    millicpus = grant(sized, pool, nodes).shape.millicpus
    if not request.millicpus and millicpus < least:
        sized, millicpus = replace(sized, millicpus=least), least
    sized = replace(sized, memory=request.memory or _memory(sizing, millicpus, gpus) or None)
    shape = grant(sized, pool, nodes).shape
    if not (sizing.whole_nodes or sizing.all_memory):
        return sized

    suitable = [node for node in allowed_nodes(request, pool, nodes) if node.could_hold(shape)]
    smallest = min(suitable, key=lambda node: (len(node.slots), node.millicpus, node.memory))
    if not sizing.whole_nodes:
        return replace(sized, memory=sized.memory or smallest.memory)
    # Every run needs some CPU, so one that has them all is alone. It keeps others off the GPUs, so it has those too.
    millicpus, gpus = request.millicpus or smallest.millicpus, GpuRequest(len(smallest.slots_for(gpus)), gpus.model)
    memory = request.memory or min(_memory(sizing, millicpus, gpus) or smallest.memory, smallest.memory)
    alike = tuple(node.name for node in suitable if node.millicpus == smallest.millicpus)
    return replace(sized, millicpus=millicpus, memory=memory, gpus=gpus, only_nodes=alike)


def _memory(sizing: Sizing, millicpus: int, gpus: GpuRequest) -> int:
    return (sizing.memory_per_cpu or 0) * whole_cores(millicpus) + (sizing.memory_per_gpu or 0) * gpus.count


def _for_each_node(request: Request, sizing: Sizing) -> tuple[int, GpuRequest]:
    """Tasks and GPUs. Nodes are given equal shares, so an uneven division rounds up."""

    def share(total: int, parts: int = request.nodes) -> int:
        return -(-total // parts)

    asked, gpus = request.tasks, request.gpus.count
    tasks = share(asked.count) if asked.count else asked.per_node
    gpus = max(share(gpus) if sizing.gpus_in_all else gpus, (asked.gpus or 0) * (tasks or 1))
    if sizing.tasks_per_gpu:
        gpus = gpus or share(tasks or 1, sizing.tasks_per_gpu)
        tasks = tasks or gpus * sizing.tasks_per_gpu
    return tasks or 1, replace(request.gpus, count=gpus)
