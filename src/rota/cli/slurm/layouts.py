"""The output formats of squeue and sinfo, which are given as `-o '%.8i %j'` or `-O jobid:.8,name`."""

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
# Part of a list would read as a shorter list, so these fields overflow their column when they hold one.
_LISTS = (
    *("arraytaskid", "dependency", "excnodes", "gres", "gresused", "groups", "jobarrayid", "nodelist", "reasonlist"),
    *("reqnodes", "tres", "tres-alloc"),
)
_LIST = re.compile(r"[\[,?]|^[0-9]+-")


class Field:
    """A value that can be printed or sorted by.

    `letter` is its name after a `%`. It sorts by `key`, or else by its text, with digits compared as numbers.
    """

    def __init__(
        self, letter: str, heading: str, value: Callable[[Any], object], key: Callable[[Any], Any] | None = None
    ) -> None:
        self.letter, self.heading, self.value = letter, heading, value
        self.key = key or (lambda row: _natural(str(value(row))))

    @classmethod
    def fixed(cls, letter: str, heading: str, value: object) -> Field:
        """Make a field for something in Slurm that has only one value in Rota."""
        return cls(letter, heading, lambda _: value)


class Column:
    """A field's place in the output. A width of None fits the widest value, and 0 means no padding."""

    def __init__(self, name: str, width: int | None, right: bool, suffix: str) -> None:
        self.name, self.width, self.right, self.suffix = name, width and min(width, _WIDEST), right, suffix


class Layout:
    """The columns that were chosen, with the means to sort rows and print them."""

    def __init__(self, fields: Mapping[str, Field], subject: str, shared: Container[str] = ()) -> None:
        """Start with no columns. A `shared` field is read from each row's `template`, once for each template."""
        self._fields, self._subject, self._shared = fields, subject, shared
        self._by_letter = {field.letter: name for name, field in fields.items() if field.letter}
        self._prefix = ""
        self.columns: list[Column] = []

    def choose(self, given: Arguments, variable: str, default: str, preset: bool = False) -> Layout:
        """Read the format from an option, else the environment variables, else `default`.

        If another option has `preset` the default, as --long does, the variables are not read.
        """
        short, long = given.last("format"), given.last("Format")
        if short is None and long is None and not preset:
            short, long = os.environ.get(variable) or None, os.environ.get(f"{variable}2") or None
        if long is not None and short is None:
            self._read_names(long)
        else:
            self._read_letters(default if short is None else short)
        return self

    def names(self, order: str) -> set[str]:
        """Return the names of the fields that are printed or sorted by."""
        return {column.name for column in self.columns} | {name for name, _ in self._keys(order)}

    def sort(self, rows: list[Any], order: str) -> None:
        """Sort rows in place by fields' letters or names, as in `P,t,-V`."""
        for name, descending in reversed(self._keys(order)):
            keys = self._for_each(rows, name, self._fields[name].key)
            rows[:] = [rows[at] for at in sorted(range(len(rows)), key=keys.__getitem__, reverse=descending)]

    def show(self, rows: Sequence[object], given: Arguments) -> None:
        heading = "noheader" not in given
        if heading and ("long" in given or "iterate" in given):
            print(time.ctime())
        count, cells = len(rows) + 1, [self._cells(column, rows) for column in self.columns]
        lines = list(map("".join, zip([self._prefix] * count, *cells, ["\n"] * count)))
        print("".join(lines if heading else lines[1:]), end="")

    def _keys(self, order: str) -> list[tuple[str, bool]]:
        words = [typed.strip() for typed in order.split(",")]
        return [(self._named(word.lstrip("+-#"), "sort"), word.startswith("-")) for word in words]

    def _for_each(self, rows: Sequence[Any], name: str, work: Callable[[Any], Any]) -> list[Any]:
        if name not in self._shared:
            return list(map(work, rows))
        templates = [row.template for row in rows]
        results = {template: work(template) for template in set(templates)}
        return [results[template] for template in templates]

    def _cells(self, column: Column, rows: Sequence[object]) -> list[str]:
        """Return a column's padded cells, the heading first."""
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
    """Yield once, or with --iterate, at that interval until interrupted."""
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
