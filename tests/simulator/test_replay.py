"""The replay is the planner's own work, and reaches the published figures."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.model.pools import Backfill, QueueOrder
from rota.planner.history import History
from rota.simulator.replay import measure, replay
from rota.simulator.scenarios import Scenario
from rota.simulator.traces.files import read_trace
from rota.simulator.traces.rows import Job
from tests.planner.scenes import A100, Scene, ask, node
from tests.support import needs

scenarios = st.builds(Scenario, st.just(8), st.just(4), st.sampled_from(QueueOrder), st.sampled_from(Backfill))
traces = st.lists(
    st.builds(
        Job,
        submitted=st.integers(0, 60),
        duration=st.integers(0, 40),
        cpus=st.integers(1, 8),
        gpus=st.integers(0, 4),
        limit=st.sampled_from([None, 20, 40]),
        user=st.sampled_from(["ann", "bob", "cy"]),
        team=st.sampled_from([None, "x"]),
    ),
    min_size=8,
    max_size=25,
).map(lambda jobs: sorted(jobs, key=lambda job: job.submitted))


def planned_in_full(jobs, scenario):
    """Return each job's start, found by a full pass after every event."""
    scene = Scene(node([A100] * scenario.gpus, cpus=scenario.cpus), order=scenario.order, backfill=scenario.backfill)
    history, to_come, known, ends, starts = History(), list(jobs), {}, {}, []
    while to_come or ends:
        first = min(ends, key=lambda run_id: (ends[run_id], run_id), default=None)
        if first and not (to_come and to_come[0].submitted < ends[first]):
            scene.now = ends.pop(first)
            history.record(scene.holders[first].ask, scene.holders[first].since, scene.now)
            scene.end(first)
        else:
            job = to_come.pop(0)
            scene.now = job.submitted
            known[scene.add(ask(job.gpus, job.limit, job.cpus, 0, user=job.user, team=job.team))] = job
        scene.fair_share = history.fair_share_inputs(scene.now)
        for run_id in scene.step():
            job = known[run_id]
            ends[run_id] = scene.now + min(job.duration, job.limit or math.inf)
            starts.append((job, scene.now))
    return starts


@given(traces, scenarios)
def test_its_shortcuts_change_no_start(jobs, scenario):
    starts = [(job, start) for job, start, _ in replay(jobs, scenario)]
    assert len(starts) == len(jobs)
    assert starts == planned_in_full(jobs, scenario)


@given(traces, scenarios, st.data())
def test_no_run_time_is_known_before_the_job_ends(jobs, scenario, data):
    served = list(replay(jobs, scenario))
    chosen = data.draw(st.sampled_from(served))
    longer = [job._replace(duration=1000) if job is chosen.job else job for job in jobs]

    def before_its_end(replayed):
        return [(job._replace(duration=0), start) for job, start, _ in replayed if start < chosen.end]

    assert before_its_end(replay(longer, scenario)) == before_its_end(served)


@pytest.fixture(scope="module")
def kth():
    return read_trace(str(needs.data("traces/KTH-SP2.swf"))).jobs


def figures(jobs, cpus, gpus, order):
    scenario = Scenario(cpus, gpus, order, Backfill.EASY)
    return measure(replay(jobs, scenario), scenario)


@pytest.mark.not_quick
def test_easy_backfill_gives_the_published_slowdown_on_kth(kth):
    easy = figures(kth, 100, 0, QueueOrder.FIFO)
    assert easy.jobs == 28_481
    assert easy.mean_bounded_slowdown == pytest.approx(92.6, abs=0.5)


@pytest.mark.not_quick
def test_responsive_beats_the_best_published_variant_on_kth_and_starves_nobody(kth):
    responsive = figures(kth, 100, 0, QueueOrder.RESPONSIVE)
    assert responsive.mean_bounded_slowdown <= 45
    assert responsive.max_wait_seconds <= 393_000


@pytest.mark.not_quick
def test_responsive_holds_up_on_philly():
    """On its first weeks, to keep this quick. bench/replay.py replays all of it."""
    jobs = read_trace(str(needs.data("traces/philly.csv"))).jobs
    assert len(jobs) == 82_247
    fifo, responsive = (figures(jobs[:6000], None, 640, order) for order in (QueueOrder.FIFO, QueueOrder.RESPONSIVE))
    assert responsive.mean_bounded_slowdown < fifo.mean_bounded_slowdown / 2
    assert responsive.max_wait_seconds < 1.5 * fifo.max_wait_seconds
