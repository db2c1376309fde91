"""Lays out line and column charts. Positions are in percent of the plot, from its top left corner."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

_MOST_POINTS = 240

Point = tuple[float, float | None]  # with no value, the line has a gap
Say = Callable[[float], str]


def say_number(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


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

    def labels(self, say: Say) -> list[str]:
        """Return the labels of the ticks, from the top down."""
        return [say(self.low + (self.high - self.low) * n / self.steps) for n in range(self.steps, -1, -1)]


class LineChart(NamedTuple):
    title: str
    latest: str
    line: str  # an SVG path
    area: str
    labels: list[str]
    ends: tuple[float, float]  # of the other axis


def line_chart(
    title: str, points: Sequence[Point], say: Say = say_number, top: float | None = None, unit: float = 1
) -> LineChart | None:
    """Lay out a line chart, or return None if no point has a value.

    With `top`, the axis starts at zero and reaches at least that.
    """
    points = [(x, y if y is not None and math.isfinite(y) else None) for x, y in points]
    if not (values := [y for _, y in points if y is not None]):
        return None
    low, high = (min(values), max(values)) if top is None else (0, max(top, *values))
    axis, first, last = Axis.around(low, high, unit), min(x for x, _ in points), max(x for x, _ in points)
    across, line, area = Axis(first, last, 1), [], []
    for _, stretch in groupby(_thinned(points), key=lambda point: point[1] is None):
        places = [
            (round(across.share(x), 2) if last > first else 50, round(100 - axis.share(y), 2))
            for x, y in stretch
            if y is not None
        ]
        if places:
            through = " ".join(f"{x},{y}" for x, y in places)
            line.append(f"M{through}h0")  # so that one point alone is a dot
            area.append(f"M{places[0][0]},100 {through}V100z")
    return LineChart(title, say(values[-1]), "".join(line), "".join(area), axis.labels(say), (first, last))


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Downsample the points. Each stretch keeps its lowest and its highest, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    kept: list[Point] = []
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    for at in range(0, len(points), size):
        known = sorted((y, x) for x, y in points[at : at + size] if y is not None)
        kept += sorted((x, y) for y, x in {known[0], known[-1]}) if known else [points[at]]
    return kept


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
    return ColumnChart(columns, round(0.72 * pitch, 2), axis.labels(say_number))
