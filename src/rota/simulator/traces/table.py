"""A CSV file with a row for each job, such as the Philly trace."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rota.model.errors import BadInput, quoted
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

_NAMES = {
    "submitted": ("timestamp", "submit", "submittime", "submittedat", "submittedtime"),
    "duration": ("duration", "runtime"),
    "gpus": ("numgpus", "gpus", "numgpu", "gpunum"),
    "cpus": ("numcpus", "cpus", "numcpu", "cpunum"),
    "limit": ("timelimit",),
    "user": ("user",),
    "team": ("team", "cluster", "vc"),
}
_MEANINGS = {name: meaning for meaning, names in _NAMES.items() for name in names}
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


def recognises(head: Sequence[Line]) -> bool:
    return any(_headers(head))


def read(head: Sequence[Line], lines: Iterable[Line]) -> Trace:
    header = next(_headers(head))
    meanings = [_MEANINGS.get(name, "") for name in header.names]
    for needed in (["submitted"], ["duration"], ["gpus", "cpus"]):
        if not set(needed).intersection(meanings):
            raise BadInput(
                f"line {header.line}: a CSV trace needs the columns timestamp, duration, and num_gpus or cpus."
            )
    for meaning, names in _NAMES.items():
        if meanings.count(meaning) > 1:
            raise BadInput(f"line {header.line}: more than one column could be {names[0]}. Keep one.")
    trace = Trace.of(each_line(rows(header, lines), lambda cells: _job(by_name(meanings, cells), header.delimiter)))
    return unambiguous(trace)


def _headers(head: Sequence[Line]) -> Iterator[Header]:
    return (each for each in possible_headers(head) if len({_MEANINGS.get(name) for name in each.names} - {None}) >= 2)


def _job(row: Mapping[str, str], delimiter: str) -> Job:
    def number(meaning: str, default: str = "") -> str:
        cell = row.get(meaning) or default
        if delimiter != ";":
            return cell
        # Where spreadsheets use semicolons, the decimal mark is usually a comma.
        if _THOUSANDS.fullmatch(cell):
            raise BadInput(f"{quoted(cell)} could be thousands or a fraction. Save numbers without separators.")
        return cell.replace(",", ".")

    team = row.get("team") or None
    return Job(
        moment(row["submitted"], "the submit time"),
        amount(number("duration"), "the duration"),
        amount(number("cpus", "0"), "the CPU count"),
        whole(number("gpus", "0" if "cpus" in row else ""), "the GPU count"),
        math.ceil(amount(number("limit", "0"), "the time limit")) or None,
        row.get("user") or team or "",
        team,
    )
