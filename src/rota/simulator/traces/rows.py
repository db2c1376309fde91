"""What the readers of traces share: `Job` and `Trace`, parsers of numbers and times, and splitting into cells.

A format that has a header may have been through a spreadsheet, so the splitting allows for that.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from rota.model.errors import BadInput, quoted
from rota.model.words import counted

Line = tuple[int, str]  # its number, and its text
_Raw = TypeVar("_Raw")
_Record = TypeVar("_Record")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LARGEST = 1e10  # beyond any real count or duration; as a Unix time, the year 2286
_FIRST_DAY, _LAST_DAY = 36526, 54789  # the years 2000 to 2050, as spreadsheets number their days


class Job(NamedTuple):
    """One job of a trace. Its CPUs and GPUs are the totals over all its nodes."""

    submitted: float
    duration: float
    cpus: float = 0
    gpus: int = 0
    limit: int | None = None
    user: str = ""
    team: str | None = None


class Trace(NamedTuple):
    jobs: list[Job]  # in arrival order
    skipped: int = 0  # records of work that never ran, or had not ended
    cpus: int | None = None  # the size of the machine, where the trace says
    gpus: int | None = None

    @property
    def uses_gpus(self) -> bool:
        return any(job.gpus for job in self.jobs)

    @classmethod
    def of(cls, records: Iterable[Job | None]) -> "Trace":
        """Build a trace from records in any order. None, and a job that asks for nothing, count as skipped."""
        jobs, skipped = [], 0
        for job in records:
            if job is None or not (job.cpus or job.gpus):
                skipped += 1
            else:
                jobs.append(job)
        return cls(sorted(jobs, key=lambda job: job.submitted), skipped)


def each_line(lines: Iterable[tuple[int, _Raw]], read: Callable[[_Raw], _Record]) -> Iterator[_Record]:
    """Apply `read` to each line, and put the line's number in any error."""
    for number, raw in lines:
        try:
            yield read(raw)
        except BadInput as error:
            raise BadInput(f"line {number}: {error}") from None


def signed(text: str, what: str) -> float:
    if not _NUMBER.fullmatch(text):
        raise BadInput(f"{what} is {quoted(text)}, which is not a plain number such as 1200 or 0.5.")
    if abs(number := float(text)) > _LARGEST:
        raise BadInput(f"{what} is {quoted(text)}, which is too large. Times are in seconds.")
    return number


def amount(text: str, what: str) -> float:
    if (number := signed(text, what)) < 0:
        raise BadInput(f"{what} is {quoted(text)}, but cannot be negative.")
    return number


def whole(text: str, what: str) -> int:
    if not (number := amount(text, what)).is_integer():
        raise BadInput(f"{what} is {quoted(text)}, which is not a whole number.")
    return int(number)


def moment(text: str, what: str) -> float:
    """Parse a time: a count of seconds, or a date with the year first. A date with no zone is read as UTC."""
    if _NUMBER.fullmatch(text):
        return amount(text, what)
    with suppress(ValueError):
        time = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    raise BadInput(f"{what} is {quoted(text)}. Write times like 2017-10-09 07:01:55, or in seconds.")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]  # only their letters, in lower case
    quoting: bool = True


def possible_headers(head: Sequence[Line]) -> Iterator[Header]:
    """Yield each line as a header, once for each delimiter that it contains."""
    for number, text in head:
        for delimiter in "|,;\t":
            if delimiter in text:
                # sacct quotes nothing, so between its bars a quotation mark is only a character.
                yield Header(number, delimiter, _names(text.split(delimiter)), delimiter != "|" or '"' in text)


def rows(header: Header, lines: Iterable[Line]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells. Comments, empty rows and repeats of the header are left out."""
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
    """Map column names to cells.

    Columns with no name may be missing from the end, and empty cells may be added there.
    """
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        raise BadInput(f"it has {counted(len(cells), 'field')}, where {len(names)} were expected.")
    return dict(zip(names, cells, strict=False))


def unambiguous(trace: Trace) -> Trace:
    """Return the trace, or refuse it if its submit times could be a spreadsheet's day numbers."""
    if trace.jobs and all(_FIRST_DAY <= job.submitted <= _LAST_DAY for job in trace.jobs):
        raise BadInput(
            f"submit times such as {trace.jobs[0].submitted:.2f} could be seconds or a spreadsheet's days. "
            "Write them like 2017-10-09 07:01:55, or in seconds from 0."
        )
    return trace


def _names(cells: Iterable[str]) -> list[str]:
    return [re.sub(r"[^a-z]", "", cell.lower()) for cell in cells]
