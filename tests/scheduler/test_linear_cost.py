"""What one person does costs the server work in proportion, and voids no pass of the scheduler."""

from unittest.mock import patch

from rota.model.requests import RunRef
from rota.model.states import State
from rota.server.features.secrets.service import Secrets
from rota.server.quotas import credits as holds
from rota.server.quotas.metering import Metering
from rota.server.runs.service import Runs
from rota.server.scheduler.service import Scheduler
from tests.support.simulated_clock import ANN


def singletons(world, count, **options):
    return [world.submit(name="train", after="singleton", **options) for _ in range(count)]


def states(world, runs):
    return [str(world[run].state) for run in runs]


def test_each_singleton_waits_for_one_run_and_they_go_in_turn(world):
    runs = singletons(world, 4)
    assert [[each.run for each in world[run].awaiting.conditions] for run in runs] == [
        [],
        *([each] for each in runs[:3]),
    ]
    for done, run in enumerate(runs):
        assert states(world, runs) == ["completed"] * done + ["running"] + ["pending"] * (3 - done)
        world.end(run)


def test_a_singleton_waits_on_when_those_just_before_it_are_cancelled(world):
    first, *middle, last = singletons(world, 4)
    world.do(world.core[Runs].cancel_many(world.admin, middle))
    world.restart()
    assert states(world, [first, last]) == ["running", "pending"]
    world.end(first)
    assert world[last].state is State.RUNNING


def test_a_singleton_waits_for_every_earlier_namesake_of_its_owner(world):
    older, newer, others = (world.submit(user, name="train") for user in ("ann", "ann", "ben"))
    (run,) = singletons(world, 1)
    world.end(newer)
    assert world[run].state is State.PENDING
    world.end(older)
    assert states(world, [others, run]) == ["running", "running"]


def test_a_singleton_waits_for_a_whole_array(world):
    array = world.submit(name="train", array="1-2")
    (run,) = singletons(world, 1)
    for index in (1, 2):
        assert world[run].state is State.PENDING
        world.end(RunRef(world.core[Runs].find(RunRef(array.id, index)).id))
    assert world[run].state is State.RUNNING


def test_a_further_priced_job_costs_no_look_at_the_others(world):
    def looks_for_one_more():
        with patch.object(holds, "cost_so_far", wraps=holds.cost_so_far) as looks:
            with patch.object(world.core[Metering], "_review", wraps=world.core[Metering]._review) as reviews:
                world.submit(gpus=None, cpus="0.1", memory="8M")
            return looks.call_count + reviews.call_count

    world.set_pool(**{"price.cpu": 1})
    world.grant(ANN, 1000)
    counts = [looks_for_one_more() for _ in range(40)]
    assert counts[-1] == counts[0] == 2  # the new job's own hold, and its own review


def test_setting_a_secret_does_not_wake_the_scheduler(world):
    world.submit(gpus="4")
    world.submit(gpus="4")
    world.wait(1)
    with patch.object(world.core[Scheduler], "_pass") as passes:
        world.do(world.core[Secrets].put(world.server.me, "TOKEN", "value", None, replacing=False))
    assert not passes.called


def test_runs_start_although_the_rules_change_during_every_pass(world):
    real = world.loop.run_in_executor

    def changing(executor, *call):
        if executor is world.core[Scheduler]._thread:
            world.core[Scheduler].rules_changed()
        return real(executor, *call)

    with patch.object(world.loop, "run_in_executor", changing):
        assert world[world.submit()].state is State.RUNNING
