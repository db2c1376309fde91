"""Presents Rota's runs in Slurm's terms: jobs, steps, states and reasons."""

from __future__ import annotations

import os
import time
from functools import lru_cache

from rota.cli.slurm import units
from rota.slurm_syntax import hostlists, logs
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping
    from typing import Any, Literal

    from rota.wire.runs import AttemptView, RunView

    Facts = Mapping[str, Any]  # a part of a run, such as its attempt or a step; empty if the run has none

CODES = {
    "PENDING": "PD", "RUNNING": "R", "SUSPENDED": "S", "COMPLETING": "CG", "STOPPED": "ST", "COMPLETED": "CD",
    "CANCELLED": "CA", "FAILED": "F", "TIMEOUT": "TO", "NODE_FAIL": "NF", "OUT_OF_MEMORY": "OOM", "REQUEUED": "RQ",
    # No run is ever in these, but scripts ask for them.
    "BOOT_FAIL": "BF", "CONFIGURING": "CF", "DEADLINE": "DL", "PREEMPTED": "PR", "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH", "RESIZING": "RS", "RESV_DEL_HOLD": "RD", "REVOKED": "RV", "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE", "STAGE_OUT": "SO",
}  # fmt: skip

# Rota's states that have another name in Slurm. `starting` is not CONFIGURING, since tools take any state that they do
# not know for an end.
_STATES = {
    "starting": "RUNNING",
    "paused": "SUSPENDED",
    "stopping": "COMPLETING",
    "stopped": "SUSPENDED",
    "finishing": "COMPLETING",
    "idle": "CANCELLED",
    "out_of_credits": "CANCELLED",
}
# Slurm's reason for each thing that a run waits for, each limit that holds it back, and each way that it ends.
_WAITS = {
    "room": "Resources",
    "turn": "Priority",
    "nodes": "ReqNodeNotAvail",
    "credits": "AssocGrpBillingMinutes",
    "array": "JobArrayTaskLimit",
    "dependency": "Dependency",
    "failed_dependency": "DependencyNeverSatisfied",
    "begin": "BeginTime",
    "owner": "JobHeldUser",
    "admin": "JobHeldAdmin",
    "engine": "Resources",
}
_LIMITS = {
    "runs": "AssocMaxJobsLimit",
    "gpueq": "QOSMaxGRESPerUser",
    "cpus": "QOSMaxCpuPerUserLimit",
    "memory": "QOSMaxMemoryPerUser",
    "total.runs": "AssocGrpJobsLimit",
    "total.gpueq": "AssocGrpGRES",
    "total.cpus": "AssocGrpCpuLimit",
    "total.memory": "AssocGrpMemLimit",
}
_ENDINGS = {
    "timeout": "TimeLimit",
    "out_of_memory": "OutOfMemory",
    "node_fail": "NodeDown",
    "idle": "InactiveLimit",
    "out_of_credits": "AssocGrpBillingMinutes",
}
_SAME_ROW = ("waiting_for", "waiting_for_limit", "after", "name", "time", "comment")


def states_named(typed: Iterable[str]) -> set[str]:
    """Return the Slurm states that were typed as names or codes, in any letter case."""
    known = {**{name: name for name in CODES}, **{code: name for name, code in CODES.items()}}
    states = set()
    for word in typed:
        if word.upper() not in (*known, "ALL"):
            raise Usage(f"Invalid job state specified: {word[:60]}\nValid job states include: {','.join(CODES)}", 1)
        states |= {known[word.upper()]} if word.upper() in known else set(CODES)
    return states


class Job:
    """One row of squeue or sacct: a run, as Slurm would describe it.

    With `indices`, the row is those tasks of an array, which have not started. With `attempt`, it is an earlier
    attempt.
    """

    step: str | None = None
    last_task = False  # whether it is the last task of its array

    def __init__(self, run: RunView, indices: list[int] | None = None, attempt: AttemptView | None = None) -> None:
        self.run, self.indices = run, indices
        self.name: str = run["name"]
        if attempt:
            state = "requeued" if attempt["state"] == "pending" else str(attempt["state"])
        elif run["array"]:
            state = "cancelled" if run["ended_at"] or run["cancelled_by"] else "pending"
        else:
            state = run["state"]
            attempt = run["attempts"][-1] if run["attempts"] and (run["started_at"] or run["nodes"]) else None
        self.attempt: Facts = attempt or {}
        self.state: str = _STATES.get(state) or state.upper()
        self.nodes: list[str] = self.attempt.get("nodes", [])
        self.node_count: int = run["node_count"]
        self.start = units.epoch_seconds(self.attempt.get("started_at"))
        self.end = units.epoch_seconds(self.attempt.get("ended_at") or run["ended_at"])
        self.cpus = units.whole_cpus(run["cpus"]) * self.node_count
        self.tasks: int = run["tasks"]["count"] or (run["tasks"]["per_node"] or 1) * self.node_count

    @property
    def template(self) -> Job:
        """The row to read shared fields from. Only for a `BriefJob` is it another row."""
        return self

    @property
    def array_id(self) -> int | None:
        array_id: int | None = self.run["id"] if self.run["array"] else self.run["array_id"]
        return array_id

    @property
    def task_id(self) -> str | None:
        if self.indices:
            at_once = self.run["array_at_once"]
            return units.ranges(self.indices) + (f"%{at_once}" if at_once else "")
        return str(self.run["array_index"]) if self.array_id else None

    @property
    def id(self) -> str:
        task = f"[{self.task_id}]" if self.indices else self.task_id
        return self._with_step(f"{self.array_id}_{task}" if task else self.run["id"])

    @property
    def raw_id(self) -> str:
        return self._with_step(self.run["id"])

    @property
    def accounted_id(self) -> str:
        """sacct's JobIDRaw. In Slurm an array's last task keeps the array's id, and Snakemake looks for only that."""
        return self._with_step(self.array_id) if self.last_task else self.raw_id

    @property
    def order(self) -> tuple[int, int]:
        return self.array_id or self.run["id"], self.indices[0] if self.indices else self.run["array_index"] or 0

    @property
    def refs(self) -> list[str]:
        """Rota's ids for the runs in this row."""
        return [f"{self.array_id}_{index}" for index in self.indices] if self.indices else [str(self.run["id"])]

    @property
    def account(self) -> str | None:
        account: str | None = self.run["team"] or self.run["account"]
        return account

    @property
    def qos(self) -> str:
        return self.run["qos"] or "normal"

    @property
    def priority(self) -> int:
        """1, or 0 if the job is held, which is how scripts read 0. A pool's order gives no run a number."""
        return int(not self.run["held"])

    @property
    def reason(self) -> str:
        run = self.run
        if self.state == "PENDING":
            return _LIMITS.get(run["waiting_for_limit"] or "") or _WAITS.get(run["waiting_for"] or "", "None")
        if self.state == "FAILED":
            return "NonZeroExitCode" if self.exit[0] and not self.launch_failed else "JobLaunchFailure"
        return _ENDINGS.get(self.attempt.get("state", ""), "None")

    @property
    def launch_failed(self) -> bool:
        """Whether the job was never launched.

        To Slurm, a program that cannot be found or run was launched and failed.
        """
        return self.attempt.get("cause") == "launch_failed" and self.attempt["exit_code"] not in (126, 127)

    @property
    def exit(self) -> tuple[int, int]:
        """The exit status and the signal that killed it.

        A job that was stopped has neither; its batch step has them.
        """
        return (0, 0) if self.state in ("CANCELLED", "TIMEOUT", "REQUEUED") else _exit(self.attempt)

    @property
    def exit_code(self) -> str:
        return "{}:{}".format(*self.exit)

    @property
    def elapsed(self) -> int:
        return max((self.end or int(time.time())) - self.start, 0) if self.start else 0

    @property
    def time_left(self) -> int | None:
        return max(self.run["time"] - self.elapsed, 0) if self.run["time"] else None

    @property
    def submitted(self) -> int | None:
        return units.epoch_seconds(self.run["submitted_at"])

    @property
    def eligible(self) -> int | None:
        if self.state == "PENDING" and (self.run["held"] or self.run["after"]):
            return None
        return max(self.submitted or 0, units.epoch_seconds(self.run["begin"]) or 0)

    @property
    def expected_start(self) -> int | None:
        return self.start or self.end or units.epoch_seconds(self.run["estimated_start"])

    @property
    def expected_end(self) -> int | None:
        start, limit = self.expected_start, self.run["time"]
        return self.end or (start + limit if start and limit else None)

    @property
    def node_list(self) -> str:
        return hostlists.compress(self.nodes)

    @property
    def dependency(self) -> str:
        mark = "(failed)" if self.reason == "DependencyNeverSatisfied" else "(unfulfilled)"
        after: str | None = self.run["after"]
        return after.replace(",", f"{mark},").replace("?", f"{mark}?") + mark if after else units.NULL

    def resources(self, size: Callable[[int], str] = units.size) -> list[str]:
        run, nodes = self.run, self.node_count
        return units.resources(self.cpus, run["memory"] * nodes, run["gpus"] * nodes, nodes, not self.step, size)

    @property
    def derived_exit_code(self) -> str:
        """The highest exit code of its steps, leaving out the batch script."""
        return "{}:{}".format(*max((step.exit for step in self.steps() if step.step != "batch"), default=(0, 0)))

    @property
    def steps_not_kept(self) -> int:
        """How many of its steps are no longer recorded. They are numbered from 0, and only the latest are kept."""
        steps = self.attempt.get("steps", ())
        return max((int(step["id"]) + 1 for step in steps), default=0) - len(steps)

    @property
    def gres(self) -> str | None:
        model = f"{self.run['gpu_model']}:" if self.run["gpu_model"] else ""
        return f"gres:gpu:{model}{self.run['gpus']}" if self.run["gpus"] else None

    @property
    def asked(self) -> Facts:
        """What the job asked for, in Slurm's own terms. Empty for a run that is not a Slurm job."""
        return self.run.get("slurm") or {}

    @property
    def command(self) -> str:
        """The script and its arguments.

        Empty for someone else's job and, as in Slurm, for a script from --wrap or stdin.
        """
        if self.run["script"] in ("wrap", "sbatch"):
            return ""
        return " ".join(filter(None, [self.run["script"], *(self.run["command"] or ())]))

    def matches(self, node_list: str, qos: list[str]) -> bool:
        """Return whether the job has one of the nodes and one of the QOS names. An empty filter matches any job."""
        return (not qos or self.qos in qos) and (not node_list or not _hosts(node_list).isdisjoint(self.nodes))

    def file(self, stream: Literal["stdin", "stdout", "stderr"]) -> str | None:
        """Return the path of the job's stdin, stdout or stderr.

        None if it has only Rota's log, or is someone else's.
        """
        run, files = self.run, self.run["redirects"]
        if not files:
            return None
        pattern = files[stream] or (files["stdout"] if stream == "stderr" else os.devnull)
        values = {
            "SLURM_JOB_ID": run["id"],
            "SLURM_JOB_NAME": run["name"],
            "SLURM_JOB_USER": run["user"],
            "SLURM_ARRAY_JOB_ID": self.array_id,
            "SLURM_ARRAY_TASK_ID": run["array_index"],
            "SLURMD_NODENAME": next(iter(self.nodes), None),
        }
        variables = {name: str(value) for name, value in values.items() if value is not None}
        return os.path.join(run["folder"] or "~", logs.expand(pattern, variables))

    def steps(self) -> Iterator[Step]:
        if self.start and not self.run["foreground"]:
            yield Step(self, {**self.attempt, "id": "batch", "name": "batch", "tasks": 1, "cpus": self.run["cpus"]})
        yield from (Step(self, step) for step in self.attempt.get("steps", ()))

    def earlier(self) -> list[Job]:
        """Return a row for each attempt that ran before this one."""
        attempts = (each for each in self.run["attempts"] if each["started_at"] and each is not self.attempt)
        return [Job(self.run, attempt=attempt) for attempt in attempts]

    def unfolded(self) -> list[Job]:
        """Return a separate row for each task in this row."""
        if not self.indices:
            return [self]
        tasks = [Job(self.run) for _ in self.indices]
        for at, index in enumerate(self.indices):
            tasks[at].run = {**self.run, "array": None, "array_id": self.array_id, "array_index": index}
        return tasks

    def _with_step(self, job_id: object) -> str:
        return f"{job_id}.{self.step}" if self.step else str(job_id)


class BriefJob:
    """A pending job of which only the id and name were fetched. Its other fields are those of its `template`."""

    __slots__ = ("id", "name", "order", "raw_id", "template")

    def __init__(self, template: Job, run_id: int, name: str) -> None:
        self.template, self.name, self.order = template, name, (run_id, 0)
        self.id = self.raw_id = run_id


class Step(Job):
    """A job step: what one srun started, or the batch script itself."""

    def __init__(self, job: Job, facts: Facts) -> None:
        vars(self).update(vars(job))
        self.step, self.name, self.tasks, self._facts = str(facts["id"]), facts["name"], facts["tasks"], facts
        self.cpus, self.start = units.whole_cpus(facts["cpus"]), units.epoch_seconds(facts["started_at"])
        self.end = units.epoch_seconds(facts["ended_at"]) or job.end
        self.nodes = job.nodes[: self.tasks]
        self.node_count = len(self.nodes)
        if not self.end:
            self.state = "RUNNING"
        elif facts.get("out_of_memory") or (self.step == "batch" and job.state == "OUT_OF_MEMORY"):
            self.state = "OUT_OF_MEMORY"
        elif facts["signal"] or (facts["exit_code"] is None and job.state != "FAILED"):
            self.state = "CANCELLED"
        else:
            self.state = "COMPLETED" if facts["exit_code"] == 0 else "FAILED"

    @property
    def exit(self) -> tuple[int, int]:
        return _exit(self._facts)

    @property
    def peak_memory(self) -> int | None:
        """The step's peak memory. For the batch step it is the whole job's."""
        peak: int | None = self._facts.get("peak_memory")
        return peak


def folded(jobs: Iterable[Job]) -> list[Job]:
    """Merge into one row an array's tasks that wait in the same way, whether or not they are runs yet."""
    rows: dict[object, list[Job]] = {}
    for job in jobs:
        waits = job.array_id and job.state == "PENDING" and not job.run["attempts"]
        rows.setdefault((job.array_id, *map(job.run.get, _SAME_ROW)) if waits else job, []).append(job)
    return [alike[0] if len(alike) == 1 else Job(alike[0].run, _indices(alike)) for alike in rows.values()]


@lru_cache(1)
def _hosts(node_list: str) -> frozenset[str]:
    return frozenset(hostlists.expand(node_list))


def _indices(jobs: list[Job]) -> list[int]:
    return sorted(index for job in jobs for index in job.indices or [job.run["array_index"] or 0])


def _exit(facts: Facts) -> tuple[int, int]:
    return (0, facts["signal"]) if facts.get("signal") else (facts.get("exit_code") or 0, 0)
