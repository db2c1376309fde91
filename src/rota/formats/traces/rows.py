"""Splits lines into cells, for the formats that have a header and may have been through a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rota.formats.traces.fields import Line
from rota.formats.traces.jobs import Trace
from rota.model.errors import BadInput
from rota.model.words import counted

_FIRST_DAY, _LAST_DAY = 36526, 54789  # the years 2000 to 2050, as spreadsheets number their days


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]  # only their letters, in lower case
    quoting: bool = True


def possible_headers(head: Sequence[Line]) -> Iterator[Header]:
    for number, text in head:
        for delimiter in "|,;\t":
            if delimiter in text:
                # sacct quotes nothing, so between its bars a quotation mark is only a character.
                yield Header(number, delimiter, _names(text.split(delimiter)), delimiter != "|" or '"' in text)


def rows(header: Header, lines: Iterable[Line]) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line's number. Comments, empty rows and the header's repeats are left out."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, text in lines:
            if number > header.line and (numbers or not text.startswith("#")):
                numbers.append(number)
                yield text + "\n"

    quote = '"' if header.quoting else None
    try:
        for row in csv.reader(texts(), delimiter=header.delimiter, quotechar=quote, skipinitialspace=True):
            cells = [cell.strip() for cell in row]
            if len(numbers) > 1 and row[-1].endswith("\n"):
                raise csv.Error("a quotation mark is never closed")
            if any(cells) and not (cells[0][:1].isalpha() and _names(cells) == header.names):
                yield numbers[0], cells
            numbers.clear()
    except csv.Error as error:
        raise BadInput(f"line {numbers[0]}: {error}.") from None


def by_name(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """Columns with no name may be missing from the end, and empty cells may be added there."""
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        raise BadInput(f"it has {counted(len(cells), 'field')}, where {len(names)} were expected.")
    return dict(zip(names, cells, strict=False))


def unambiguous(trace: Trace) -> Trace:
    if trace.jobs and all(_FIRST_DAY <= job.submitted <= _LAST_DAY for job in trace.jobs):
        raise BadInput(
            f"submit times such as {trace.jobs[0].submitted:.2f} could be seconds or a spreadsheet's days. "
            "Write them like 2017-10-09 07:01:55, or in seconds from 0."
        )
    return trace


def _names(cells: Iterable[str]) -> list[str]:
    return [re.sub(r"[^a-z]", "", cell.lower()) for cell in cells]
