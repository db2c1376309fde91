"""What a run's page shows of its work: its use, its metrics, and a sweep's trials."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from rota.console.drawings.charts import LineChart, line_chart
from rota.control.metrics import Trial
from rota.model.metrics import Reported
from rota.model.nodes import Shape
from rota.model.samples import Sample
from rota.model.units import CORE, GIB, MIB
from rota.model.words import format_size

MOST_METRICS = 24


class MetricChart(NamedTuple):
    chart: LineChart
    by_step: bool


def use_charts(samples: Sequence[Sample], shape: Shape) -> list[LineChart]:
    def memory(title: str, values: Sequence[int | None]) -> LineChart | None:
        unit = GIB if max(filter(None, values), default=0) >= GIB else MIB
        return line_chart(title, list(zip(times, values, strict=True)), lambda size: format_size(int(size)), unit, unit)

    times = [each.at for each in samples]
    charts = (
        line_chart("GPU use", [(each.at, each.gpu_utilization) for each in samples], "{:.0f}%".format, 100),
        memory("GPU memory", [each.gpu_memory for each in samples]),
        line_chart(f"CPUs, of {shape.millicpus / CORE:g}", [(each.at, round(each.cpus, 2)) for each in samples], top=1),
        memory(f"Memory, of {format_size(shape.memory)}", [each.memory for each in samples]),
    )
    return list(filter(None, charts))


def metric_charts(reported: Reported) -> list[MetricChart]:
    """Against the step, where every point has one."""
    charts = []
    for name, series in list(reported.series.items())[:MOST_METRICS]:
        by_step = all(point.step is not None for point in series)
        if chart := line_chart(name, [(step or 0 if by_step else at, value) for at, step, value in series]):
            charts.append(MetricChart(chart, by_step))
    return charts


def sorted_trials(trials: Sequence[Trial], column: str, descending: bool) -> list[Trial]:
    """By `trial`, `state`, `score` or `with.PARAMETER`. Those that lack a value come last either way."""

    def value(trial: Trial) -> object:
        own = {"trial": trial.ref.index, "state": trial.state, "score": trial.score}
        return own.get(column, trial.parameters.get(column.removeprefix("with.")))

    def rank(trial: Trial) -> tuple[bool, float, str]:
        found = value(trial)
        return (False, found, "") if isinstance(found, int | float) else (True, 0, json.dumps(found))

    having = sorted((each for each in trials if value(each) is not None), key=rank, reverse=descending)
    return having + [each for each in trials if value(each) is None]
