"""Who starts, who waits and until when, case by case."""

from dataclasses import replace

import pytest

from rota.planner.snapshot import Obstacle, Wait
from tests.planner.scenes import A100, H100, SLICE, Scene, node


@pytest.mark.parametrize(("backfill", "backfills"), [("conservative", True), ("easy", True), ("none", False)])
def test_a_short_run_backfills_and_a_long_one_does_not(backfill, backfills):
    scene = Scene(backfill=backfill)
    scene.run(2, time=100)
    large, long, short = scene.submit(4, time=50), scene.submit(1, time=100), scene.submit(1, time=99)
    assert scene.starts() == [short] * backfills
    assert scene.wait(large) == Wait(Obstacle.BUSY, start=100, planned=True)
    assert (scene.wait(long).obstacle, scene.wait(long).behind) == (Obstacle.PROMISED, large)


@pytest.mark.parametrize(
    ("settings", "protected"), [({}, True), ({"backfill": "easy"}, False), ({"depth": 1}, False), ({"depth": 2}, True)]
)
def test_the_second_in_line_is_protected_only_within_the_depth(settings, protected):
    scene = Scene(**settings)
    scene.run(3, time=100)
    _, _, late = scene.submit(2, time=100), scene.submit(4, time=100), scene.submit(1, time=500)
    assert scene.starts() == ([] if protected else [late])


def test_easy_backfill_protects_the_first_in_line_for_each_model():
    scene = Scene(node([A100, A100, H100, H100]), backfill="easy")
    scene.run("A100:2", time=100), scene.run("H100:1", time=100)
    scene.submit("A100:2"), scene.submit("H100:2"), scene.submit("H100:1", time=500)
    assert scene.starts() == []


def test_a_queue_for_one_model_does_not_block_another():
    scene = Scene(node([A100, H100]))
    scene.run("A100")
    _, other = scene.submit("A100"), scene.submit("H100")
    assert scene.starts() == [other]


@pytest.mark.parametrize("resource", ["gpus", "cpus"])
def test_small_endless_runs_cannot_starve_a_larger_one(resource):
    scene, none = Scene(node(cpus=4 if resource == "cpus" else 16)), {"gpus": 0}
    first, _, _ = (scene.run(**none | {resource: 1}) for _ in range(3))
    larger, _ = scene.submit(**none | {resource: 2}), scene.submit(**none | {resource: 1})
    assert scene.starts() == []
    assert scene.wait(larger) == Wait(Obstacle.BUSY, start=None, planned=True)
    scene.end(first)
    assert scene.starts() == [larger]


def test_an_endless_run_leaves_a_free_gpu_to_one_that_waits_whichever_holder_ends_first():
    scene = Scene()
    scene.run(2), scene.run(1)
    _, _, timed = scene.submit(2), scene.submit(1), scene.submit(1, time=60)
    assert scene.starts() == [timed]


def test_an_endless_run_takes_what_nobody_waits_for():
    scene = Scene()
    scene.run(4, cpus=14)
    _, no_gpus = scene.submit(4, cpus=14), scene.submit(0, cpus=2)
    assert scene.starts() == [no_gpus]


def test_a_run_on_several_nodes_waits_until_all_are_free_together():
    scene = Scene(node(name="a"), node(name="b"))
    scene.run(4, time=100), scene.run(4, time=200)
    assert scene.wait(scene.submit(4, nodes=2)).start == 201


def test_a_run_that_waits_alone_takes_the_fullest_node():
    scene = Scene(node(name="a"), node(name="b"))
    scene.run(3, only=frozenset("b"))
    assert scene.holders[scene.run(1)].shares[0].node == "b"


def test_a_run_without_gpus_prefers_a_node_without_any():
    scene = Scene(node(name="a"), node([], name="b"))
    scene.submit(0, copies=2)
    assert [start.shares[0].node for start in scene.plan().starts] == ["b", "b"]


def test_what_no_open_node_could_hold_blocks_nobody():
    scene = Scene(node(name="a"), replace(node([H100], name="b"), trouble="drained"), backfill="none")
    unusable = [scene.submit("H100"), scene.submit(1, avoid=frozenset("a")), scene.submit(1, nodes=2)]
    fine = scene.submit(1)
    assert scene.starts() == [fine]
    assert {scene.wait(run_id).obstacle for run_id in unusable} == {Obstacle.UNUSABLE}


def test_work_past_its_time_keeps_its_slots():
    scene = Scene()
    scene.run(4, time=10)
    scene.now = 50
    assert scene.wait(scene.submit(1)).start == pytest.approx(50, abs=0.01)


def test_a_node_that_shrank_under_its_work_takes_no_more():
    scene = Scene()
    scene.run(2, cpus=16, time=100)
    scene.nodes = [node([A100], cpus=8)]
    assert scene.wait(scene.submit(1)).start == 100


def test_seven_slices_fit_a_cap_of_one_and_an_eighth_waits():
    scene = Scene(node([SLICE] * 14)).cap(gpueq=1)
    runs = [scene.submit("1g.10gb") for _ in range(8)]
    assert scene.starts() == runs[:7]
    assert scene.wait(runs[7]).cap.key == "gpueq"


@pytest.mark.parametrize("backfill", ["conservative", "easy", "none"])
def test_capped_work_blocks_nobody(backfill):
    scene = Scene(backfill=backfill).cap(gpueq=2)
    scene.run(2)
    _, other = scene.submit(2), scene.submit(2, user="bob")
    assert scene.starts() == [other]


def test_backfill_leaves_an_earlier_run_its_part_of_a_cap():
    scene = Scene(node([A100, H100])).cap(gpueq=1)
    scene.run("A100", time=100, user="bob")
    earlier, later = scene.submit("A100"), scene.submit("H100")
    assert scene.wait(later) == Wait(Obstacle.PROMISED, behind=earlier)


def test_a_balance_counts_this_pass_but_not_what_is_already_held():
    scene = Scene()
    scene.run(1, credits=90)
    first, second, _ = (scene.cap(credits=100).submit(1, credits=50) for _ in range(3))
    assert scene.starts() == [first, second]


def test_a_huge_array_costs_only_the_tasks_that_are_planned():
    scene = Scene()
    array = scene.submit(1, time=10, copies=10**9)
    assert scene.starts() == [array] * 4
    assert scene.wait(array).start == 10
