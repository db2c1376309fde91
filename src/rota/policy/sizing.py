"""Works out what a request for tasks, or for so much a GPU, comes to on each node."""

from collections.abc import Sequence
from dataclasses import replace

from rota.model.errors import Refused
from rota.model.gpus import GpuRequest
from rota.model.nodes import Node
from rota.model.requests import Request, Sizing
from rota.model.units import CORE, whole_cores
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


def _on(request: Request, sizing: Sizing, pool: str, nodes: Sequence[Node]) -> Request:
    tasks, gpus = _for_each_node(request, sizing)
    cpus = (1 if sizing.overcommit else tasks) * (request.tasks.cpus or 1)
    stated = max(gpus.count * sizing.cpus_per_gpu, 1) if sizing.cpus_per_gpu else request.tasks.cpus and cpus
    sized = replace(request, gpus=gpus, millicpus=request.millicpus or (stated and stated * CORE))
    shape = grant(sized, pool, nodes).shape
    least = max(sizing.least_millicpus, cpus * CORE if cpus > 1 and not stated else 0)
    if not request.millicpus and shape.millicpus < least:
        sized = replace(sized, millicpus=least)
    per_cpu, per_gpu = sizing.memory_per_cpu or 0, sizing.memory_per_gpu or 0
    memory = per_cpu * whole_cores(sized.millicpus or shape.millicpus) + per_gpu * gpus.count
    sized = replace(sized, memory=request.memory or memory or None)
    shape = grant(sized, pool, nodes).shape
    if not (sizing.whole_nodes or sizing.all_memory):
        return sized

    suitable = [node for node in allowed_nodes(request, pool, nodes) if node.could_hold(shape)]
    smallest = min(suitable, key=lambda node: (len(node.slots), node.millicpus, node.memory))
    sized = replace(sized, memory=sized.memory or smallest.memory)
    if not sizing.whole_nodes:
        return sized
    # Every run needs some CPU, so one that has them all is alone. It keeps others off the GPUs, so it has those too.
    all_gpus = GpuRequest(len(smallest.slots_for(gpus)), gpus.model)
    alike = tuple(node.name for node in suitable if node.millicpus == smallest.millicpus)
    return replace(sized, millicpus=request.millicpus or smallest.millicpus, gpus=all_gpus, only_nodes=alike)


def _for_each_node(request: Request, sizing: Sizing) -> tuple[int, GpuRequest]:
    """Tasks and GPUs. Nodes are given equal shares, so an uneven division rounds up."""

    def share(total: int, parts: int = request.nodes) -> int:
        return -(-total // parts)

    asked, gpus = request.tasks, request.gpus.count
    tasks = share(asked.count) if asked.count else asked.per_node
    if asked.gpus:
        gpus = asked.gpus * (tasks or 1)
    elif sizing.gpus_in_all:
        gpus = share(gpus)
    if sizing.tasks_per_gpu:
        gpus = gpus or share(tasks or 1, sizing.tasks_per_gpu)
        tasks = tasks or gpus * sizing.tasks_per_gpu
    return tasks or 1, replace(request.gpus, count=gpus)
