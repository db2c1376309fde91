"""The two ways in which squeue and sinfo are told what to print: `-o '%.8i %j'` and `-O jobid:.8,name`."""

from __future__ import annotations

import os
import re
import time

from rota.cli.display import plain
from rota.dialect.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence
    from typing import Any

    from rota.cli.slurm.arguments import Arguments

_WIDEST = 10_000
_NEVER_CUT = ("timeused", "timeleft", "timelimit")  # part of a duration would read as another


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
    def __init__(self, fields: Mapping[str, Field], subject: str) -> None:
        self._fields, self._subject = fields, subject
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

    def sort(self, rows: list[Any], order: str) -> None:
        """By letters or names, as in `P,t,-V`."""
        for typed in reversed(order.split(",")):
            word = typed.strip().lstrip("+-#")
            rows.sort(key=self._fields[self._named(word, "sort")].key, reverse=typed.strip().startswith("-"))

    def show(self, rows: Sequence[object], given: Arguments) -> None:
        heading = "noheader" not in given
        if heading and ("long" in given or "iterate" in given):
            print(time.ctime())
        cells = [self._cells(column, rows) for column in self.columns]
        lines = (self._prefix + "".join(each[at] for each in cells) for at in range(int(not heading), len(rows) + 1))
        print("".join(f"{line}\n" for line in lines), end="")

    def _cells(self, column: Column, rows: Sequence[object]) -> list[str]:
        """The heading, and then the values."""
        field = self._fields[column.name]
        texts = [field.heading, *(plain(field.value(row)) for row in rows)]
        width = max(map(len, texts)) if column.width is None else column.width
        if width:
            cut = 1 if column.name in _NEVER_CUT else len(texts)
            texts[:cut] = [text[:width] for text in texts[:cut]]
        return [(text.rjust(width) if column.right else text.ljust(width)) + column.suffix for text in texts]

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
