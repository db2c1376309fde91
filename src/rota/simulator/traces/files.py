"""Opens a trace file, and detects its format from its contents."""

import gzip
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import islice

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.text import decode
from rota.simulator.traces import sacct, swf, table
from rota.simulator.traces.rows import Line, Trace

MAX_TRACE = 128 << 20
MAX_LINES = 1_000_000
_MAX_LINE = 1 << 16
_HEAD = 200  # lines, in which a header must come


def read_trace(path: str) -> Trace:
    """Read a trace in any of the known formats, gzipped or not. The path `-` is standard input."""
    name = quoted(os.path.basename(path) or path)
    text = decode(_contents(path, name))
    if text.count("\n") > MAX_LINES:
        raise TooLarge(f"The trace {name} has more than the limit of {MAX_LINES:,} lines. Replay a part.")
    try:
        head = list(islice(_lines(text), _HEAD))
        for form in (sacct, table, swf):
            if form.recognises(head):
                trace: Trace = form.read(head, _lines(text))
                return trace
    except BadInput as error:
        raise BadInput(f"In {name}, {error}") from None
    if not head:
        raise BadInput(f"The trace {name} is empty.")
    raise BadInput(
        f"In {name}, line {head[0][0]}: this is not SWF, nor CSV with the columns timestamp, duration and "
        f"num_gpus, nor the output of `{sacct.COMMAND}`."
    )


def _contents(path: str, name: str) -> bytes:
    too_large = TooLarge(f"The trace {name} is larger than the limit of {MAX_TRACE >> 20}M. Replay a part.")
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            if os.fstat(file.fileno()).st_size > MAX_TRACE:
                raise too_large
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MAX_TRACE + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"The trace {name} cannot be read: {cause}.") from None
    if len(data) > MAX_TRACE:
        raise too_large
    return data


def _lines(text: str) -> Iterator[Line]:
    """Yield the lines that are not blank, numbered and stripped. Tabs are kept, as they may mark an empty cell."""
    number, counted = 1, 0
    for match in re.finditer(r"[^\n]+", text):
        number, counted = number + text.count("\n", counted, match.start()), match.start()
        if len(match[0]) > _MAX_LINE:
            raise BadInput(f"line {number}: it is longer than the limit of {_MAX_LINE:,} characters.")
        if (line := match[0].strip(" \r\ufeff\xa0\x1a")).strip() and not line.startswith("```"):
            yield number, unicodedata.normalize("NFC", line)  # so that two spellings of a name are one user
