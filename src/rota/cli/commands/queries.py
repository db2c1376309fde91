"""`rota query`."""

from __future__ import annotations

import io
import itertools
import sys

from rota.cli.output import note, plain
from rota.cli.prompts import read_file
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import TooLarge
from rota.model.sizes import MAX_SQL
from rota.model.text import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from rota.cli.parsing import Parser

_MEASURED_ROWS = 1000  # rows that set the widths of a table's columns
_WIDEST = 80


def query(parser: Parser) -> None:
    parser.add_argument("sql", metavar="SQL", nargs="?", help="in quotes; files are named like 'data/*.parquet'")
    parser.add_argument("-f", "--file", metavar="PATH", help="read the SQL from a file, or - for standard input")
    parser.add_argument("--cluster", metavar="NAME", help="default: your own, else an admin's, else the built-in one")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--format", choices=["table", "csv", "json"], type=str.lower, default="table")
    for form in ("csv", "json"):
        forms.add_argument(f"--{form}", dest="format", action="store_const", const=form, help=f"print {form.upper()}")
    args = parser.parse()
    if (args.sql is None) == (args.file is None):
        parser.error("give either the SQL or -f")
    sql = _read(args.file) if args.file else args.sql
    chunks = calls.query(Transport(), sql, args.cluster, args.format, note)
    if args.format == "table":
        return _print_table(chunks)
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    return None


def _read(path: str) -> str:
    if len(data := read_file(path, MAX_SQL)) > MAX_SQL:
        raise TooLarge(f"The query is longer than the limit of {MAX_SQL >> 20}M.")
    return decode(data)


class _ChunkReader(io.RawIOBase):
    """A readable file over an iterator of byte strings."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


def _print_table(chunks: Iterator[bytes]) -> None:
    """Print streamed CSV as a table, with column widths taken from the first rows.

    No value is cut: a later one that is wider than its column pushes the rest of its row along.
    """
    import csv

    csv.field_size_limit((1 << 31) - 1)
    records = csv.reader(io.TextIOWrapper(io.BufferedReader(_ChunkReader(chunks)), "utf-8", "replace", newline=""))
    first = list(itertools.islice(records, _MEASURED_ROWS))
    if first[:1] == [["explain_key", "explain_value"]]:  # EXPLAIN's output is a diagram, not a table
        print(*(plain(line) for row in first[1:] for line in row[-1].splitlines()), sep="\n")
        return
    widths = [min(max(len(plain(cell)) for cell in column), _WIDEST) for column in zip(*first, strict=False)]
    for row in itertools.chain(first, records):
        sys.stdout.write("  ".join(map(str.ljust, map(plain, row), widths)).rstrip() + "\n")
