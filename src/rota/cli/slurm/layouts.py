"""The two ways in which squeue and sinfo are told what to print: `-o '%.8i %j'` and `-O jobid:.8,name`."""

from __future__ import annotations

import os
import re
import time

from rota.cli.output import plain
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterator, Mapping, Sequence
    from typing import Any

    from rota.cli.slurm.arguments import Arguments

_WIDEST = 10_000
_NEVER_CUT = ("timeused", "timeleft", "timelimit")  # part of a duration would read as another
# And part of a list would read as a shorter one, so these overflow their column when they hold one.
_LISTS = (
    *("arraytaskid", "dependency", "excnodes", "gres", "gresused", "groups", "jobarrayid", "nodelist", "reasonlist"),
    *("reqnodes", "tres", "tres-alloc"),
)
_LIST = re.compile(r"[\[,?]|^[0-9]+-")


class Field:
    """`letter` is its name after a `%`. It is sorted by `key`, or else by its text with the numbers as numbers."""

    def __init__(
        self, letter: str, heading: str, value: Callable[[Any], object], key: Callable[[Any], Any] | None = None
    ) -> None:
        self.letter, self.heading, self.value = letter, heading, value
        self.key = key or (lambda row: _natural(str(value(row))))

    @classmethod
    def fixed(cls, letter: str, heading: str, value: object) -> Field:
        """For a notion of Slurm's that has only one value here."""
        return cls(letter, heading, lambda _: value)


class Column:
    """A width of None fits the widest value, and 0 pads nothing."""

    def __init__(self, name: str, width: int | None, right: bool, suffix: str) -> None:
        self.name, self.width, self.right, self.suffix = name, width and min(width, _WIDEST), right, suffix


class Layout:
    def __init__(self, fields: Mapping[str, Field], subject: str, shared: Container[str] = ()) -> None:
        """In the `shared` fields, a row has the values of the row that it is `like`."""
        self._fields, self._subject, self._shared = fields, subject, shared
        self._by_letter = {field.letter: name for name, field in fields.items() if field.letter}
        self._prefix = ""
        self.columns: list[Column] = []

    def choose(self, given: Arguments, variable: str, default: str, preset: bool = False) -> Layout:
        """An option wins, then the default if an option has `preset` it, then the variables."""
        short, long = given.last("format"), given.last("Format")
        if short is None and long is None and not preset:
            short, long = os.environ.get(variable) or None, os.environ.get(f"{variable}2") or None
        if long is not None and short is None:
            self._read_names(long)
        else:
            self._read_letters(default if short is None else short)
        return self

    def names(self, order: str) -> set[str]:
        """Of the fields that it prints or sorts by."""
        return {column.name for column in self.columns} | {name for name, _ in self._keys(order)}

    def sort(self, rows: list[Any], order: str) -> None:
        """By letters or names, as in `P,t,-V`."""
        for name, descending in reversed(self._keys(order)):
            keys = self._for_each(rows, name, self._fields[name].key)
            rows[:] = [rows[at] for at in sorted(range(len(rows)), key=keys.__getitem__, reverse=descending)]

    def show(self, rows: Sequence[object], given: Arguments) -> None:
        heading = "noheader" not in given
        if heading and ("long" in given or "iterate" in given):
            print(time.ctime())
        count, cells = len(rows) + 1, [self._cells(column, rows) for column in self.columns]
        lines = list(map("".join, zip([self._prefix] * count, *cells, ["\n"] * count)))
        print("".join(lines[int(not heading) :]), end="")

    def _keys(self, order: str) -> list[tuple[str, bool]]:
        words = [typed.strip() for typed in order.split(",")]
        return [(self._named(word.lstrip("+-#"), "sort"), word.startswith("-")) for word in words]

    def _for_each(self, rows: Sequence[Any], name: str, work: Callable[[Any], Any]) -> list[Any]:
        if name not in self._shared:
            return list(map(work, rows))
        likes = [row.like for row in rows]
        return list(map({like: work(like) for like in set(likes)}.__getitem__, likes))

    def _cells(self, column: Column, rows: Sequence[object]) -> list[str]:
        """The heading, and then the values."""
        field = self._fields[column.name]
        texts = self._for_each(rows, column.name, lambda row: plain(field.value(row)))
        distinct = set(texts)
        width = max(map(len, [field.heading, *distinct])) if column.width is None else column.width
        pad, most = str.rjust if column.right else str.ljust, width or None
        cut = None if column.name in _NEVER_CUT else most
        whole = {text for text in distinct if column.name in _LISTS and _LIST.search(text)}
        cells = {text: pad(text if text in whole else text[:cut], width) + column.suffix for text in distinct}
        return [pad(field.heading[:most], width) + column.suffix, *map(cells.__getitem__, texts)]

    def _read_letters(self, text: str) -> None:
        if text == "%all":
            text = "|".join(f"%{letter}" for letter in self._by_letter)
        self._prefix, *parts = text.split("%")
        for part in parts:
            match = re.fullmatch(r"(-?)(\.?)(#|[0-9]{0,9})(.?)(.*)", part, re.DOTALL)
            assert match
            width = None if match[3] == "#" else int(match[3] or 0)
            self.columns.append(Column(self._named(match[4], "format"), width, bool(match[2]), match[5]))

    def _read_names(self, text: str) -> None:
        for part in text.split(","):
            match = re.fullmatch(r"([^:]*)(:?)(\.?)([0-9]{0,9})(.*)", part.lstrip(), re.DOTALL)
            assert match
            width = int(match[4] or 0) if match[2] else 20
            self.columns.append(Column(self._named(match[1].strip(), "format"), width, bool(match[3]), match[5]))

    def _named(self, typed: str, purpose: str) -> str:
        if (name := self._by_letter.get(typed, typed.lower())) not in self._fields:
            raise Usage(
                f"Invalid {self._subject} {purpose} specification: {typed[:60] or '(empty)'}\n--help lists the fields.",
                1,
            )
        return name


def repeatedly(given: Arguments) -> Iterator[None]:
    """Once, or with --iterate, until interrupted."""
    typed = given.last("iterate")
    if typed is not None and not re.fullmatch(r"0*[1-9][0-9]{0,5}", typed):
        raise Usage(f"--iterate={typed[:60]} is not a number of seconds.", 1)
    yield
    while typed:
        print(flush=True)
        time.sleep(int(typed))
        yield


def field_names(fields: Mapping[str, Field]) -> list[str]:
    return [f"{name}(%{field.letter})" if field.letter else name for name, field in fields.items()]


def _natural(text: str) -> list[object]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,18})", text))]
