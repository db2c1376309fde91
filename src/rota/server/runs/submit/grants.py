"""Works out a request's CPUs, memory and GPUs on a pool's nodes, and refuses a request that could never fit.

`resolve_sizing` turns Slurm's indirect options, such as --ntasks, into amounts for each node. `grant` then fills in
what is still open.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from rota.model.errors import NotFound, Refused, Unavailable, quoted
from rota.model.gpus import ANY_MIG, GpuRequest
from rota.model.nodes import Node, Shape
from rota.model.requests import Grant, Request, Sizing
from rota.model.units import CORE, GIB, MIB, whole_cores
from rota.model.words import counted, format_cpus, format_duration, format_size, listed

_GPU_RUNS_SHARE = Fraction(9, 10)  # the rest of a node stays free for work without a GPU
DEFAULT_MEMORY = 4 * GIB  # of a run without a GPU


def allowed_nodes(request: Request, pool: str, nodes: Sequence[Node]) -> Sequence[Node]:
    """Return the nodes that --nodelist and --exclude allow.

    A name to exclude need not exist, since a script may have been written for another cluster.
    """
    if not (request.only_nodes or request.avoid_nodes):
        return nodes
    names = [node.name for node in nodes]
    if unknown := sorted(set(request.only_nodes).difference(names)):
        raise NotFound(f"Pool {pool} has no node {quoted(unknown[0])}. Its nodes are: {listed(names)}.")
    if not (allowed := set(request.only_nodes or names).difference(request.avoid_nodes)):
        raise Refused(f"This can never fit: it excludes every node that it could have in pool {pool}.")
    return [node for node in nodes if node.name in allowed]


def grant(request: Request, pool: str, nodes: Sequence[Node]) -> Grant:
    """Return the request's grant on these nodes, with defaults for the CPUs and memory that it left open."""
    pool_size, nodes = len(nodes), allowed_nodes(request, pool, nodes)
    gpus = _choose_gpus(request.gpus, nodes)
    least = Shape(request.millicpus or 1, request.memory or 1, gpus, request.nodes)
    suitable = [node for node in nodes if node.could_hold(least)]
    if len(suitable) < request.nodes:
        raise _refusal(request, pool, nodes)
    defaults = [_defaults(node, gpus) for node in suitable]
    millicpus, memory = min(cpus for cpus, _ in defaults), min(size for _, size in defaults)
    millicpus, memory = suitable[0].bounds.clamp(request.millicpus or millicpus, request.memory or memory)
    shape = replace(least, millicpus=millicpus, memory=memory)
    gpueq = max(sum(_gpueqs(node, gpus)[::-1][: gpus.count], Fraction(0)) for node in suitable)
    names = tuple(node.name for node in nodes) if request.only_nodes or len(nodes) < pool_size else ()
    return Grant(pool, shape, request.time, gpueq * request.nodes, nodes=names)


def cautions(granted: Grant) -> list[str]:
    """Return warnings about a grant for its owner."""
    shape = granted.shape
    if shape.gpus.count > 1 and granted.gpueq < shape.gpus.count * shape.nodes:
        return ["With most drivers one process sees only one MIG instance. Start a process for each."]
    return []


def time_warnings(asked: Request, granted: Grant) -> list[str]:
    """Warn a run that asked for no time limit and has one, or for a signal before a limit that it lacks."""
    if asked.early_signal and not granted.time:
        return ["--signal is sent only before a time limit, and this job has none. Give it one with --time."]
    if not (asked.unlimited_time and granted.time):
        return []
    limit = format_duration(granted.time)
    return [
        f"--time asks for no limit, but your max_runtime is {limit}, so it is stopped then. An admin can raise that."
    ]


def _choose_gpus(gpus: GpuRequest, nodes: Sequence[Node]) -> GpuRequest:
    """Return the GPUs to look for. `--gpus 1` means a whole card, or any MIG instance if every card is split."""
    if gpus == GpuRequest(1):
        split = {bool(slot.kind.profile) for node in nodes for slot in node.slots if not slot.kind.shared}
        if split == {True}:
            return GpuRequest(1, ANY_MIG)
    return gpus


def _gpueqs(node: Node, gpus: GpuRequest) -> list[Fraction]:
    """Return the GPU-equivalents of the node's slots that suit the request, smallest first."""
    return sorted(slot.kind.gpueq for slot in node.slots_for(gpus)) if gpus.count else []


def _defaults(node: Node, gpus: GpuRequest) -> tuple[int, int]:
    """Return the default millicpus and memory on a node, which for a run with GPUs is their share of the node."""
    if not gpus.count:
        return min(CORE, node.millicpus), min(DEFAULT_MEMORY, node.memory)
    # A node's other extended resources may be no accelerators at all.
    accelerators = [slot for slot in node.slots if "/" not in slot.kind.model or gpus.accepts(slot.kind)]
    part = _GPU_RUNS_SHARE * sum(_gpueqs(node, gpus)[: gpus.count]) / sum(slot.kind.gpueq for slot in accelerators)
    millicpus = int(node.millicpus * part)
    # Whole cores where there are enough. Otherwise runs share cores, so that no GPU idles for want of one.
    millicpus = millicpus // CORE * CORE or max(millicpus, 1)
    return millicpus, max(int(node.memory * part) // MIB, 1) * MIB


def _refusal(request: Request, pool: str, nodes: Sequence[Node]) -> Refused | Unavailable:
    """Return the error for a request that these nodes cannot hold."""
    if request.gpus.count and (broken := next((node for node in nodes if node.gpu_error), None)):
        return Unavailable(f"The GPU driver on {broken.name} is failing: {broken.gpu_error}. Run `rota doctor`.")
    asked = [
        str(request.gpus) if request.gpus.count else "",
        format_cpus(request.millicpus) if request.millicpus else "",
        f"{format_size(request.memory)} of memory" if request.memory else "",
    ]
    need = " and ".join(filter(None, asked))
    if request.nodes > 1:
        need = f"{request.nodes} nodes" + (f" with {need} each" if need else "")
    kinds = Counter(node.describe() for node in nodes)
    has = listed((f"{counted(count, 'node')} with {kind}" for kind, count in kinds.items()), 3) or "no nodes"
    hint = "Ask for no more than that."
    if request.gpus.count and not any(node.slots for node in nodes):
        hint = (
            "Leave out --gpus, or set simulated_gpus in the config.toml that `rota doctor` names, "
            "and run `rota server restart`."
        )
    elif request.gpus.count and (shared := [slot.kind for node in nodes for slot in node.slots if slot.kind.shared]):
        hint = f"A shared GPU is not a whole one. A run may have one on each node, with --gpus {shared[0].profile}:1."
    elif request.gpus.model and not any(node.slots_for(request.gpus) for node in nodes):
        hint = f"None of its GPUs is of the model {quoted(request.gpus.model)}. Name one that it has."
    return Refused(f"This can never fit: it needs {need or 'a node'}, and pool {pool} has {has}.\n{hint}")


def resolve_sizing(request: Request, pool: str, nodes: Sequence[Node]) -> Request:
    """Return the request with plain amounts for each node, on the fewest nodes that hold it.

    An amount that it states already stays.
    """
    if not (sizing := request.sizing):
        return request
    most = max(min(sizing.most_nodes, len(nodes)), request.nodes)
    for count in range(request.nodes, most):
        try:
            return _sized_for_node_count(replace(request, nodes=count), sizing, pool, nodes)
        except Refused:
            continue
    return _sized_for_node_count(replace(request, nodes=most), sizing, pool, nodes)


def memory_warnings(asked: Request, shape: Shape) -> list[str]:
    """Warn a Slurm job that has many CPUs and only the default memory.

    On most clusters the default memory grows with the CPUs, so scripts leave it out. Rota's does not.
    """
    sizing = asked.sizing or Sizing()
    chosen = asked.memory or sizing.memory_per_cpu or sizing.memory_per_gpu or sizing.all_memory or sizing.whole_nodes
    if chosen or shape.gpus.count or shape.memory >= whole_cores(shape.millicpus) * GIB:
        return []
    has = f"{format_cpus(shape.millicpus)} share the default {format_size(shape.memory)} of memory"
    return [f"{has}. Ask for more with --mem or --mem-per-cpu."]


def _sized_for_node_count(request: Request, sizing: Sizing, pool: str, nodes: Sequence[Node]) -> Request:
    """Return the request with plain amounts, for exactly `request.nodes` nodes."""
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
        return replace(sized, memory=sized.memory or min(smallest.memory, smallest.bounds.most_memory))
    # Every run needs some CPU, so a run that has all CPUs is alone on its node.
    # Since that keeps others off the GPUs, it is granted those too.
    millicpus, gpus = request.millicpus or smallest.millicpus, GpuRequest(len(smallest.slots_for(gpus)), gpus.model)
    memory = request.memory or min(_memory(sizing, millicpus, gpus) or smallest.memory, smallest.memory)
    alike = tuple(node.name for node in suitable if node.millicpus == smallest.millicpus)
    return replace(sized, millicpus=millicpus, memory=memory, gpus=gpus, only_nodes=alike)


def _memory(sizing: Sizing, millicpus: int, gpus: GpuRequest) -> int:
    return (sizing.memory_per_cpu or 0) * whole_cores(millicpus) + (sizing.memory_per_gpu or 0) * gpus.count


def _for_each_node(request: Request, sizing: Sizing) -> tuple[int, GpuRequest]:
    """Return the tasks and GPUs for each node. Nodes get equal shares, so an uneven division rounds up."""

    def share(total: int, parts: int = request.nodes) -> int:
        return -(-total // parts)

    asked, gpus = request.tasks, request.gpus.count
    tasks = share(asked.count) if asked.count else asked.per_node
    gpus = max(share(gpus) if sizing.gpus_in_all else gpus, (asked.gpus or 0) * (tasks or 1))
    if sizing.tasks_per_gpu:
        gpus = gpus or share(tasks or 1, sizing.tasks_per_gpu)
        tasks = tasks or gpus * sizing.tasks_per_gpu
    return tasks or 1, replace(request.gpus, count=gpus)
