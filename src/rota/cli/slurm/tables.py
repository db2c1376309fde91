"""The output tables of sacct, sshare and sacctmgr, whose columns are given like `JobID,State%20`."""

from __future__ import annotations

import re

from rota.cli.output import plain
from rota.cli.slurm.arguments import split, unabbreviate
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

    from rota.cli.slurm.arguments import Arguments

    # By heading: the width, negative to justify left, and a function that gives a row's value, or None for a blank.
    Fields = Mapping[str, tuple[int, Callable[[Any], object]]]

OPTIONS = "noheader|n parsable|p parsable2|P"
_WIDEST = 10_000


class Table:
    """The columns that were chosen. It prints rows padded under a rule, or with delimiters for --parsable."""

    def __init__(self, fields: Fields, names: str) -> None:
        self._fields = fields
        self._columns = [column for typed in split(names) or [names] for column in self._read(typed)]

    def show(self, rows: Iterable[object], given: Arguments) -> None:
        given.keep_first("parsable2", "parsable")
        values = [self._fields[heading][1] for heading, _ in self._columns]
        lines = [["" if (found := value(row)) is None else plain(found) for value in values] for row in rows]
        if "parsable" in given or "parsable2" in given:
            head = [[heading for heading, _ in self._columns]]
            between = given.last("delimiter") or "|"
            end = "" if "parsable2" in given else between
        else:
            head = [[_pad(heading[: abs(width) or None], width) for heading, width in self._columns]]
            head.append(["-" * len(heading) for heading in head[0]])
            lines = [[_pad(line[at], width) for at, (_, width) in enumerate(self._columns)] for line in lines]
            between = end = " "
        print("".join(f"{between.join(line)}{end}\n" for line in ([] if "noheader" in given else head) + lines), end="")

    def _read(self, typed: str) -> list[tuple[str, int]]:
        match = re.fullmatch(r"([^%]*)(?:%(-?[0-9]{1,9}))?", typed)
        if match and match[1].lower() == "all":
            headings = list(self._fields)
        else:
            by_word = {heading.replace(" ", ""): heading for heading in self._fields}
            if not (match and (word := unabbreviate(match[1], by_word))):
                raise Usage(f'Invalid field requested: "{typed[:60]}"', 1)
            headings = [by_word[word]]
        return [(each, max(-_WIDEST, min(int(match[2] or self._fields[each][0]), _WIDEST))) for each in headings]


def blank(_: object) -> None:
    """Return no value, for a field that Rota does not measure or have."""


def _pad(text: str, width: int) -> str:
    if width and len(text) > abs(width):
        return text[: abs(width) - 1] + "+"
    return text.rjust(width) if width > 0 else text.ljust(-width)
