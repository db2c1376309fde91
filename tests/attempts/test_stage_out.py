"""A run that is finishing, on a scripted engine."""

import time

from rota.engines.protocol import Report
from rota.model.runs import Cause, Outcome
from tests.support.simulated_clock import simulated_server


def test_a_drained_attempt_is_released_only_once_its_end_is_saved(tmp_path):
    with simulated_server(tmp_path) as world:
        run, engine = world.submit(), world.engine
        attempt, outcome = world[run].attempt, Outcome(Cause.EXITED, time.time(), 0, drained=True)
        engine._report(Report(attempt.id, attempt.started_at, finishing=outcome))
        engine.reports[attempt.id] = Report(attempt.id, attempt.started_at, outcome)  # the server dies before it hears
        world.wait(1)
        assert world[run].state == "finishing"
        world.restart()
        world.wait(1)
        assert (world[run].state, engine.reports) == ("completed", {})
