"""Runs one step: reserves its CPUs and GPUs, launches its tasks, and reports its status."""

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
from rota.cli.slurm.steps.tasks import step_environment, tasks_by_node
from rota.cli.terminals import make_raw, window
from rota.model.errors import BadInput, RotaError, quoted
from rota.node.reactor import Reactor
from rota.slurm_syntax import hostlists, logs, ulimits
from rota.slurm_syntax.errors import Usage
from rota.slurm_syntax.values import JOB_PREFIXES, exported

TYPE_CHECKING = False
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
