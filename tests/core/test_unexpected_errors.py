"""An unexpected error ends one attempt or one turn of a loop, and never the server."""

import pytest

from rota.model.states import State
from rota.server.attempts.service import Attempts
from rota.server.runs.submit.admission import Admission
from rota.server.scheduler import service as scheduler


def fail_for(run_id, call, id_of):
    def failing(argument, *rest):
        if id_of(argument) == run_id:
            raise KeyError("a secret")
        return call(argument, *rest)

    return failing


@pytest.fixture
def doomed(world):
    """The id that the next run gets."""
    return world.core.live.next_id


def assert_failed_alone(world, run):
    other = world.submit("ben", gpus="4")
    world.wait(5)
    assert (world[run].state, world[other].state) == (State.FAILED, State.RUNNING)
    assert "unexpected error (KeyError)" in world[run].reason
    assert "a secret" not in world[run].reason
    assert "unexpected error" in next(world.core.faults.checks()).detail


def test_an_error_in_an_engines_start_fails_that_attempt(world, doomed):
    world.engine.start = fail_for(doomed, world.engine.start, lambda launch: launch.attempt.run)
    assert_failed_alone(world, world.submit())


def test_an_error_in_hearing_a_report_fails_that_attempt(world, doomed):
    attempts = world.core[Attempts]
    attempts._hear = fail_for(doomed, attempts._hear, lambda report: report.attempt.run)
    assert_failed_alone(world, world.submit())


def test_an_error_in_admitting_a_run_fails_that_run(world, doomed):
    admission = world.core[Admission]
    admission.recheck = fail_for(doomed, admission.recheck, lambda run: run.id)
    assert_failed_alone(world, world.submit())


def test_a_run_that_cannot_be_planned_is_failed_and_the_rest_are_planned(world, monkeypatch):
    def plan(snapshot, *rest, real=scheduler.plan, **options):
        if any(group.ask.user == "ann" for group in snapshot.queue):
            raise KeyError("a secret")
        return real(snapshot, *rest, **options)

    monkeypatch.setattr(scheduler, "plan", plan)
    assert_failed_alone(world, world.submit())


def test_an_observers_error_keeps_no_other_from_hearing(world):
    heard = []
    world.core.hooks.on_run_changed._frozen = False
    world.core.live.observe(lambda *_: 1 / 0)
    world.core.live.observe(lambda _, run: heard.append(run.state))
    world.end(world.submit())
    assert heard[-1] is State.COMPLETED


def test_a_loop_that_fails_starts_again(world):
    events = world.engine.events
    world.engine.events = lambda: setattr(world.engine, "events", events) or 1 / 0
    world.restart()
    world.wait(5)
    world.end(run := world.submit())
    assert world[run].state is State.COMPLETED
