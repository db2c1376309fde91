"""Bar charts that compare replays, as text and as SVG."""

from collections.abc import Callable, Mapping
from html import escape
from typing import NamedTuple

from rota.model.words import format_duration
from rota.simulator.replay import Figures

_ROW, _BAR, _LETTER = 24, 360, 8  # pixels
_COLUMNS = 36


class _Measure(NamedTuple):
    title: str
    value: Callable[[Figures], float]
    format: Callable[[float], str]


_MEASURES = (
    _Measure("Mean bounded slowdown", lambda each: each.mean_bounded_slowdown, "{:,.1f}".format),
    _Measure("Mean wait", lambda each: each.mean_wait_seconds, lambda seconds: format_duration(seconds, 2)),
    _Measure("Longest wait", lambda each: each.max_wait_seconds, lambda seconds: format_duration(seconds, 2)),
)


def _bars(measure: _Measure, results: Mapping[str, Figures]) -> list[tuple[str, float, str]]:
    """Return each bar as its label, its length from 0 to 1, and its value as text."""
    values = {label: measure.value(figures) for label, figures in results.items()}
    longest = max(values.values()) or 1
    return [(label, value / longest, measure.format(value)) for label, value in values.items()]


def text_chart(results: Mapping[str, Figures], block: str) -> str:
    width, lines = max(map(len, results)), []
    for measure in _MEASURES:
        lines += ["", measure.title]
        lines += [
            f"  {label:{width}}  {block * round(length * _COLUMNS)} {words}"
            for label, length, words in _bars(measure, results)
        ]
    return "\n".join(lines)


def svg_chart(results: Mapping[str, Figures]) -> str:
    left, y, parts = _LETTER * max(map(len, results)) + 2 * _ROW, 0, []
    for measure in _MEASURES:
        y += _ROW * 3 // 2
        parts.append(f'<text x="{_ROW}" y="{y}" font-weight="bold">{measure.title}</text>')
        for label, length, words in _bars(measure, results):
            y += _ROW
            parts += [
                f'<text x="{left - _LETTER}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{left}" y="{y - 14}" width="{length * _BAR:.1f}" height="18" fill="#3b6ea5"/>',
                f'<text x="{left + length * _BAR + _LETTER:.1f}" y="{y}">{words}</text>',
            ]
    size = f'width="{left + _BAR + 4 * _ROW}" height="{y + _ROW}"'
    top = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([top, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
