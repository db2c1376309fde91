"""Measurements of a run: the resources that it uses, and the metrics that it reports itself."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count, pairwise
from typing import NamedTuple

_MAX_COUNTER = 1 << 60
_MAX_METRICS = 200
_YEAR_3000 = 32_503_680_000


@dataclass(frozen=True, slots=True)
class Counters:
    """A reading from an attempt's supervisor. The first four fields count from the attempt's start."""

    seconds: float = 0
    cpu_seconds: float = 0
    io_bytes: int = 0
    keystrokes: int = 0
    memory: int = 0
    gpu_open: bool = False  # one of its processes has a GPU's device file open
    partial: bool = False  # some of its work is out of the supervisor's sight

    def bounded(self) -> "Counters":
        """Return the counters clamped so that arithmetic cannot overflow.

        On a cluster the job's owner can write them.
        """
        seconds, cpu_seconds = (min(max(each, 0), _MAX_COUNTER) for each in (self.seconds, self.cpu_seconds))
        io_bytes, memory = (min(max(each, 0), _MAX_COUNTER) for each in (self.io_bytes, self.memory))
        return replace(self, seconds=seconds, cpu_seconds=cpu_seconds, io_bytes=io_bytes, memory=memory)


@dataclass(frozen=True, slots=True)
class Sample:
    """An attempt's resource use over the `seconds` up to `at`. None is unknown, which is never the same as zero."""

    at: float
    seconds: float
    cpus: float
    memory: int
    io_rate: int  # bytes a second
    gpu_utilization: float | None  # percent, averaged over its slots
    gpu_memory: int | None


@dataclass(frozen=True, slots=True)
class GpuUse:
    """An attempt's GPU use, over the time for which its GPUs gave readings."""

    seconds: float = 0
    busy_seconds: float = 0
    peak_memory: int | None = None

    @property
    def utilization(self) -> float | None:
        return 100 * self.busy_seconds / self.seconds if self.seconds else None


class Point(NamedTuple):
    at: float
    step: float | None
    value: float | None  # None if it was not a finite number
    attempt: int = 1


@dataclass(frozen=True, slots=True)
class Reported:
    """The progress and the metrics that a run has reported."""

    progress: float | None  # percent
    series: Mapping[str, Sequence[Point]]
    left_out: tuple[str, ...] = ()  # a sentence for each thing that is missing, other than by thinning

    @classmethod
    def read(cls, files: Iterable[bytes], points: int, attempts: Sequence[int] = ()) -> "Reported":
        """Read supervisors' files, oldest first. `attempts` has their numbers. Each series is thinned to `points`."""
        progress, too_many = None, False
        series: defaultdict[str, list[Point]] = defaultdict(list)
        numbered = zip(attempts or count(1), files, strict=False)
        for attempt, (at, values) in ((number, each) for number, data in numbered for each in _reports(data)):
            step = values.pop("step", None)
            if (percent := values.pop("progress", None)) is not None:
                progress = min(max(percent, 0.0), 100.0)
            for name, value in values.items():
                if name in series or len(series) < _MAX_METRICS:
                    series[name].append(Point(at, step, value, attempt))
                else:
                    too_many = True
        left_out = (f"Only the first {_MAX_METRICS} metrics that it named are given.",) if too_many else ()
        return cls(progress, {name: _thinned(each, points) for name, each in sorted(series.items())}, left_out)


def _reports(data: bytes) -> Iterator[tuple[float, dict[str, float | None]]]:
    """Yield the time and values of each valid line.

    On a cluster the job's owner can write the file, and its last line may be incomplete.
    """
    for line in data.splitlines():
        with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            at, values = json.loads(line)
            if 0 < at < _YEAR_3000:
                yield at, {name: finite(value) for name, value in values.items()}


def finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _thinned(points: list[Point], most: int) -> list[Point]:
    if len(points) <= most:
        return points
    firsts = [at for at, (one, other) in enumerate(pairwise(points), 1) if one.attempt != other.attempt]
    edges = [at for first in firsts for at in (first - 1, first)]
    return [points[at] for at in worth_keeping([point.value for point in points], most, edges)]


def worth_keeping(values: Sequence[float | None], most: int, edges: Sequence[int] = ()) -> list[int]:
    """Return the positions of at most `most` values that keep the shape of a series, so that no spike is lost.

    Those are its ends, the `edges`, and in each of equal stretches the lowest, the highest and the first None.
    """

    def notable(stretch: range) -> Iterator[int]:
        if known := [(value, at) for at in stretch if (value := values[at]) is not None]:
            yield from (max(known)[1], min(known)[1])
        if len(known) < len(stretch):
            yield next(at for at in stretch if values[at] is None)

    def stretches(number: int) -> Iterator[range]:
        return (range(size * at // number, size * (at + 1) // number) for at in range(number))

    if (size := len(values)) <= most:
        return list(range(size))
    parts = max((most - 2 - len(edges)) // (3 if None in values else 2), 1)
    filling = (stretch.start for stretch in stretches(most))
    kept: set[int] = set()
    for at in chain((size - 1, 0), edges, *map(notable, stretches(parts)), filling):
        if len(kept) == most:
            break
        kept.add(at)
    return sorted(kept)
