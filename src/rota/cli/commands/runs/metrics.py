"""`rota metrics` and `sweep`."""

from __future__ import annotations

import json
from itertools import groupby

from rota.cli.output import note, print_json, print_table
from rota.client.calls import run_path
from rota.client.transport import Transport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.output import MetricsView, PointView, SweepView, TrialView

_JSON_POINTS, _SPARKLINE_POINTS = 100_000, 30
_BARS = "▁▂▃▄▅▆▇█"


def metrics(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.json_flag()
    args = parser.parse()
    found: MetricsView = Transport().get(
        run_path(args.id, "/metrics"), points=_JSON_POINTS if args.json else _SPARKLINE_POINTS
    )
    for sentence in found.get("left_out", ()):
        note(sentence)
    if args.json:
        if any(len(points) == _JSON_POINTS for points in found["metrics"].values()):
            note(f"A metric with more than {_JSON_POINTS:,} points is thinned to that many, and keeps its spikes.")
        return print_json(found)
    rows: list[list[object]] = []
    if found["progress"] is not None:
        rows.append(["progress", f"{found['progress']:.3g}%", None, ""])
    for name, points in found["metrics"].items():
        rows.append([name, _number(points[-1]["value"]) or "nan", _number(points[-1]["step"], 15), _sparkline(points)])
    if not rows:
        return note(f"Run {args.id} has reported nothing. A job does so with `echo loss=0.5 >> $ROTA_METRICS`.")
    return print_table(["METRIC", "LATEST", "STEP", "COURSE"], rows)


def sweep(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.json_flag()
    args = parser.parse()
    found: SweepView = Transport().get(run_path(args.id, "/trials"))
    if args.json:
        return print_json(found)
    trials, best = found["trials"], found["best"]
    rows = ([each["run"], each["state"], _number(each["score"]), _settings(each)] for each in trials)
    print_table(["TRIAL", "STATE", "SCORE", "PARAMETERS"], rows)
    if not best:
        done = next((each["run"] for each in trials if each["state"] == "completed"), None)
        if not done:
            return note("No trial has completed.")
        return note(
            f"No trial that completed has a score for {found['metric']}. `rota metrics {done}` lists its names."
        )
    which = "lowest" if found["lower_is_better"] else "highest"
    return note(f"The best is {best['run']}, with the {which} {found['metric']}: {_settings(best)}")


def _number(value: float | None, digits: int = 6) -> str | None:
    return None if value is None else f"{value:.{digits}g}"


def _settings(trial: TrialView) -> str:
    pairs = trial["parameters"].items()
    return " ".join(f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in pairs)


def _sparkline(points: list[PointView]) -> str:
    """Draw a metric's course, with ! where it was not a number and a space between attempts."""
    if len({point["value"] for point in points}) < 2:
        return ""
    values = [point["value"] / 2 for point in points if point["value"] is not None]  # halved: high - low may overflow
    low, high = min(values), max(values)

    def bar(point: PointView) -> str:
        if point["value"] is None:
            return "!"
        return _BARS[round((point["value"] / 2 - low) / (high - low or 1) * (len(_BARS) - 1))]

    return " ".join("".join(map(bar, each)) for _, each in groupby(points, key=lambda point: point.get("attempt")))
