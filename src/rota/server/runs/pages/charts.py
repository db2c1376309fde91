"""The charts on a run's page: what it uses, and the metrics that it reports. No line joins two attempts."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rota.model.runs import Run
from rota.model.samples import Reported, Sample
from rota.model.units import CORE, GIB, MIB
from rota.model.words import format_size
from rota.server.http.console.charts import LineChart, Point, line_chart

POINTS = 200  # of each metric
MOST_METRICS = 24


class MetricChart(NamedTuple):
    name: str
    chart: LineChart | None  # None if it was never a number
    by_step: bool


def use_charts(run: Run, samples: Sequence[Sample]) -> list[LineChart]:
    """Return the charts of a run's GPU, CPU and memory use."""
    shape, starts = run.grant.shape, [attempt.admitted_at for attempt in run.attempts]

    def points(value: Callable[[Sample], float | None]) -> list[Point]:
        return _with_breaks([(bisect(starts, each.at), each.at, value(each)) for each in samples])

    def memory(title: str, value: Callable[[Sample], int | None]) -> LineChart | None:
        unit = GIB if max(filter(None, map(value, samples)), default=0) >= GIB else MIB
        return line_chart(title, points(value), lambda size: format_size(int(size)), unit, unit)

    charts = (
        line_chart("GPU use", points(lambda each: each.gpu_utilization), "{:.0f}%".format, 100),
        memory("GPU memory", lambda each: each.gpu_memory),
        line_chart(f"CPUs, of {shape.millicpus / CORE:g}", points(lambda each: round(each.cpus, 2)), top=1),
        memory(f"Memory, of {format_size(shape.memory)}", lambda each: each.memory),
    )
    return list(filter(None, charts))


def metric_charts(reported: Reported) -> list[MetricChart]:
    """Return a chart for each metric: against the step if every point has one, and otherwise against time."""
    charts = []
    for name, series in list(reported.series.items())[:MOST_METRICS]:
        by_step = all(point.step is not None for point in series)
        points = [
            (attempt, step or 0 if by_step else at, math.nan if value is None else value)
            for at, step, value, attempt in series
        ]
        charts.append(MetricChart(name, line_chart(name, _with_breaks(points)), by_step))
    return charts


def _with_breaks(points: Sequence[tuple[int, float, float | None]]) -> list[Point]:
    """Take each point's attempt, place and value, and put a gap where the attempt changes or the place goes back."""
    line: list[Point] = []
    for at, (attempt, x, y) in enumerate(points):
        if at and (attempt != points[at - 1][0] or x < points[at - 1][1]):
            line.append((x, None))
        line.append((x, y))
    return line
