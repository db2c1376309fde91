"""Runs one step: reserves its CPUs and GPUs, divides them among its tasks, launches those, and reports its status."""

from __future__ import annotations

import os
import resource
import sys
from contextlib import ExitStack, suppress

from rota.cli.slurm.steps import options
from rota.cli.slurm.steps.connections import Allocation
from rota.cli.slurm.steps.options import number, with_jobs_layout
from rota.cli.slurm.steps.output import Output
from rota.cli.slurm.steps.relay import Relay
from rota.cli.terminals import make_raw, window
from rota.model.errors import BadInput, RotaError, quoted
from rota.node.reactor import Reactor
from rota.slurm_syntax import hostlists, logs, ulimits
from rota.slurm_syntax.errors import Usage
from rota.slurm_syntax.ignored_options import why_ignored
from rota.slurm_syntax.values import JOB_PREFIXES, exported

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


if TYPE_CHECKING:
    from rota.cli.slurm.steps.options import Given
    from rota.client.calls import Json


def run_step(job_id: str, spool: str, given: Given, command: list[str], plain: bool) -> int:
    """Run a step in a job, and return its exit status.

    The tasks of a `plain` step are a run's own command on each node, and get no SLURM_* variables.
    """
    try:
        step = _Step(job_id, Allocation(Reactor(), spool), given, command, plain)
        placed = step.reserve()
    except Usage:
        raise
    except RotaError as error:
        raise RotaError(f"Unable to create step for job {job_id}: {error}") from None
    return step.run(placed)


class _Step:
    def __init__(self, job_id: str, job: Allocation, given: Given, command: list[str], plain: bool) -> None:
        self._id, self._job, self._command, self._plain = job_id, job, command, plain
        self._environment = dict(os.environ)
        if os.environ.get("ROTA_SPOOL") != job.variables.get("ROTA_SPOOL"):  # it has come from outside, by --jobid
            others = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "ROTA_"))}
            self._environment = {**others, **job.variables}
        if not plain:
            self._environment = {**job.slurm_variables, **self._environment}
        self._limits = _limits(given)
        self._given = with_jobs_layout(given, self._environment)
        self._need = options.need(given, self._environment, job.nodes, command)
        self._folder = _folder(given)
        self._time = _time_limit(given)
        self._wait = number("wait", given.get("wait"), 0) or 0
        self._kill_on_bad_exit = bool(number("kill-on-bad-exit", given.get("kill-on-bad-exit", "0") or "1", 0))
        self._waiting = False

    def reserve(self) -> Json:
        """Reserve CPUs and GPUs at the job's first node, waiting if they are busy, and return the placement."""
        self._reservation, answer = self._job.ask(0, {"op": "reserve", "need": self._need}, self._start_waiting)
        if "waiting" in answer:
            self._start_waiting()
            answer = self._reservation.receive()
        if self._waiting:
            self._waiting = False
            self._say(f"Step created for StepId={self._id}.{answer['step']}")
        return answer

    def _start_waiting(self) -> None:
        if self._waiting:
            return
        self._waiting = True
        if "immediate" in self._given:
            self._job.reactor.after(number("immediate", self._given["immediate"], 0) or 0, self._give_up)
        self._say(f"Job {self._id} step creation temporarily disabled, retrying (Requested nodes are busy)")

    def run(self, placed: Json) -> int:
        code, killed_by = 1, None
        try:
            with ExitStack() as restore:
                code, killed_by = self._launch(placed, restore).run()
        finally:
            self._finish(code, killed_by)
        return code

    def _launch(self, placed: Json, restore: ExitStack) -> Relay:
        job, given = self._job, self._given
        if "verbose" in given:
            hosts = hostlists.compress(job.nodes[part["node"]]["name"] for part in placed["parts"])
            self._say(f"launching StepId={self._id}.{placed['step']} on {hosts}, {self._need['tasks']} tasks")
        environment = step_environment(self._exported(), given, self._need, placed, job)
        by_node = dict(tasks_by_node(environment, given, self._need, placed, job))
        tasks = [task for each in by_node.values() for task in each]
        variables = {task["rank"]: {**environment, **task["variables"]} for task in tasks}
        for task in tasks:
            task.update(self._streams(task["rank"], variables[task["rank"]]))
        nodes = {rank: each["SLURMD_NODENAME"] for rank, each in variables.items()}
        if self._plain:
            environment = self._without_slurm(environment)
            for task in tasks:
                task["variables"] = self._without_slurm(task["variables"])
        start: Json = {"op": "start", "command": self._command, "folder": self._folder, "environment": environment}
        start.update(_inheritance(), limits=self._limits)
        relay = Relay(job.reactor, f"{self._id}.{placed['step']}", nodes, Output(given, job, self._folder, variables))
        relay.kill_on_bad_exit, relay.wait = self._kill_on_bad_exit, self._wait
        # Every node is reached before any task starts.
        stepds = {node: job.ask(node, {"op": "launch"})[0] for node in by_node}
        relay.catch_signals()
        if "pty" in given and os.isatty(0):
            make_raw(restore)
        for node, stepd in stepds.items():
            stepd.send({**start, "tasks": by_node[node]})
            relay.add(stepd, by_node[node])
        self._reservation.listen(
            lambda message: relay.signal(message["signal"], message["everyone"]) if "signal" in message else None
        )
        if self._time:
            job.reactor.after(self._time, relay.time_out)
        return relay

    def _without_slurm(self, variables: dict[str, str]) -> dict[str, str]:
        """Drop the SLURM_* variables, except those that the run's owner set."""
        return {name: text for name, text in variables.items() if name in os.environ or not name.startswith("SLURM")}

    def _streams(self, rank: int, variables: dict[str, str]) -> Json:
        """Return how a task's stdin is connected.

        `--input` is all, none, the rank of the one task that reads srun's stdin, or a file that each task opens.
        """
        if "pty" in self._given:
            return {"attachment": "pipes" if rank else "terminal", "fed": not rank, "stdin": None}
        source = self._given.get("input") or "all"
        is_file = source.lower() not in ("all", "none") and not source.isdigit()
        return {
            "attachment": "pipes",
            "fed": bool(sys.stdin) and source.lower() in ("all", str(rank)),
            "stdin": logs.expand(source, variables) if is_file else None,
        }

    def _exported(self) -> dict[str, str]:
        """Return the environment that --export chooses, plus what a task needs to find its job and its programs."""
        inherited, chosen = exported(self._given.get("export") or "ALL", self._environment)
        kept = {name: value for name, value in self._environment.items() if name.startswith(JOB_PREFIXES)}
        return {**kept, "PATH": self._environment.get("PATH", os.defpath), **inherited, **chosen, "PWD": self._folder}

    def _finish(self, code: int, killed_by: int | None) -> None:
        """Report the step's status and wait for the reply, so that the next step finds this one's CPUs free."""
        replies: list[Json] = []
        self._reservation.listen(replies.append)
        self._reservation.send({"op": "finish", "exit_code": code, "signal": killed_by})
        self._job.reactor.run(until=lambda: {} in replies or self._reservation.caller.closed)

    def _give_up(self) -> None:
        if self._waiting:
            raise RotaError("Requested nodes are busy")

    def _say(self, text: str) -> None:
        if "quiet" not in self._given:
            print(f"srun: {text}", file=sys.stderr)


def _limits(given: Given) -> list[list[int]]:
    try:
        names = ulimits.propagated(given.get("propagate") or "")
    except BadInput as error:
        raise Usage(f"Invalid --propagate specification: {error}") from None
    return ulimits.numbered({name: soft for name, soft in ulimits.own_soft_limits().items() if name in names})


def _folder(given: Given) -> str:
    folder = given.get("chdir") or "."
    if not os.path.isdir(folder):
        raise BadInput(f"--chdir: there is no folder {quoted(folder)}.")
    return os.path.abspath(folder)


def _time_limit(given: Given) -> int | None:
    if not (text := given.get("time")):
        return None
    from rota.model.units import parse_duration

    try:
        return parse_duration(text)
    except BadInput as error:
        raise Usage(f"Invalid --time specification: {error}") from None


def _inheritance() -> Json:
    """Return the umask and window size that the tasks would inherit if they were srun's children.

    It also raises srun's own limit on open files to the maximum.
    """
    umask = os.umask(0)
    os.umask(umask)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return {"umask": umask, "window": window()}
