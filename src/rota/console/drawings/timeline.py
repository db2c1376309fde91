"""Running and planned work along one axis of time. Places are in percent of its width."""

from collections.abc import Sequence
from typing import NamedTuple

from rota.model.runs import Run
from rota.model.words import format_duration

_STEPS = (60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 14400, 21600, 43200, 86400, 172800)
_BEHIND, _AHEAD = 1, 5  # steps


class Span(NamedTuple):
    run: Run
    start: float
    end: float | None
    planned: bool = False


class Bar(NamedTuple):
    span: Span
    left: float
    width: float


class Timeline(NamedTuple):
    bars: list[Bar]
    ticks: list[tuple[float, str]]
    now: float


def timeline(spans: Sequence[Span], now: float) -> Timeline:
    ends = sorted(span.end for span in spans if span.end)
    # A few very long runs would squeeze the rest, so they may run off the edge.
    usual = ends[: len(ends) - len(ends) // 5]
    reach = max([now, *usual, *(span.start + 60 for span in spans if span.planned)]) - now
    step = next((step for step in _STEPS if step * _AHEAD >= reach > 0), _STEPS[-1] if reach > 0 else 3600)

    def place(moment: float | None) -> float:
        steps = _AHEAD if moment is None else min(max((moment - now) / step, -_BEHIND), _AHEAD)
        return round(100 * (steps + _BEHIND) / (_BEHIND + _AHEAD), 1)

    bars = []
    for span in spans:
        left = min(place(span.start), 99)
        bars.append(Bar(span, left, round(max(place(span.end) - left, 1), 1)))
    ticks = [(place(now + n * step), f"+{format_duration(n * step)}" if n else "Now") for n in range(_AHEAD)]
    return Timeline(bars, ticks, place(now))
