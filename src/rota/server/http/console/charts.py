"""Lays out line and column charts. Positions are in percent of the plot, from its top left corner."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from rota.model.samples import finite, worth_keeping

_MOST_POINTS = 240

Point = tuple[float, float | None]  # the line has a gap at None, and at NaN a mark as well
Say = Callable[[float], str]


def say_number(value: float, digits: int = 4) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value:.{digits}g}"


class Axis(NamedTuple):
    low: float
    high: float
    steps: int

    @classmethod
    def around(cls, low: float, high: float, unit: float = 1) -> "Axis":
        """Return an axis that covers a range, and starts and ends at round numbers of the unit."""
        low, high = (min(max(each / unit, -1e300), 1e300) for each in (low, high))
        if high - low <= max(abs(high) * 1e-9, 1e-300):
            low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-290 else (0, 1)
        power = 10.0 ** math.floor(math.log10((high - low) / 4))
        step = next(each * power for each in (1, 2, 2.5, 5, 10, 20) if (high - low) / (each * power) <= 4)
        first, last = math.floor(low / step), math.ceil(high / step)
        return cls(first * step * unit, last * step * unit, last - first)

    def share(self, value: float) -> float:
        """Return a value's position along the axis, in percent."""
        part, whole = value / 2 - self.low / 2, self.high / 2 - self.low / 2  # halves cannot overflow
        return 100 * min(max(part / whole, 0.0), 1.0) if whole else 0.0

    def say(self, value: float) -> str:
        """Format a value, with enough digits to tell the ticks apart however narrow the range is."""
        largest = max(abs(self.low), abs(self.high))
        return say_number(value, max(math.ceil(math.log10(largest / self._step)) + 2, 4))

    def labels(self, say: Say) -> list[str]:
        """Return the labels of the ticks, from the top down."""
        first = round(self.low / self._step)  # counted in whole steps, so that zero comes out exactly
        return [say((first + n) * self._step if first + n else 0) for n in range(self.steps, -1, -1)]

    @property
    def _step(self) -> float:
        return (self.high - self.low) / self.steps


class LineChart(NamedTuple):
    title: str
    latest: str
    line: str  # an SVG path
    area: str
    not_numbers: str  # a path around each stretch of NaN
    labels: list[str]
    ends: tuple[float, float]  # of the other axis


def line_chart(
    title: str, points: Sequence[Point], say: Say | None = None, top: float | None = None, unit: float = 1
) -> LineChart | None:
    """Lay out a line chart, or return None if no point is a number.

    With `top`, the axis starts at zero and reaches at least that.
    """
    gaps = [at for at, ((_, before), (_, y)) in enumerate(pairwise(points), 1) if y is None and before is not None]
    points = [points[at] for at in worth_keeping([finite(y) for _, y in points], _MOST_POINTS + 3 * len(gaps), gaps)]
    if not (values := [value for _, y in points if (value := finite(y)) is not None]):
        return None
    low, high = (min(values), max(values)) if top is None else (0, max(top, *values))
    axis, first, last = Axis.around(low, high, unit), min(x for x, _ in points), max(x for x, _ in points)
    across, say = Axis(first, last, 1), say or axis.say
    line, area, not_numbers = [], [], []
    for is_number, stretch in groupby(points, key=lambda point: None if point[1] is None else math.isfinite(point[1])):
        places = [(round(across.share(x), 2) if last > first else 50, y or 0) for x, y in stretch]
        if is_number:
            through = " ".join(f"{x},{round(100 - axis.share(y), 2)}" for x, y in places)
            line.append(f"M{through}h0")  # so that one point alone is a dot
            area.append(f"M{places[0][0]},100 {through}V100z")
        elif is_number is not None:
            not_numbers.append(f"M{places[0][0]},0H{places[-1][0]}V100H{places[0][0]}z")
    latest = points[-1][1]
    said = "unknown" if latest is None else say(latest) if math.isfinite(latest) else "NaN"
    return LineChart(title, said, "".join(line), "".join(area), "".join(not_numbers), axis.labels(say), (first, last))


class Block(NamedTuple):
    """One series' part of a stacked column."""

    series: int
    top: float
    height: float


class Column(NamedTuple):
    label: str
    total: float
    left: float
    blocks: list[Block]


class ColumnChart(NamedTuple):
    columns: list[Column]
    width: float  # of each
    labels: list[str]


def column_chart(stacks: Mapping[str, Sequence[float]]) -> ColumnChart:
    """Lay out stacked columns. `stacks` maps each column's label to its amount of each series."""
    axis, pitch, columns = Axis.around(0, max(map(sum, stacks.values()))), 100 / len(stacks), []
    for at, (label, amounts) in enumerate(stacks.items()):
        blocks, top = [], 100.0
        for series, height in enumerate(map(axis.share, amounts)):
            top -= height
            if height:
                blocks.append(Block(series, round(top, 2), round(height, 2)))
        columns.append(Column(label, sum(amounts), round((at + 0.14) * pitch, 2), blocks))
    return ColumnChart(columns, round(0.72 * pitch, 2), axis.labels(axis.say))
