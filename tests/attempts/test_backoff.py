"""A run that cannot start, or that keeps requeuing itself, waits longer each time and holds nothing meanwhile."""

import time

import pytest

from rota.engines.protocol import Postponed
from rota.model.errors import Refused
from rota.model.people import Principal
from rota.model.states import State
from rota.server.attempts import backoff
from rota.server.people.directory import Directory
from rota.server.runs.explanations import Explanations
from rota.server.runs.service import Runs
from tests.support.lab import until
from tests.support.simulated_clock import DAY, MINUTE


def requeue_itself(world, run):
    """Returns how long the run then backs off."""
    owner = world.core[Directory].people[world[run].owner]
    world.do(world.core[Runs].requeue(Principal(owner, run.id), run))
    wait = round(max((world[run].not_before or 0) - time.time(), 0))
    world.wait(wait)
    return wait


def test_a_job_that_requeues_itself_at_once_backs_off_and_then_fails(world):
    run = world.submit()
    assert [requeue_itself(world, run) for _ in range(10)] == [0, 0, 1, 2, 4, 8, 16, 32, 64, 0]
    assert world[run].state is State.FAILED
    assert "requeued itself 10 times in a row" in world[run].reason


@pytest.mark.parametrize(("limit", "worked"), [(None, 6 * MINUTE), ("2m", 70)])
def test_a_job_that_works_between_its_requeues_never_waits(world, limit, worked):
    run = world.submit(time=limit)
    for _ in range(15):
        world.wait(worked)
        assert requeue_itself(world, run) == 0
    assert world[run].state is State.RUNNING


def test_a_run_has_a_most_for_its_attempts(world, monkeypatch):
    monkeypatch.setattr(backoff, "MAX_ATTEMPTS", 3)
    run = world.submit()
    for _ in range(3):
        world.do(world.core[Runs].requeue(world.admin, run))
    assert (world[run].state, len(world[run].attempts)) == (State.FAILED, 3)
    with pytest.raises(Refused, match="3 attempts"):
        world.do(world.core[Runs].requeue(world.admin, run))


def test_the_slurm_idiom_for_requeuing_backs_off(shared):
    bob = shared.bob
    script = "#!/bin/sh\nfalse || { scontrol requeue $SLURM_JOB_ID; sleep 600; }\n"
    bob("shims", "install", bob.folder / "bin")
    run = int(bob.execute(bob.folder / "bin" / "sbatch", "--parsable", stdin=script).stdout)
    shown = until(lambda: "backs off" in (now := bob.show(run))["reason"] and now)
    assert (shown["state"], shown["slots"]) == ("pending", [])
    assert shown["restarts"] >= 3


@pytest.fixture
def ann_cannot_start(world):
    async def start(launch, real=world.engine.start):
        if world.core.live[launch.attempt.run].user == "ann":
            raise Postponed("her disk is away")
        await real(launch)

    world.engine.start = start
    return lambda: delattr(world.engine, "start")


def test_an_array_that_cannot_start_gives_back_its_gpus_and_starts_when_it_can(world, ann_cannot_start):
    array = world.submit(array="1-1000")
    other = world.submit("ben", gpus="4")
    world.wait(1)
    assert world[other].state is State.RUNNING
    task = world.core[Runs].find(type(array)(array.id, 1))
    assert "could not start: her disk is away" in world.core[Explanations].of(task).reason

    world.end(other)
    world.wait(60 * MINUTE)
    assert len(world[array].progress.unmade) > 950
    ann_cannot_start()
    world.wait(10 * MINUTE)
    assert world[array].state is State.RUNNING


def test_a_backoff_ends_in_time_when_the_clock_is_set_back(world, ann_cannot_start):
    run = world.submit()
    ann_cannot_start()
    world.step_clock(-DAY)
    world.wait(6)
    assert world[run].state is State.RUNNING


def test_a_run_whose_folder_cannot_be_made_holds_no_gpu(shared):
    bob, blocked = shared.bob, shared.home / "scratch"
    bob("run", "--", "true")
    blocked.rename(shared.home / "aside")
    blocked.touch()
    run = bob.submit("--gpus", 4, "--", "true")
    shown = until(lambda: "backs off" in (now := bob.show(run))["reason"] and now)
    assert (shown["slots"], shown["cost"]) == ([], 0)
    blocked.unlink()
    bob("wait", run)
