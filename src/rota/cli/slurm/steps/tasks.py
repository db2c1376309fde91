"""Works out the rank, CPUs, GPUs and variables of each task of a step that has been placed."""

from __future__ import annotations

from rota.slurm_syntax import hostlists
from rota.slurm_syntax.ignored_options import why_ignored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from rota.cli.slurm.steps.connections import Allocation
    from rota.cli.slurm.steps.options import Given
    from rota.client.calls import Json

# A step sets these only sometimes, so it must not inherit them from another step.
_NOT_INHERITED = ("SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
_WORKERS = "PET_NPROC_PER_NODE"  # how many workers torchrun starts


def step_environment(inherited: Mapping[str, str], given: Given, need: Json, placed: Json, job: Allocation) -> Json:
    """Return the environment that all the step's tasks share."""
    parts = placed["parts"]
    per_node = hostlists.repeats(part["tasks"] for part in parts)
    address = (job.nodes[job.rank]["address"] or ["127.0.0.1"])[0]
    variables = {
        "DISTRIBUTION": "cyclic" if _is_cyclic(given) else "block",
        "LAUNCH_NODE_IPADDR": address,
        "SRUN_COMM_HOST": address,
        "STEPID": placed["step"],
        "STEP_ID": placed["step"],
        "STEP_NODELIST": hostlists.compress(job.nodes[part["node"]]["name"] for part in parts),
        "STEP_NUM_NODES": len(parts),
        "STEP_NUM_TASKS": need["tasks"],
        "STEP_TASKS_PER_NODE": per_node,
    }
    if "preserve-env" not in given:
        variables.update(NTASKS=need["tasks"], NPROCS=need["tasks"], NNODES=len(parts), TASKS_PER_NODE=per_node)
    if "cpus-per-task" in given or "SLURM_CPUS_PER_TASK" in inherited or inherited.get("SRUN_CPUS_PER_TASK"):
        variables["CPUS_PER_TASK"] = need["cpus_per_task"]
    for name in ("gpus-per-task", "job-name", "ntasks-per-node"):
        if name in given:
            variables[name.upper().replace("-", "_")] = given[name]
    kept = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    if kept.get(_WORKERS) == str(len(job.nodes[job.rank]["gpus"]) or 1):  # Rota's own, so each task works out its own
        del kept[_WORKERS]
    return {**kept, **_own_port(kept, parts[0], job), **_with_prefix(variables)}


def tasks_by_node(
    environment: Mapping[str, str], given: Given, need: Json, placed: Json, job: Allocation
) -> Iterator[tuple[int, list[Json]]]:
    """Yield each node's rank in the job, with the tasks that the step starts there."""
    parts = placed["parts"]
    positions = [(place, local) for place, part in enumerate(parts) for local in range(part["tasks"])]
    if _is_cyclic(given):
        positions.sort(key=lambda position: position[::-1])
    for place, part in enumerate(parts):
        node, ranks = job.nodes[part["node"]], [rank for rank, position in enumerate(positions) if position[0] == place]
        gpus = range(len(node["gpus"])) if part["gpus"] is None else part["gpus"]
        shared = {
            "CPUS_ON_NODE": len(part["cpus"]) or node["cpus"],
            "GPUS_ON_NODE": len(gpus) or None,
            "GTIDS": ",".join(map(str, ranks)),
            "NODEID": place,
        }
        cpus_each = None if _is_off(given, "cpu-bind") else need["cpus_per_task"]
        tasks = []
        for local, rank in enumerate(ranks):
            bound = _bound_gpus(given, need, list(gpus), local)
            own_gpus = bound or part["gpus"]
            numbers = ",".join(str(node["gpus"][gpu]) for gpu in own_gpus or gpus)
            variables = _with_prefix({**shared, "LOCALID": local, "PROCID": rank, "STEP_GPUS": numbers or None})
            variables["SLURMD_NODENAME"] = node["name"]
            if _WORKERS not in environment:
                variables[_WORKERS] = str(len(bound or (gpus if len(ranks) == 1 else ())) or 1)
            cpus = _slice(part["cpus"], local, cpus_each)
            tasks.append({"rank": rank, "cpus": cpus, "gpus": own_gpus, "variables": variables})
        yield part["node"], tasks


def _own_port(inherited: Mapping[str, str], part: Json, job: Allocation) -> dict[str, str]:
    """Return a new rendezvous port for a step that has only some of a one-node job's GPUs.

    Other steps may run beside it, and need other ports. A port that the user chose is kept.
    """
    if len(job.nodes) > 1 or not 0 < len(part["gpus"] or ()) < len(job.nodes[0]["gpus"]):
        return {}
    from rota.node.rendezvous import free_port

    job_port = job.variables.get("PET_MASTER_PORT", "")
    port = free_port([int(job_port)]) if job_port.isdecimal() else None
    return {name: str(port) for name in ("MASTER_PORT", "PET_MASTER_PORT") if port and inherited.get(name) == job_port}


def _bound_gpus(given: Given, need: Json, gpus: list[int], local: int) -> list[int] | None:
    """Return the GPUs that a task is bound to, or None if it sees all of its step's."""
    if not gpus or _is_off(given, "gpu-bind"):
        return None
    if each := need.get("gpus_per_task"):
        return _slice(gpus, local, each)
    binding = given.get("gpu-bind") or ""
    if "single:" in binding and not why_ignored("gpu-bind", binding):
        return [gpus[local // int(binding.rpartition(":")[2]) % len(gpus)]]
    return None


def _slice(whole: list[int] | None, local: int, each: int | None) -> list[int] | None:
    """Return one task's `each` items of a node's CPUs or GPUs, or all of them if `each` is not set."""
    return whole[local * each : (local + 1) * each] if whole and each else whole


def _with_prefix(variables: Mapping[str, object]) -> dict[str, str]:
    return {f"SLURM_{name}": str(value) for name, value in variables.items() if value is not None}


def _is_cyclic(given: Given) -> bool:
    return (given.get("distribution") or "").startswith("cyclic")


def _is_off(given: Given, option: str) -> bool:
    return (given.get(option) or "").rpartition(",")[2] in ("no", "none")
