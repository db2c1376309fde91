"""The names of log files, such as `logs/%x-%j.out`."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

NO_TASK = "4294967294"  # what Slurm writes for %a outside an array
_WIDEST = 10


def expand(pattern: str, variables: Mapping[str, str]) -> str:
    """`variables` are the SLURM_* variables of whatever writes the file. A field that they lack stays as typed."""
    if "\\" in pattern:  # turns every field off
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
