"""Measurements of a run: the resources that it uses, and the metrics that it reports itself."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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


@dataclass(frozen=True, slots=True)
class Reported:
    """The progress and the metrics that a run has reported."""

    progress: float | None  # percent
    series: Mapping[str, Sequence[Point]]
    left_out: tuple[str, ...] = ()  # a sentence for each thing that is missing, other than by thinning

    @classmethod
    def read(cls, files: Iterable[bytes], points: int) -> "Reported":
        """Read supervisors' files, oldest first.

        Each series is thinned evenly to `points`, and keeps its last point.
        """
        progress, too_many = None, False
        series: defaultdict[str, list[Point]] = defaultdict(list)
        for at, values in (report for data in files for report in _reports(data)):
            step = values.pop("step", None)
            if (percent := values.pop("progress", None)) is not None:
                progress = min(max(percent, 0.0), 100.0)
            for name, value in values.items():
                if name in series or len(series) < _MAX_METRICS:
                    series[name].append(Point(at, step, value))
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
    return [points[(len(points) - 1) * at // (most - 1)] for at in range(most - 1)] + points[-1:]
