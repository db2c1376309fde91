"""What a run has reported of itself."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

_MOST_NAMES = 200
_YEAR_3000 = 32_503_680_000


class Point(NamedTuple):
    at: float
    step: float | None
    value: float | None  # None was not a finite number


@dataclass(frozen=True, slots=True)
class Reported:
    progress: float | None  # percent
    series: Mapping[str, Sequence[Point]]
    left_out: tuple[str, ...] = ()  # a sentence for each thing that is missing, other than by thinning

    @classmethod
    def read(cls, files: Iterable[bytes], points: int) -> "Reported":
        """From supervisors' files, oldest first. Each series is thinned evenly to `points`, and keeps its last."""
        progress, too_many = None, False
        series: defaultdict[str, list[Point]] = defaultdict(list)
        for at, values in (report for data in files for report in _reports(data)):
            step = values.pop("step", None)
            if (percent := values.pop("progress", None)) is not None:
                progress = min(max(percent, 0.0), 100.0)
            for name, value in values.items():
                if name in series or len(series) < _MOST_NAMES:
                    series[name].append(Point(at, step, value))
                else:
                    too_many = True
        left_out = (f"Only the first {_MOST_NAMES} metrics that it named are given.",) if too_many else ()
        return cls(progress, {name: _thinned(each, points) for name, each in sorted(series.items())}, left_out)


def _reports(data: bytes) -> Iterator[tuple[float, dict[str, float | None]]]:
    """On a cluster the file is its owner's, and its last line may not have arrived whole."""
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
