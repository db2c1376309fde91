"""A CSV file with a row for each job, such as the Philly trace."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rota.formats.traces.fields import Line, amount, each_line, moment, whole
from rota.formats.traces.jobs import Job, Trace
from rota.model.errors import BadInput, quoted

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


class _Header(NamedTuple):
    line: int
    delimiter: str
    meanings: list[str | None]


def recognises(head: Sequence[Line]) -> bool:
    return any(_headers(head))


def read(head: Sequence[Line], lines: Iterable[Line]) -> Trace:
    header = next(_headers(head))
    for needed in (["submitted"], ["duration"], ["gpus", "cpus"]):
        if not set(needed).intersection(header.meanings):
            raise BadInput(
                f"line {header.line}: a CSV trace needs the columns timestamp, duration, and num_gpus or cpus."
            )
    for meaning, names in _NAMES.items():
        if header.meanings.count(meaning) > 1:
            raise BadInput(f"line {header.line}: more than one column could be {names[0]}. Keep one.")
    blank = f'{header.delimiter} "'
    rows = (line for line in lines if line[0] > header.line and line[1].strip(blank) and line[1][0] != "#")
    return Trace.of(each_line(rows, lambda text: _job(header, text)))


def _headers(head: Sequence[Line]) -> Iterator[_Header]:
    for number, text in head:
        for delimiter in ",;\t|":
            meanings = [_MEANINGS.get(re.sub(r"[^a-z]", "", name.lower())) for name in text.split(delimiter)]
            if len(set(meanings) - {None}) >= 2:
                yield _Header(number, delimiter, meanings)


def _job(header: _Header, text: str) -> Job:
    try:
        cells = next(csv.reader([text], delimiter=header.delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise BadInput(f"{error}.") from None
    meanings = header.meanings
    if any(cell.strip() for cell in cells[len(meanings) :]) or any(meanings[len(cells) :]):
        raise BadInput(f"it has {len(cells)} fields, but the header has {len(meanings)}.")
    row = {meaning: cell.strip() for meaning, cell in zip(meanings, cells, strict=False) if meaning}

    def number(meaning: str, default: str = "") -> str:
        cell = row.get(meaning) or default
        if header.delimiter != ";":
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
