"""The Standard Workload Format of the Parallel Workloads Archive."""

import math
import re
from collections.abc import Iterable, Sequence

from rota.model.errors import BadInput
from rota.simulator.traces.rows import Job, Line, Trace, amount, each_line, signed

_FIELDS = 18
_SIZE = re.compile(r"; *MaxProcs: *([1-9][0-9]{0,8})\b")
_START = re.compile(r"([-0-9.]+\s+){4}")


def recognises(head: Sequence[Line]) -> bool:
    return any(_SIZE.match(text) or text.startswith("; Version") or _START.match(text) for _, text in head)


def read(head: Sequence[Line], lines: Iterable[Line]) -> Trace:
    records = (line for line in lines if not line[1].startswith((";", "#")))
    sizes = (int(match[1]) for _, text in head if (match := _SIZE.match(text)))
    return Trace.of(each_line(records, _job))._replace(cpus=next(sizes, None))


def _job(text: str) -> Job | None:
    """Parse one record. A field that is not known holds -1."""
    fields = text.partition(";")[0].split()
    if len(fields) != _FIELDS:
        raise BadInput(f"a job in SWF has {_FIELDS} fields, but this has {len(fields)}.")
    submitted, duration = amount(fields[1], "the submit time"), signed(fields[3], "the run time")
    given, asked = signed(fields[4], "the processor count"), signed(fields[7], "the requested processor count")
    limit, cpus = signed(fields[8], "the requested time"), asked if asked > 0 else given
    if duration < 0 or cpus <= 0:
        return None
    team = None if fields[12] == "-1" else fields[12]
    return Job(submitted, duration, cpus, 0, math.ceil(limit) if limit > 0 else None, fields[11], team)
