import math
import re

from hypothesis import given
from hypothesis import strategies as st

from rota.model.requests import RunRef
from rota.model.states import State
from rota.server.features.workflows.pages import HEIGHT, WIDTH, graph
from rota.server.http.console.charts import column_chart, line_chart
from rota.server.http.console.wording import sentence
from rota.server.runs.output.metrics import Trial
from rota.server.runs.pages.overview import Span, timeline
from rota.server.runs.pages.runs import sorted_trials

FINITE = st.floats(allow_nan=False, allow_infinity=False)


@given(st.lists(st.tuples(FINITE, st.none() | st.floats()), max_size=20))
def test_a_line_stays_within_its_chart_whatever_a_job_reports(points):
    chart = line_chart("loss", points)
    assert bool(chart) == any(y is not None and math.isfinite(y) for _, y in points)
    if chart:
        assert all(0 <= float(place) <= 100 for place in re.findall("[^M, h]+", chart.line))


def test_a_line_has_a_gap_where_nothing_is_known_and_keeps_a_spike_when_thinned():
    assert (
        line_chart("use", [(0, 0), (1, 100), (2, None), (4, 50)], top=100).line == "M0.0,100.0 25.0,0.0h0M100.0,50.0h0"
    )
    chart = line_chart("use", [(at, 100 * (at == 777)) for at in range(10_001)], top=100)
    assert "7.77,0" in chart.line
    assert chart.line.count(",") <= 240


def test_columns_stack_up_to_a_round_number():
    chart = column_chart({"Monday": [10, 20], "Tuesday": [0, 37]})
    assert chart.labels == ["40", "30", "20", "10", "0"]
    assert [column.blocks for column in chart.columns] == [[(0, 75, 25), (1, 25, 50)], [(1, 7.5, 92.5)]]


def test_the_timeline_has_room_for_what_is_planned_and_lets_endless_work_run_off_its_edge():
    drawn = timeline([Span(None, -9000, None), Span(None, 0, 3600), Span(None, 3600, 18_000, planned=True)], 0)
    assert [words for _, words in drawn.ticks] == ["Now", "+1h", "+2h", "+3h", "+4h"]
    assert [(bar.left, bar.width) for bar in drawn.bars] == [(0, 100), (16.7, 16.6), (33.3, 66.7)]


@given(st.lists(st.sets(st.integers(0, 11)), min_size=1, max_size=12))
def test_each_step_is_drawn_to_the_right_of_what_it_needs_and_over_no_other(earlier):
    needs = {str(at): [str(each) for each in sorted(before) if each < at] for at, before in enumerate(earlier)}
    drawn = graph(needs)
    for name, (x, y) in drawn.places.items():
        assert all(drawn.places[each][0] + WIDTH < x for each in needs[name])
        assert 0 <= y <= drawn.height - HEIGHT
        assert sum(x == left and abs(y - top) < HEIGHT for left, top in drawn.places.values()) == 1


def test_trials_sort_by_number_and_those_without_a_score_come_last_either_way():
    values = [(10, 0.5), ("auto", None), (9, 0.25)]
    trials = [
        Trial(RunRef(1, at), State.RUNNING, {"score": size}, score, False) for at, (size, score) in enumerate(values)
    ]

    def order(column, descending):
        return [each.ref.index for each in sorted_trials(trials, column, descending)]

    assert [order("score", False), order("score", True), order("with.score", False)] == [
        [2, 0, 1],
        [0, 2, 1],
        [2, 0, 1],
    ]


def test_a_message_has_its_commands_set_apart_and_the_rest_stays_text():
    assert sentence("<b> `rota <i>` `") == "&lt;b&gt; <code>rota &lt;i&gt;</code> `"
