"""Parses the Slurm options that say how much a job needs, and the values that only Slurm's options have."""

import re
from collections.abc import Iterator
from dataclasses import replace
from signal import Signals

from rota.model.errors import BadInput, BadOption, quoted
from rota.model.gpus import GpuRequest
from rota.model.requests import EarlySignal, Request, Sizing, Tasks
from rota.model.units import CORE, MIB, parse_count, parse_size
from rota.server.runs.submit.fields import memory_size
from rota.slurm_syntax import hostlists
from rota.slurm_syntax.choices import Choices
from rota.slurm_syntax.values import gpus_in

MAX_COUNT = 100_000
SHARED_WITH_OWN = ("user", "mcs")  # the values of --exclusive that only keep other people off
_GPU_OPTIONS = ("gpus-per-task", "gpus", "gpus-per-node", "gres")
_OTHER_GRES = re.compile(r"(?!(?:gres[:/])?(?:gpu|mps|shard|none)(?::|$))[a-z][\w/:.-]*", re.IGNORECASE)


def count(text: str) -> int:
    return parse_count(text, 1, MAX_COUNT)


def node_range(text: str) -> tuple[int, int]:
    """Return the fewest and the most nodes, from `2` or `2-4`."""
    least, dash, most = text.partition("-")
    fewest = count(least)
    return fewest, parse_count(most, fewest, MAX_COUNT) if dash else fewest


def other_gres(text: str) -> list[str]:
    """Return the items of a --gres that are a site's own resources, such as lscratch:10, and no GPU or part of one."""
    return [item for item in text.split(",") if _OTHER_GRES.fullmatch(item.strip())]


def gres(text: str) -> GpuRequest:
    others = other_gres(text)
    rest = [item for item in text.split(",") if item not in others]
    gpus = gpus_in(",".join(rest) if rest else "none")
    try:
        return GpuRequest.parse(gpus)
    except BadInput:
        why = " Variables are not expanded in a directive." if "$" in text else ""
        raise BadInput(f"{quoted(text)} is not a GPU request.{why} Write it like gpu:2 or gpu:a100:2.") from None


def early_signal(text: str) -> EarlySignal:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(?:SIG)?([A-Z0-9]{1,9})(?:@([0-9]{1,5}))?", text.strip().upper())
    numbers = {name: each.value for each in Signals for name in (each.name.removeprefix("SIG"), str(each.value))}
    if not match or match[2] not in numbers:
        raise BadInput(f"{quoted(text)} is not a signal and a number of seconds. Write it like USR1@90 or B:TERM@300.")
    return EarlySignal(numbers[match[2]], int(match[3] or 60), "B" in (match[1] or ""))


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise BadInput(f"{quoted(text)} is neither yes nor no.")
    return text.lower() == "yes"


def with_resources(request: Request, choices: Choices) -> Request:
    """Return the request with the nodes, tasks, GPUs, CPUs and memory that Slurm's options ask for."""

    def number(name: str) -> int | None:
        return choices.read(name, count, BadOption)

    per_task, per_node, in_all, model = _gpus(choices)
    tasks = Tasks(number("ntasks"), number("ntasks-per-node"), number("cpus-per-task"), per_task or None)
    if per_task and not (tasks.count or tasks.per_node):  # as many as the GPUs allow
        tasks = replace(tasks, count=in_all // per_task or None, per_node=per_node // per_task or None)
    only = tuple(dict.fromkeys(choices.read("nodelist", hostlists.expand) or ()))
    fewest, most = _nodes(choices, tasks, len(only))
    gpus_in_all = in_all > per_node * fewest  # scripts often ask for GPUs in two ways, and the larger counts
    gpus = in_all if gpus_in_all else per_node or per_task
    memory_option = choices.only_one("mem", "mem-per-cpu", "mem-per-gpu")
    memory = choices.read(memory_option, _memory, BadOption) if memory_option else None
    gpu_counts = {"gpus-per-task": per_task, "gpus": in_all, _gpus_per_node_option(choices): per_node}
    return replace(
        request,
        gpus=GpuRequest(gpus, model),
        nodes=fewest,
        tasks=tasks,
        memory=memory if memory and memory_option == "mem" else None,
        only_nodes=only,
        avoid_nodes=tuple(choices.read("exclude", hostlists.expand) or ()),
        sizing=Sizing(
            most_nodes=most,
            gpus_in_all=gpus_in_all,
            tasks_per_gpu=number("ntasks-per-gpu"),
            least_millicpus=(number("mincpus") or 0) * CORE,
            cpus_per_gpu=number("cpus-per-gpu")
            if choices.only_one("cpus-per-task", "cpus-per-gpu") == "cpus-per-gpu"
            else None,
            overcommit="overcommit" in choices,
            memory_per_cpu=memory if memory_option == "mem-per-cpu" else None,
            memory_per_gpu=memory if memory_option == "mem-per-gpu" else None,
            all_memory=memory == 0,
            # With `user` or `mcs` it asks to keep other people off, which a job's own isolation stands in for.
            whole_nodes=choices.text("exclusive") not in (None, *SHARED_WITH_OWN),
            node_range="nodes" in choices and most > fewest,
            gpu_options=tuple((name, number) for name, number in gpu_counts.items() if number),
        ),
    )


def resource_warnings(choices: Choices) -> Iterator[str]:
    """Yield a warning for each option that loses to another, or that needs one which is missing."""
    per_task, per_node, in_all, model = _gpus(choices)
    if not (per_task or per_node or in_all or "ntasks-per-gpu" in choices or choices.text("exclusive") == ""):
        for name in ("cpus-per-gpu", "mem-per-gpu"):
            if name in choices:
                yield f"--{name} is ignored: the job asks for no GPU."
    gpu_requests = {name: choices.read(name, gres if name == "gres" else GpuRequest.parse) for name in _GPU_OPTIONS}
    winner = _gpus_per_node_option(choices)
    for name, asked in gpu_requests.items():
        if asked and asked.count and name in ("gres", "gpus-per-node") and asked != gpu_requests[winner]:
            yield f"--{name} is ignored: --{winner} also says how many GPUs a node has, and comes later."
        elif asked and asked.model and model and asked.model.lower() != model.lower():
            yield f"--{name}: its model {asked.model} is ignored. A job has GPUs of one model, here {model}."
    nodes, tasks = choices.read("nodes", node_range), choices.read("ntasks", count)
    if in_all and (least := per_node * (nodes[0] if nodes else 1)) and least != in_all:
        larger = "--gpus" if in_all > least else f"--{winner}"
        yield f"GPUs are asked for in two ways that disagree. {larger} counts, since it asks for more."
    if "ntasks-per-gpu" in choices and "ntasks-per-node" in choices and (per_node or in_all):
        yield "--ntasks-per-gpu only binds tasks to GPUs here, since --ntasks-per-node says how many there are."
    if nodes and tasks and tasks < nodes[0]:
        yield f"can't run {tasks} processes on {nodes[0]} nodes, setting nnodes to {tasks}"


def _gpus(choices: Choices) -> tuple[int, int, int, str | None]:
    """Return the GPUs asked for each task, for each node and for the whole job, and their model."""
    per_task = choices.read("gpus-per-task", GpuRequest.parse)
    in_all = choices.read("gpus", GpuRequest.parse)
    name = _gpus_per_node_option(choices)
    per_node = choices.read(name, gres if name == "gres" else GpuRequest.parse)
    model = next((each.model for each in (per_task, in_all, per_node) if each and each.model), None)
    task, node, job = (each.count if each else 0 for each in (per_task, per_node, in_all))
    return task, node, job, model


def _gpus_per_node_option(choices: Choices) -> str:
    """Return which of --gres and --gpus-per-node says how many GPUs a node has. It is the later that names any."""
    text = choices.text("gres") or ""
    names_gpus = len(other_gres(text)) < len(text.split(","))
    last = choices.last("gres", "gpus-per-node")
    return last.name if last and names_gpus else "gpus-per-node"


def _nodes(choices: Choices, tasks: Tasks, listed: int) -> tuple[int, int]:
    """Return the fewest and the most nodes that the job may have. `listed` is how many --nodelist names."""
    asked = choices.read("nodes", node_range, BadOption)
    filled = -(-tasks.count // tasks.per_node) if tasks.count and tasks.per_node else 1
    fewest, most = asked or (max(listed, 1), listed or (filled if tasks.per_node else MAX_COUNT))
    if filled > most:
        raise BadInput(f"{tasks.count} tasks at {tasks.per_node} a node need {filled} nodes, and it may have {most}.")
    if 0 < listed < fewest:
        raise BadInput(f"--nodelist names {listed} of the job's {fewest} nodes. Name them all, or none.")
    most = min(most, tasks.count or most)  # no node is left without a task
    return min(max(fewest, filled), most), most


def _memory(text: str) -> int:
    """Return a size in bytes, rounded up to whole MiB. Zero stays zero, and means all that the node has."""
    return parse_size(text) and memory_size(f"{-(-parse_size(text) // MIB)}M")
