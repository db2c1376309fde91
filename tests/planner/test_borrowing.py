"""Preemptible work, and taking back what it borrowed."""

from rota.planner.snapshot import Obstacle, Preemption, Wait
from tests.planner.scenes import A100, H100, Scene, node


def test_a_borrower_goes_beyond_its_limit_but_after_all_entitled_work():
    scene = Scene().cap(gpueq=1)
    borrower, _ = scene.submit(3, preemptible=True), scene.submit(1, preemptible=True)
    entitled = scene.submit(1)
    assert scene.starts() == [entitled, borrower]


def test_a_borrower_uses_capacity_that_is_promised_for_later():
    scene = Scene()
    scene.run(2, time=100)
    large, borrower = scene.submit(4), scene.submit(2, preemptible=True)
    assert scene.step() == [borrower]
    assert (scene.wait(large).start, scene.victims()) == (100, set())
    scene.advance()
    assert scene.victims() == {borrower}


def test_one_large_victim_is_better_than_two_small_ones():
    scene = Scene()
    large, _, _ = (scene.run(gpus, preemptible=True) for gpus in (2, 1, 1))
    entitled = scene.submit(2)
    assert scene.plan().preemptions == [Preemption(large, entitled)]


def test_of_equal_victims_the_one_that_loses_least_goes():
    scene = Scene(node([A100], name="a"), node([A100], name="b"))
    _, youngest = scene.run(preemptible=True), scene.run(preemptible=True)
    scene.submit(1)
    assert scene.victims() == {youngest}


def test_nobody_is_preempted_where_other_capacity_is_idle():
    scene = Scene(node([A100, H100]))
    scene.run(1, preemptible=True)
    entitled = scene.submit(1)
    assert (scene.starts(), scene.victims()) == ([entitled], set())


def test_freed_capacity_waits_for_the_run_that_it_was_freed_for():
    scene = Scene()
    _, _, third, fourth = (scene.run(preemptible=True) for _ in range(4))
    entitled, _ = scene.submit(2), scene.submit(preemptible=True)
    assert scene.victims() == {third, fourth}
    scene.step()
    scene.end(third)
    assert (scene.starts(), scene.victims()) == ([], set())
    assert scene.wait(entitled) == Wait(Obstacle.PREEMPTING, start=scene.now, planned=True)
    scene.end(fourth)
    assert scene.starts() == [entitled]


def test_the_capacity_of_a_cancelled_run_saves_a_borrower():
    scene = Scene()
    cancelled, _ = scene.run(2), scene.run(2, preemptible=True)
    scene.stop(cancelled)
    scene.submit(2)
    assert (scene.starts(), scene.victims()) == ([], set())


def test_a_victim_that_a_later_one_makes_needless_is_spared():
    scene = Scene()
    large, _ = scene.run(3, preemptible=True), scene.run(1, preemptible=True)
    scene.submit(1), scene.submit(2)
    assert scene.victims() == {large}


def test_a_borrower_on_two_nodes_is_one_victim():
    scene = Scene(node(name="a"), node(name="b"))
    wide = scene.run(4, nodes=2, preemptible=True)
    entitled = scene.submit(4, nodes=2)
    assert scene.plan().preemptions == [Preemption(wide, entitled)]


def test_among_very_many_borrowers_the_youngest_go():
    scene = Scene(node([A100] * 60, cpus=64))
    borrowers = [scene.run(preemptible=True) for _ in range(60)]
    scene.submit(20)
    assert scene.victims() == set(borrowers[-20:])


def test_capped_work_preempts_nobody():
    scene = Scene().cap(gpueq=1)
    scene.run(1), scene.run(3, preemptible=True, user="bob")
    scene.submit(1)
    assert scene.victims() == set()
