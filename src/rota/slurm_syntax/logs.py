"""Slurm's log files: name patterns such as `logs/%x-%j.out`, how they are opened, and the lines that Slurm adds."""

from __future__ import annotations

import os
import re
import time

from rota.model.errors import BadInput, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

NO_TASK = "4294967294"  # what Slurm writes for %a outside an array
_WIDEST = 10


def expand(pattern: str, variables: Mapping[str, str]) -> str:
    """Fill in a file name pattern from the SLURM_* variables of its writer. A field that they lack stays as typed."""
    if "\\" in pattern:  # a backslash anywhere turns off every field
        return re.sub(r"\\(.?)", r"\1", pattern)
    job, step = variables.get("SLURM_JOB_ID"), variables.get("SLURM_STEP_ID")
    values = {
        "%": "%",
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", NO_TASK),
        "J": f"{job}.{step}" if step else job,
        "j": job,
        "N": variables.get("SLURMD_NODENAME"),
        "n": variables.get("SLURM_NODEID", "0"),
        "s": step or "batch",
        "t": variables.get("SLURM_PROCID", "0"),
        "u": variables.get("SLURM_JOB_USER"),
        "x": variables.get("SLURM_JOB_NAME"),
    }

    def fill(field: re.Match[str]) -> str:
        value = values.get(field[2])
        if value is None:
            return field[0]
        if field[2] in "%Nux" or value == "batch":
            return value
        number, dot, rest = value.partition(".")
        return number.zfill(min(int(field[1] or 0), _WIDEST)) + dot + rest

    return re.sub(r"%([0-9]{0,9})(.)", fill, pattern)


def appends(open_mode: str) -> bool:
    """Return whether a value of `--open-mode` means append."""
    if open_mode[:1].lower() not in ("a", "t"):
        raise BadInput(f"{quoted(open_mode)} is neither append nor truncate.")
    return open_mode[0].lower() == "a"


def log_name(path: str) -> str:
    """Return a log's path, or refuse one with an unexpanded ~ or variable in it.

    Missing folders are made, and the obvious command to remove one called ~ or $SCRATCH would remove the real one.
    """
    if path.startswith(("~", "$")) or "/$" in os.path.dirname(path):
        raise BadInput(f"{quoted(path)} would be taken as it is: ~ and variables are not expanded. Write the path out.")
    return path


def open_log(path: str, append: bool) -> int:
    """Open a log, making its folder if needed, and return the descriptor.

    Every write goes to the end, even in a file that is emptied first, so several writers can share it.
    """
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        return os.open(path, flags, 0o666)


def cancelled(what: str, node: str, timeout: bool) -> bytes:
    """Return the line that Slurm logs for a cancellation. `what` is like `JOB 1000` or `STEP 1000.0`."""
    when, why = time.strftime("%Y-%m-%dT%H:%M:%S"), " DUE TO TIME LIMIT" if timeout else ""
    return f"slurmstepd: error: *** {what} ON {node} CANCELLED AT {when}{why} ***\n".encode()


def oom_killed(step: str, kills: int) -> bytes:
    """Return Slurm's line for OOM kills, which tools search logs for. `step` is like `1000.0` or `1000.batch`."""
    why = "Some of your processes may have been killed by the cgroup out-of-memory handler."
    return f"slurmstepd: error: Detected {kills} oom-kill event(s) in StepId={step}. {why}\n".encode()
