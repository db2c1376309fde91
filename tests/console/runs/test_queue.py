"""The queue is in the order in which runs should start, on the overview as in `rota top`."""

import re
from datetime import datetime
from itertools import pairwise

import pytest

import rota
from rota.planner.reasons import Forecasts
from rota.planner.snapshot import Group, PoolSnapshot, Snapshot
from tests.planner.scenes import Scene
from tests.support.console import ConsoleClient


def queue_on(console):
    listed = re.search(r'<ol class="queue">.*?</ol>', console.get("/").text, re.DOTALL)[0]
    return [int(each) for each in re.findall(r'href="/runs/(\d+)"', listed)]


def queue_in_top(caller):
    return [int(line.split()[0]) for line in caller("top").stdout.partition("WAITING")[2].splitlines()[1:]]


@pytest.mark.parametrize("holder_time", ["1h", "none"])
def test_the_run_that_fair_share_puts_first_leads_the_queue_though_thirty_are_older(shared, holder_time):
    bob, console = shared.bob, ConsoleClient.of(shared.carol)
    shared("pool", "set", "local", "order=fifo")
    bob.reach(bob.submit("--gpus", 4, "--time", holder_time, "--", "sleep", 1000), "running")
    bob.execute("sh", "-c", "for _ in $(seq 30); do rota submit --gpus 4 --time 2h -- true; done")
    latest = shared.carol.submit("--gpus", 4, "--time", "2h", "--", "true")
    assert queue_on(console) == queue_in_top(bob)[:8] == list(range(1001, 1009))

    shared("pool", "set", "local", "order=fairshare")
    assert queue_on(console) == queue_in_top(bob)[:8] == [latest, *range(1001, 1008)]
    assert latest in [run["id"] for run in bob.json("ls", "--limit", 1)]
    page = console.read("/")
    assert "23 more are waiting" in page
    assert bool(re.search(r"The next starts in (1h|5\dm)", page)) == (holder_time == "1h")


def test_runs_behind_one_limit_start_one_after_another(lab):
    lab("limits", "set", "--default", "gpueq=1")
    lab.reach(lab.submit("--gpus", 1, "--time", "1h", "--", "sleep", 1000), "running")
    with rota.Client(home=lab.home) as client:
        client.submit_many({"command": ["true"], "gpus": 1, "time": "2h"} for _ in range(30))
    starts = [datetime.fromisoformat(run["estimated_start"]) for run in lab.json("ls")[1:]]
    assert [round((later - earlier).total_seconds()) for earlier, later in pairwise(starts)] == [7200] * 29
    assert f"{starts[2]:%Y-%m-%d %H:%M} UTC" in ConsoleClient.of(lab).read("/")


def test_behind_a_limit_a_small_run_passes_a_large_one_and_none_is_foreseen_after_an_endless_one():
    scene = Scene().cap(gpueq=2)
    scene.run(1, time=100), scene.run(1, time=500)
    large, small = scene.submit(2, time=50), scene.submit(1, time=200)
    endless, last = scene.submit(2), scene.submit(2, time=10)
    groups = [Group(ask, [entry]) for ask, entry in scene.waiting.values()]
    snapshot = Snapshot([PoolSnapshot(scene.pool, scene.nodes)], list(scene.holders.values()), groups, scene.caps)
    forecasts = Forecasts(snapshot, scene.plan(), scene.now)
    starts = {run: forecasts.of(run, ask).start for run, (ask, _) in scene.waiting.items()}
    assert starts == {small: 100, large: 501, endless: 551, last: None}
