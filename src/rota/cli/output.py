"""Prints tables, fields and JSON on stdout, and messages on stderr."""

from __future__ import annotations

import json
import os
import sys

from rota.model.words import localise_moments

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import TypeVar

    from rota.wire.common import WarningsView

    Item = TypeVar("Item")

_COLOURS = {
    **dict.fromkeys(("running", "ok", "up"), 32),
    **dict.fromkeys(("pending", "warning", "stopping", "closed"), 33),
    **dict.fromkeys(("failed", "timeout", "out_of_memory", "node_fail", "out_of_credits", "error", "unreachable"), 31),
}


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2 if sys.stdout.isatty() else None))


def note(text: str) -> None:
    """Print a message for a person on stderr, so that it never mixes with data."""
    sys.stdout.flush()
    print(plain(text), file=sys.stderr, flush=True)


def note_warnings(answer: WarningsView) -> None:
    for warning in answer["warnings"]:
        note(warning)


def one_line(error: Exception) -> str:
    """Return an error's text on one line, for places that would show a line break as an escape."""
    return " ".join(str(error).splitlines())


def plain(value: object) -> str:
    """Return a value as text with control characters escaped and times in this machine's zone, or `-` for None.

    Other people's text must not be able to drive this terminal.
    """
    text = "-" if value is None else localise_moments(str(value))
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], cut: bool = False) -> None:
    """Print aligned columns. With `cut`, shorten the last column to fit the terminal."""
    cells = [list(header), *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    terminal = sys.stdout.isatty()
    colour = terminal and not os.environ.get("NO_COLOR")
    screen_width = os.get_terminal_size().columns if terminal and cut else 0
    last_width = screen_width - sum(widths[:-1]) - 2 * len(widths)
    lines = []
    for row in cells:
        if last_width > 10:
            row[-1] = shorten(row[-1], last_width)
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        if colour:
            padded = [_paint(cell) if name == "STATE" else cell for cell, name in zip(padded, header, strict=True)]
        lines.append("  ".join(padded).rstrip())
    print("\n".join(lines))


def _paint(cell: str) -> str:
    code = _COLOURS.get(cell.strip())
    return f"\x1b[{code}m{cell}\x1b[0m" if code else cell


def print_listing(as_json: bool, items: list[Item], header: list[str], row: Callable[[Item], list[object]]) -> None:
    """Print items as JSON, or as a table with `row(item)` for each."""
    if as_json:
        print_json(items)
    else:
        print_table(header, map(row, items))


def print_fields(fields: dict[str, object]) -> None:
    """Print a name and its value on each line, leaving out the empty values."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if value not in (None, "", []):
            print(f"{name:{width}}  {plain(value)}")


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def seconds_between(start: str, end: str | None) -> float:
    """Return the seconds between two ISO timestamps. An `end` of None means now."""
    from datetime import UTC, datetime

    return ((datetime.fromisoformat(end) if end else datetime.now(UTC)) - datetime.fromisoformat(start)).total_seconds()


def local_time(timestamp: str | None) -> str | None:
    """Format an ISO timestamp in this machine's time zone."""
    from datetime import datetime

    return timestamp and f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M:%S}"
