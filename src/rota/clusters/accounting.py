"""The jobs that have started on a cluster, from one call of sacct."""

import re
from dataclasses import dataclass

from rota.dialect import hostlists
from rota.model.errors import BadInput
from rota.model.runs import AttemptId, Cause, Outcome

# A job's name and folder are its owner's text, and may hold line breaks and any fixed mark. So the delimiter is random.
_FIELDS = "JobIDRaw,UID,Account,State,Submit,Start,End,TimelimitRaw,ExitCode,AllocTRES,NodeList,JobName,WorkDir,NNodes"
_NO_LIMIT = 365 * 24 * 60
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
class Stint:
    """One time that a job ran. Its amounts are over all its nodes."""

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
        """The attempt of Rota's that it claims to be."""
        found = re.search(r"/spools/([0-9]{1,12})\.([0-9]{1,6})$", self.folder)
        return AttemptId(int(found[1]), int(found[2])) if found else None


def question(seconds: float, delimiter: str) -> list[str]:
    """For all that ran in the last so many seconds."""
    options = ["--allusers", "--allocations", "--duplicates", "--noheader", "--parsable", f"--delimiter={delimiter}"]
    return ["env", "SLURM_TIME_FORMAT=%s", "sacct", *options, f"--starttime=now-{int(seconds)}", f"--format={_FIELDS}"]


def read_stints(answer: str, delimiter: str) -> list[Stint]:
    """In order of their starts."""
    cells, width = answer.split(delimiter), len(_FIELDS.split(","))
    rows = (cells[at : at + width] for at in range(0, len(cells) - width, width))
    return sorted(filter(None, map(_stint, rows)), key=lambda stint: stint.started_at)


def _stint(row: list[str]) -> Stint | None:
    """None for one that has not started."""
    job, uid, account, state, submitted, started, ended, minutes, status, tres, nodes, name, folder, _ = row
    held = dict(part.split("=", 1) for part in tres.split(",") if "=" in part)
    try:
        return Stint(
            int(job),
            int(uid),
            account,
            name,
            folder,
            int(submitted),
            int(started),
            int(minutes) * 60 if minutes.isdigit() and int(minutes) != _NO_LIMIT else None,
            tuple(hostlists.expand(nodes)),
            int(held["cpu"]),
            _size(held.get("mem", "0M")),
            int(held.get("gres/gpu", 0)),
            next((key.partition(":")[2] for key in held if key.startswith("gres/gpu:")), None),
            _outcome(state.partition(" ")[0], int(ended), status) if ended.isdigit() else None,
        )
    except (ValueError, KeyError, BadInput):
        return None


def _outcome(state: str, at: int, status: str) -> Outcome | None:
    if not (cause := _CAUSES.get(state)):
        return None
    code, signal = map(int, status.split(":"))
    if cause is not Cause.EXITED:
        return Outcome(cause, at, detail=f"Slurm has it as {state}.")
    return Outcome(cause, at, 128 + signal if signal else code or int(state == "FAILED"), signal or None)


def _size(text: str) -> int:
    return int(float(text.rstrip("KMGTP")) * 1024 ** ("KMGTP".find(text[-1]) + 1))
