"""The output of `sacct --parsable2`, with a header, or without one in the columns that Sonar asks for."""

import re
from collections.abc import Iterable, Mapping, Sequence

from rota.formats.traces.fields import Line, amount, each_line, moment, whole
from rota.formats.traces.jobs import Job, Trace
from rota.model.errors import BadInput
from rota.model.units import parse_duration

COMMAND = "sacct -aXP -S START -o JobID,User,Account,Submit,Start,End,Timelimit,AllocTRES"

_SONAR = (
    "jobid|jobidraw|user|account|state|start|end|avecpu|avediskread|avediskwrite|averss|avevmsize|elapsedraw|exitcode|"
    "layout|maxrss|maxvmsize|mincpu|reqcpus|reqmem|reqnodes|reservation|submit|suspended|systemcpu|timelimitraw|"
    "usercpu|nodelist|partition|alloctres|priority|jobname"
)
_NEEDED = (
    ("Submit",),
    ("ElapsedRaw", "Elapsed", "End"),
    ("ElapsedRaw", "Elapsed", "Start"),
    ("AllocTRES", "ReqTRES", "AllocCPUS", "NCPUS", "ReqCPUS"),
)
_NO_TIME = ("unknown", "none", "")
_NO_LIMIT = ("", "partition_limit", "invalid")


def recognises(head: Sequence[Line]) -> bool:
    return any(_is_header(text) or text.count("|") >= _SONAR.count("|") for _, text in head)


def read(head: Sequence[Line], lines: Iterable[Line]) -> Trace:
    start, header = next((line for line in head if _is_header(line[1])), (0, _SONAR))
    columns = [name.strip() for name in header.lower().split("|")]
    for names in _NEEDED:
        if not any(name.lower() in columns for name in names):
            raise BadInput(f"line {start}: there is no {names[0]} column. Use `{COMMAND}`.")

    def record(text: str) -> list[Job | None]:
        row = _row(columns, text)
        is_step = "." in row.get("jobid", row.get("jobidraw", ""))
        return [] if is_step else [_job(row)]

    rows = (line for line in lines if line[0] > start and line[1] != header and not line[1].startswith("#"))
    return Trace.of(job for jobs in each_line(rows, record) for job in jobs)


def _is_header(text: str) -> bool:
    return "|" in text and bool(re.search(r"(^|\|) *(jobid|jobidraw|alloctres) *(\||$)", text, re.IGNORECASE))


def _row(columns: Sequence[str], text: str) -> dict[str, str]:
    values = [value.strip() for value in text.split("|")]
    if (extra := len(values) - len(columns)) > 0 and "jobname" in columns:
        at = columns.index("jobname")  # sacct does not escape the bars in a name
        del values[at : at + extra]
    if len(values) != len(columns):
        raise BadInput(f"it has {len(values)} fields, where {len(columns)} were expected.")
    return dict(zip(columns, values, strict=True))


def _job(row: Mapping[str, str]) -> Job | None:
    if any(row[name].lower() in _NO_TIME for name in ("start", "end") if name in row):
        return None
    if row.get("state", "").upper() in ("PENDING", "RUNNING", "SUSPENDED"):
        return None
    tres = dict(part.partition("=")[::2] for part in (row.get("alloctres") or row.get("reqtres", "")).split(","))
    cpus = tres.get("cpu") or row.get("alloccpus") or row.get("ncpus") or row.get("reqcpus") or "0"
    # GPUs are listed both in all and by model.
    by_model = [count for name, count in tres.items() if name.startswith("gres/gpu:")]
    gpus = sum(whole(count, "the GPU count") for count in ([tres["gres/gpu"]] if "gres/gpu" in tres else by_model))
    limit = row.get("timelimitraw", row.get("timelimit", ""))
    return Job(
        moment(row["submit"], "Submit"),
        _duration(row),
        amount(cpus, "the CPU count"),
        gpus,
        None if limit.lower() in _NO_LIMIT else parse_duration(limit),
        row.get("user", ""),
        row.get("account") or None,
    )


def _duration(row: Mapping[str, str]) -> float:
    if "elapsedraw" in row:
        return amount(row["elapsedraw"], "ElapsedRaw")
    if "elapsed" in row:
        return parse_duration(row["elapsed"]) or 0
    return max(moment(row["end"], "End") - moment(row["start"], "Start"), 0)  # local clocks go back in autumn
