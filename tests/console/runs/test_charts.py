"""Charts keep spikes, show NaN and break between attempts, in the console as in `rota metrics`."""

import math
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.model.nodes import Shape
from rota.model.samples import Reported, Sample, worth_keeping
from rota.node.spool import Spec, Spool
from rota.node.supervisor.metrics import METRICS, Metrics
from rota.server.http.console.charts import line_chart
from rota.server.runs.pages.charts import use_charts
from tests.support.console import ConsoleClient
from tests.support.lab import until

TRAINING = """for step in range(5000):
    print(f"step={step} loss={50 if step == 2777 else 1 - step / 9999} norm={'nan' if step > 4990 else 3} never=inf")
"""


def chart_of(name, page):
    return re.search(rf"<figcaption><span>{name}</span>.*?</figure>", page, re.DOTALL)[0]


def test_one_step_of_five_thousand_is_drawn_a_diverged_metric_says_so_and_a_requeue_breaks_the_line(lab):
    (lab.folder / "train.py").write_text(TRAINING)
    run, console = lab.submit("--", "sh", "-c", "python3 train.py >> $ROTA_METRICS"), ConsoleClient.of(lab)
    lab.finish(run)
    page = console.get(f"/runs/{run}").text
    assert "<span>60</span>" in chart_of("loss", page)
    assert "not-number" not in chart_of("loss", page)
    assert all(part in chart_of("norm", page) for part in (">NaN</b>", '<path class="not-number"'))
    assert "never been a number" in chart_of("never", page)
    rows = {line.split()[0]: line for line in lab("metrics", run).stdout.splitlines()}
    assert rows["loss"].count("█") == 1
    assert re.search(" nan .*!$", rows["norm"])

    lab("requeue", run)
    until(lambda: lab.show(run)["state"] == "completed")
    curve = re.search(r'class="curve" d="([^"]*)"', chart_of("loss", console.get(f"/runs/{run}").text))[1]
    stretches = [[float(x) for x in re.findall(r"([\d.]+),", each)] for each in curve.split("M")[1:]]
    assert [(each[0], each[-1], each == sorted(each)) for each in stretches] == [(0, 100, True)] * 2
    assert {point["attempt"] for point in lab.json("metrics", run)["metrics"]["loss"]} == {1, 2}


@given(st.lists(st.none() | st.floats(allow_nan=False), min_size=1, max_size=100), st.integers(5, 40))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(values, most):
    kept = [values[at] for at in worth_keeping(values, most)]
    numbers = [each for each in values if each is not None] or [None]
    assert (len(kept), kept[0], kept[-1]) == (min(most, len(values)), values[0], values[-1])
    assert (min(numbers) in kept, max(numbers) in kept, None in kept) == (True, True, None in values)


def test_a_spike_outlasts_the_merging_of_a_flood_of_reports(tmp_path):
    spec = Spec("1.1", [], "/", {})
    metrics = Metrics(SimpleNamespace(after=lambda *_: None), Spool(str(tmp_path)), spec, lambda: None, print)
    metrics.open()
    odd, name = {30_001: 50, 30_005: math.nan}, "x" * 99
    with open(spec.environment["ROTA_METRICS"], "a") as file:
        file.writelines(f"step={step} {name}={odd.get(step, 1)}\n" for step in range(40_000))
    metrics.finish()
    points = Reported.read([(tmp_path / METRICS).read_bytes()], 100_000).series[name]
    assert len(points) < 30_000
    assert [(each.step, each.value) for each in points if each.value != 1] == [(30_001, 50), (30_005, None)]


@pytest.mark.parametrize("ends", [(0.99991, 0.99994), (1000.01, 1000.04), (-0.3, 0.1), (5e9, 5e9 + 40), (1e-9, 2e-9)])
def test_an_axis_has_no_label_twice_however_narrow_its_range(ends):
    labels = line_chart("loss", list(enumerate(ends))).labels
    assert len(set(labels)) == len(labels) > 2
    assert not any("e-1" in label for label in labels)


def test_the_use_of_two_attempts_is_not_joined():
    attempts = [SimpleNamespace(admitted_at=at) for at in (0, 50)]
    run = SimpleNamespace(attempts=attempts, grant=SimpleNamespace(shape=Shape(1000, 1 << 30)))
    charts = use_charts(run, [Sample(at, 10, 1, 1 << 20, 0, 90, 1 << 20) for at in (10, 20, 60, 70)])
    assert [chart.line.count("M") for chart in charts] == [2] * 4
