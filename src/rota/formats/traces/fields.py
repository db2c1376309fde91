"""The numbers and times in a trace, and errors that say which line has a bad one."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from rota.model.errors import BadInput, quoted

Line = tuple[int, str]  # its number, and its text
_Raw = TypeVar("_Raw")
_Record = TypeVar("_Record")

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LARGEST = 1e10  # beyond any real count or duration; as a Unix time, the year 2286


def each_line(lines: Iterable[tuple[int, _Raw]], read: Callable[[_Raw], _Record]) -> Iterator[_Record]:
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
    """A count of seconds, or a date with the year first. One with no zone is read as UTC."""
    if _NUMBER.fullmatch(text):
        return amount(text, what)
    with suppress(ValueError):
        time = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    raise BadInput(f"{what} is {quoted(text)}. Write times like 2017-10-09 07:01:55, or in seconds.")
