"""Collects the metrics that a job appends to the file that ROTA_METRICS names.

A line is a JSON object, or NAME=NUMBER pairs. Each is copied to the spool's `metrics` as `[time, {name: number}]`.
"""

from __future__ import annotations

import json
import math
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Callable, NamedTuple

from rota.node.reactor import Reactor
from rota.node.spool import Spec, Spool

if TYPE_CHECKING:
    from rota.node.reactor import Callback

METRICS = "metrics"
MOST_NAMES, LONGEST_NAME = 200, 100

_REPORTED = "reported"
_POLL_EVERY = 1
_AT_A_TIME, _MOST_BEHIND, _LONGEST_LINE = 1 << 20, 8 << 20, 64 << 10
# Once the copy is this large, reports are merged for a second. That time doubles with each further _DOUBLING.
# Merging keeps each metric's latest value, and its spikes: the lowest, the highest and the first that is no number.
_ALL_KEPT, _DOUBLING = 2 << 20, 256 << 10


class _Spike(NamedTuple):
    line: int
    name: str
    value: float | None
    step: float | None


class Metrics:
    def __init__(
        self, reactor: Reactor, spool: Spool, spec: Spec, grew: Callback, say: Callable[[bytes], None]
    ) -> None:
        self._reactor, self._spool, self._spec, self._grew, self._say = reactor, spool, spec, grew, say
        self._source: int | None = None
        self._offset, self._size, self._kept_at = 0, 0, 0.0
        self._rest = b""  # of a line that is not whole yet
        self._latest: dict[str, float | None] = {}
        self._merged: dict[str, float | None] = {}
        self._spikes: dict[tuple[str, int], _Spike] = {}  # by name, and 1 for the highest, -1 the lowest, 0 no number
        self._lines = 0
        self._unwritten: list[bytes] = []
        self._complained = False

    def open(self) -> None:
        """Create the file, before the job starts. The job cannot replace it, so it is safe for root to read."""
        self._source = os.open(self._spool.file(_REPORTED), os.O_RDONLY | os.O_CREAT, 0o600)
        self._spool.write(_REPORTED, b"", self._spec.identity)  # once it is the owner's, root may be unable to open it
        self._spec.environment["ROTA_METRICS"] = self._spool.file(_REPORTED)
        self._reactor.after(_POLL_EVERY, self._poll)

    def finish(self) -> float | None:
        """Read the last reports. Return the latest value of the metric that the run's sweep is ranked by."""
        for _ in range(_MOST_BEHIND // _AT_A_TIME):
            if not self._read():
                break
        self._take(self._rest)
        self._rest = b""
        self._keep()
        self._write()
        return self._latest.get(self._spec.environment.get("ROTA_SWEEP_METRIC", ""))

    def _poll(self) -> None:
        self._read()
        self._keep_if_due()
        self._write()
        self._reactor.after(_POLL_EVERY, self._poll)

    def _read(self) -> bool:
        data = b""
        with suppress(OSError):
            if self._source is not None and (size := os.fstat(self._source).st_size) != self._offset:
                if not 0 < size - self._offset <= _MOST_BEHIND:  # it was emptied, or is written faster than it is read
                    self._offset, self._rest = max(size - _MOST_BEHIND, 0), b""
                data = os.pread(self._source, _AT_A_TIME, self._offset)
        self._offset += len(data)
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[: _LONGEST_LINE + 1]
        for line in lines:
            self._take(line)
        return bool(data)

    def _take(self, line: bytes) -> None:
        try:
            values = parse(line)
        except (ValueError, OverflowError, RecursionError):
            self._complain(f'has a line that is neither {{"loss": 0.5}} nor loss=0.5: {ascii(line[:80])[1:]}')
            return
        self._lines += 1
        for name, value in values.items():
            if len(name) <= LONGEST_NAME and (name in self._latest or len(self._latest) < MOST_NAMES):
                self._latest[name] = self._merged[name] = value
                if self._size >= _ALL_KEPT and name not in ("step", "progress"):
                    self._note_spike(_Spike(self._lines, name, value, values.get("step")))
            else:
                self._complain(f"may have {MOST_NAMES} names, each of up to {LONGEST_NAME} characters")
        self._keep_if_due()

    def _note_spike(self, new: _Spike) -> None:
        for sign in (0,) if new.value is None else (1, -1):
            old = self._spikes.get((new.name, sign))
            if not old or sign * (new.value or 0) > sign * (old.value or 0):
                self._spikes[new.name, sign] = new

    def _keep_if_due(self) -> None:
        if self._size < _ALL_KEPT or time.monotonic() - self._kept_at >= 2 ** ((self._size - _ALL_KEPT) / _DOUBLING):
            self._keep()

    def _keep(self) -> None:
        if not self._merged:
            return
        spikes = sorted({each for each in self._spikes.values() if each.value != self._merged[each.name]})
        for report in (*({"step": each.step, each.name: each.value} for each in spikes), self._merged):
            line = json.dumps([round(time.time(), 3), report], separators=(",", ":")).encode() + b"\n"
            self._unwritten.append(line)
            self._size += len(line)
        self._merged, self._spikes, self._kept_at = {}, {}, time.monotonic()

    def _write(self) -> None:
        """Append the pending lines to the spool's copy. After a full disk, the next call tries again.

        The file is closed each time, since NFS shows other machines a write only after a close.
        """
        if self._unwritten:
            with suppress(OSError):
                with open(
                    os.open(self._spool.file(METRICS), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb"
                ) as file:
                    file.writelines(self._unwritten)
                self._unwritten = []
                self._grew()

    def _complain(self, words: str) -> None:
        if not self._complained:
            self._complained = True
            self._say(f"\nrota: $ROTA_METRICS {words}. What does not fit is left out.\n".encode())


def parse(line: bytes) -> dict[str, float | None]:
    """Return the numbers in one line, by name. One that is not finite is None."""
    if len(line) > _LONGEST_LINE:
        raise ValueError("too long")
    text = line.decode("utf-8-sig").strip()
    numbers = {}
    if text.startswith("{"):
        for name, value in json.loads(text).items():
            with suppress(TypeError, ValueError):
                numbers[name] = float(value)
    else:
        for pair in text.split():
            name, value = pair.rsplit("=", 1)
            numbers[name] = float(value.rstrip(",%"))
    return {name: value if math.isfinite(value) else None for name, value in numbers.items() if name}
