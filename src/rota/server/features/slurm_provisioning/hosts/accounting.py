"""Reads a cluster's jobs: those that have started from sacct, and those that wait from squeue."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rota.model.errors import BadInput
from rota.model.runs import AttemptId, Cause, Outcome
from rota.model.units import parse_duration
from rota.server.features.slurm_provisioning.model import Outage
from rota.slurm_syntax import hostlists

# A job's name and folder are its owner's text, and may hold line breaks and any fixed mark. So the delimiter is random.
_FIELDS = "JobIDRaw,UID,Account,State,Submit,Start,End,TimelimitRaw,ExitCode,AllocTRES,NodeList,JobName,WorkDir,NNodes"
_QUEUE_FIELDS = "JobID,UserID,Account,State,SubmitTime,TimeLimit,tres-alloc,Reason,ArrayTaskID,Name,WorkDir"
_NO_LIMIT = 365 * 24 * 60
_NOTICED_WITHIN = 1800  # seconds after its boot, by which Slurm has found the jobs that died with their nodes
BOOT_TIMES = ("env", "SLURM_TIME_FORMAT=%s", "scontrol", "--oneliner", "show", "node")
_CAUSES = {
    "COMPLETED": Cause.EXITED,
    "FAILED": Cause.EXITED,
    "CANCELLED": Cause.STOPPED,
    "TIMEOUT": Cause.TIMEOUT,
    "DEADLINE": Cause.TIMEOUT,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "BOOT_FAIL": Cause.LAUNCH_FAILED,
    "NODE_FAIL": Cause.LOST,
    "PREEMPTED": Cause.LOST,
    "REQUEUED": Cause.LOST,
}


@dataclass(frozen=True, slots=True)
class JobRecord:
    """One execution of a job, as sacct reports it. Its amounts are totals over all its nodes."""

    job: int
    uid: int
    account: str
    name: str
    folder: str
    submitted_at: float
    started_at: float
    time: int | None
    nodes: tuple[str, ...]
    cpus: int
    memory: int
    gpus: int
    gpu_model: str | None
    outcome: Outcome | None

    @property
    def spool(self) -> AttemptId | None:
        """The attempt of Rota's that the job claims to be, by its folder."""
        return spool_at(self.folder)


@dataclass(frozen=True, slots=True)
class Queued:
    """A job that the scheduler has, or had a few minutes ago. Its amounts are over all its nodes."""

    job: int
    uid: int
    account: str
    name: str
    folder: str
    submitted_at: float
    time: int | None
    nodes: int
    cpus: int
    memory: int
    gpus: int
    gpu_model: str | None
    state: str
    reason: str
    tasks: str | None  # the tasks of an array that it stands for


def spool_at(folder: str) -> AttemptId | None:
    """Return the attempt whose spool a folder is named as, if any."""
    found = re.search(r"/spools/([0-9]{1,12})\.([0-9]{1,6})$", folder)
    return AttemptId(int(found[1]), int(found[2])) if found else None


def sacct_command(seconds: float, delimiter: str) -> list[str]:
    """Return the command that lists all the jobs that ran in the last `seconds`."""
    options = ["--allusers", "--allocations", "--duplicates", "--noheader", "--parsable", f"--delimiter={delimiter}"]
    return ["env", "SLURM_TIME_FORMAT=%s", "sacct", *options, f"--starttime=now-{int(seconds)}", f"--format={_FIELDS}"]


def read_job_records(answer: str, delimiter: str) -> list[JobRecord]:
    """Parse sacct's output, in order of start time."""
    return sorted(
        filter(None, map(_parse_sacct_row, _rows(answer, delimiter, _FIELDS))), key=lambda record: record.started_at
    )


def read_boot_times(answer: str) -> dict[str, int]:
    """Parse the output of BOOT_TIMES into when each node last booted. One that has not been heard from is left out."""
    return {name: int(at) for name, at in re.findall(r"(?m)^NodeName=(\S+) .*?\bBootTime=(\d+)", answer)}


def may_have_died_in(outage: Outage, record: JobRecord, now: float) -> bool:
    """Return whether a job began before an outage, and had not ended until soon after it."""
    end = record.outcome.at if record.outcome else now
    return record.started_at < outage.ended <= end < outage.ended + _NOTICED_WITHIN


def has_lost_a_node(record: JobRecord, boot_times: Mapping[str, int]) -> bool:
    end = record.outcome.at if record.outcome else math.inf
    return any(record.started_at < boot_times.get(node, 0) <= end for node in record.nodes)


def ended_by(outage: Outage, record: JobRecord, boot_times: Mapping[str, int]) -> JobRecord:
    """Return the record of a job that `may_have_died_in` an outage. If it did, it ended when the outage began."""
    if record.outcome and (record.outcome.cause is Cause.LOST or has_lost_a_node(record, boot_times)):
        at = max(outage.began, record.started_at)
        return replace(record, outcome=Outcome(Cause.LOST, at, detail="Its cluster lost power."))
    return record


def squeue_command(delimiter: str) -> list[str]:
    """Return the command that lists the queue. sacct leaves out jobs that are held, or wait for a time or a job."""
    columns = ",".join(f"{field}:{delimiter}" for field in _QUEUE_FIELDS.split(","))
    return ["env", "SLURM_TIME_FORMAT=%s", "squeue", "--all", "--states=all", "--noheader", f"--Format={columns}"]


def read_queue(answer: str, delimiter: str) -> list[Queued]:
    """Parse squeue's output, in order of arrival."""
    return sorted(
        filter(None, map(_parse_squeue_row, _rows(answer, delimiter, _QUEUE_FIELDS))), key=lambda each: each.job
    )


def _rows(answer: str, delimiter: str, fields: str) -> Iterator[list[str]]:
    cells, width = answer.split(delimiter), len(fields.split(","))
    return (cells[at : at + width] for at in range(0, len(cells) - width, width))


def _parse_sacct_row(row: list[str]) -> JobRecord | None:
    """Parse a row of sacct's. Return None for a job that has not started."""
    job, uid, account, state, submitted, started, ended, minutes, status, tres, nodes, name, folder, _ = row
    try:
        return JobRecord(
            int(job),
            int(uid),
            account,
            name,
            folder,
            int(submitted),
            int(started),
            int(minutes) * 60 if minutes.isdigit() and int(minutes) != _NO_LIMIT else None,
            tuple(hostlists.expand(nodes)),
            *_amounts(tres)[1:],
            _outcome(state.partition(" ")[0], int(ended), status) if ended.isdigit() else None,
        )
    except (ValueError, LookupError, OverflowError, BadInput):
        return None


def _parse_squeue_row(row: list[str]) -> Queued | None:
    job, uid, account, state, submitted, limit, tres, reason, tasks, name, folder = row
    try:
        time = parse_duration(limit) if limit[:1].isdigit() else None
        about = int(job), int(uid), account, name, folder, int(submitted), time
        return Queued(*about, *_amounts(tres), state, reason, None if tasks == "N/A" else tasks)
    except (ValueError, LookupError, OverflowError, BadInput):
        return None


def _amounts(tres: str) -> tuple[int, int, int, int, str | None]:
    """Return the nodes, CPUs, memory, GPUs and GPU model in a TRES string."""
    held = dict(part.split("=", 1) for part in tres.split(",") if "=" in part)
    model = next((key.partition(":")[2] for key in held if key.startswith("gres/gpu:")), None)
    gpus = held.get("gres/gpu") or held.get(f"gres/gpu:{model}", "0")
    return int(held.get("node", 1)) or 1, int(held["cpu"]), _size(held.get("mem", "0M")), int(gpus), model


def _outcome(state: str, at: int, status: str) -> Outcome | None:
    if not (cause := _CAUSES.get(state)):
        return None
    code, signal = map(int, status.split(":"))
    if cause is not Cause.EXITED:
        return Outcome(cause, at, detail=f"Slurm has it as {state}.")
    return Outcome(cause, at, 128 + signal if signal else code or int(state == "FAILED"), signal or None)


def _size(text: str) -> int:
    return int(float(text.rstrip("KMGTP")) * 1024 ** ("KMGTP".find(text[-1]) + 1))
