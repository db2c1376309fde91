"""The output of `sacct --parsable2`, with a header, or without one in the columns that Sonar asks for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rota.model.errors import BadInput
from rota.model.units import parse_duration
from rota.simulator.traces.rows import (
    Header,
    Job,
    Line,
    Trace,
    amount,
    by_name,
    each_line,
    moment,
    possible_headers,
    rows,
    unambiguous,
    whole,
)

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
_OWN_COLUMNS = {"jobid", "jobidraw", "alloctres"}
_NO_TIME = ("unknown", "none", "")
_NO_LIMIT = ("", "partition_limit", "invalid")


def recognises(head: Sequence[Line]) -> bool:
    return any(_headers(head)) or any(text.count("|") >= _SONAR.count("|") for _, text in head)


def read(head: Sequence[Line], lines: Iterable[Line]) -> Trace:
    header = next(_headers(head), Header(0, "|", _SONAR.split("|"), quoting=False))
    for names in _NEEDED:
        if not any(name.lower() in header.names for name in names):
            raise BadInput(f"line {header.line}: there is no {names[0]} column. Use `{COMMAND}`.")

    job_id = ""

    def record(cells: list[str]) -> list[Job | None]:
        nonlocal job_id
        row = _row(header.names, cells)
        number, dot, step = row.get("jobid", row.get("jobidraw", "")).partition(".")
        # A step comes after its job. Otherwise 7.0 is a job, whose id has been through a spreadsheet.
        is_step, job_id = dot and (step != "0" or number == job_id), number
        return [] if is_step else [_job(row)]

    return unambiguous(Trace.of(job for jobs in each_line(rows(header, lines), record) for job in jobs))


def _headers(head: Sequence[Line]) -> Iterator[Header]:
    """Yield the lines that could be sacct's header. Other tables have a job id too, but also a duration column."""
    for header in possible_headers(head):
        if _OWN_COLUMNS.intersection(header.names) and not {"duration", "runtime"}.intersection(header.names):
            yield header


def _row(names: Sequence[str], cells: list[str]) -> dict[str, str]:
    if (extra := len(cells) - len(names)) > 0 and "jobname" in names:
        at = names.index("jobname")  # sacct does not escape the bars in a name
        del cells[at : at + extra]
    return by_name(names, cells)


def _job(row: Mapping[str, str]) -> Job | None:
    if any(row[name].lower() in _NO_TIME for name in ("start", "end") if name in row):
        return None
    if row.get("state", "").upper() in ("PENDING", "RUNNING", "SUSPENDED"):
        return None
    tres = dict(part.partition("=")[::2] for part in (row.get("alloctres") or row.get("reqtres", "")).split(","))
    cpus = tres.get("cpu") or row.get("alloccpus") or row.get("ncpus") or row.get("reqcpus") or "0"
    # GPUs are listed both as a total and by model.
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
