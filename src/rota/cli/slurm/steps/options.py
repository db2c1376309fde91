"""Works out what a step asks for, from srun's options and, for those left out, from the job's own."""

from __future__ import annotations

import os

from rota.cli.slurm import complain
from rota.model.errors import RotaError, quoted
from rota.slurm_syntax import hostlists
from rota.slurm_syntax.errors import Usage
from rota.slurm_syntax.ignored_options import FOR_A_JOB, FOR_A_STEP, LAYOUT_OPTIONS, REFUSED_BY_SRUN, why_ignored
from rota.slurm_syntax.logs import log_name
from rota.slurm_syntax.values import gpus_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from rota.client.calls import Json

    # srun's options as they were typed, by their long names.
    Given = Mapping[str, str | None]

_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_GPU_OPTIONS = ("gpus-per-task", "gpus-per-node", "gres", "gpus")  # the first that is given counts


def refuse_unsupported(given: Given) -> None:
    """Refuse the options that Rota cannot obey, and without which the result would differ."""
    for name, value in given.items():
        if name in REFUSED_BY_SRUN:
            raise RotaError(f"Rota cannot obey --{name}: {REFUSED_BY_SRUN[name]}.")
        if name in ("output", "error"):
            log_name(value or "")


def warn_of_ignored(given: Given) -> None:
    """Warn of each option that changes nothing for a step in a job that is already running."""
    if "quiet" in given:
        return
    for name, value in given.items():
        if reason := _why_ignored(given, name, value or ""):
            complain("srun", f"--{name} is ignored: {reason}.", "warning")


def _why_ignored(given: Given, name: str, value: str) -> str | None:
    if name in _GPU_OPTIONS and name != (first := next(each for each in _GPU_OPTIONS if each in given)):
        return f"--{first} decides the step's GPUs"
    if name in ("exact", "exclusive") and "overlap" in given:
        return "with --overlap, a step shares the job's CPUs and GPUs"
    if name in FOR_A_STEP:
        return None
    if name in _MEMORY_OPTIONS:
        return None if value == "0" else "a step may use all of its job's memory"
    return "it is for a new job, and this step is in one already" if name in FOR_A_JOB else why_ignored(name, value)


def with_jobs_layout(given: Given, variables: Mapping[str, str]) -> Given:
    """Return the options with the job's task layout filled in where srun gives none."""
    layout = {name: variables.get(variable(name)) for name in LAYOUT_OPTIONS}
    per_gpu = given.get("ntasks-per-gpu") or variables.get("SLURM_NTASKS_PER_GPU")
    if per_gpu and not layout["gpu-bind"]:
        layout["gpu-bind"] = f"single:{number('ntasks-per-gpu', per_gpu)}"
    return {**{name: value for name, value in layout.items() if value}, **given}


def variable(name: str, prefix: str = "SLURM_") -> str:
    """Return the environment variable for an option: SLURM_CPUS_PER_TASK for `cpus-per-task`."""
    return prefix + name.upper().replace("-", "_")


def number(name: str, text: str | None, least: int = 1) -> int | None:
    """Parse the value of option `name` as a whole number. None stays None."""
    if text is None:
        return None
    if not (text.isascii() and text.strip().isdigit() and len(text) < 10 and int(text) >= least):
        raise Usage(f"Invalid numeric value {quoted(text)} for --{name}.")
    return int(text)


def need(given: Given, variables: Mapping[str, str], nodes: list[Json], command: list[str]) -> Json:
    """Return the step's request for tasks, CPUs and GPUs, as the job's first supervisor takes it."""

    def typed(name: str) -> int | None:
        return number(name, given.get(name))

    def inherited(name: str, prefix: str = "SLURM_") -> int | None:
        return number(name, variables.get(variable(name, prefix)) or None)

    usable, required = _nodes(given, [node["name"] for node in nodes])
    count = _node_count(given, len(usable), required)
    per_node = typed("ntasks-per-node") or (None if "ntasks" in given else inherited("ntasks-per-node"))
    tasks = typed("ntasks")
    if not tasks and "ntasks-per-gpu" in given:
        tasks = (typed("ntasks-per-gpu") or 1) * sum(len(nodes[node]["gpus"]) for node in usable[:count])
    if not tasks and per_node and ("ntasks-per-node" in given or count):
        tasks = per_node * (count or len(usable))
    tasks = tasks or inherited("ntasks") or (per_node or 1) * (count or len(usable))
    if count and tasks < count:
        complain("srun", f"can't run {tasks} processes on {count} nodes, setting nnodes to {tasks}", "warning")
    count = min(count or len(usable), tasks)
    gpus = _gpus(given, variables, count)
    # An inherited --cpus-per-task is lowered to fit, for scripts that were written when srun did not inherit it.
    most = max(sum(nodes[node]["cpus"] for node in usable[:count]) // tasks, 1)
    cpus = typed("cpus-per-task") or inherited("cpus-per-task", "SRUN_") or min(inherited("cpus-per-task") or 1, most)
    exact = "overlap" not in given and any(name in given for name in ("exact", "exclusive", "cpus-per-task"))
    names_gpus = any(name in given for name in ("gres", "gpus", "gpus-per-node", "gpus-per-task"))
    return {
        "name": given.get("job-name") or os.path.basename(command[0]),
        "tasks": tasks,
        "nodes": usable,
        "node_count": count,
        "required": min(required, count),
        "tasks_per_node": per_node,
        "cpus_per_task": cpus,
        **gpus,
        "owns_cpus": exact,
        "owns_gpus": exact or (names_gpus and "overlap" not in given),
        "overcommit": "overcommit" in given or bool(variables.get("SLURM_OVERCOMMIT")),
    }


def _nodes(given: Given, names: list[str]) -> tuple[list[int], int]:
    """Return the ranks of the nodes that the step may use, and how many at the start of that list it must use."""
    wanted = list(dict.fromkeys(hostlists.expand(given.get("nodelist") or "")))
    first = number("relative", given.get("relative"), 0) or 0
    unwanted = {*hostlists.expand(given.get("exclude") or ""), *names[:first]}
    usable = [name for name in dict.fromkeys([*wanted, *names]) if name not in unwanted]
    if not usable or any(name not in names or name in unwanted for name in wanted):
        raise RotaError("Requested node configuration is not available")
    return [names.index(name) for name in usable], len(wanted)


def _node_count(given: Given, usable: int, required: int) -> int | None:
    if (text := given.get("nodes")) is None:
        return required or None
    least, _, most = text.partition("-")
    fewest = number("nodes", least) or 1
    if fewest > usable:
        raise RotaError(f"Only allocated {usable} nodes asked for {fewest}")
    return min(number("nodes", most or least, fewest) or fewest, usable)


def _gpus(given: Given, variables: Mapping[str, str], nodes: int) -> Json:
    """Return the step's GPUs per task or per node.

    A model's name is ignored, since a job's GPUs are all of one model.
    """

    def count(name: str, text: str | None) -> int:
        last = (text or "").rpartition(":")[2]
        return 1 if last[:1].isalpha() else number(name, last, 0) or 0  # a model alone is one of them

    if "gpus-per-task" in given:
        return {"gpus_per_task": count("gpus-per-task", given["gpus-per-task"])}
    if "gpus-per-node" in given:
        return {"gpus_per_node": count("gpus-per-node", given["gpus-per-node"])}
    if "gres" in given:
        return {"gpus_per_node": count("gres", gpus_in(given["gres"] or ""))}
    if "gpus" in given:
        return {"gpus_per_node": -(-count("gpus", given["gpus"]) // nodes)}
    if text := variables.get("SLURM_GPUS_PER_TASK"):
        return {"gpus_per_task": count("gpus-per-task", text)}
    return {}
