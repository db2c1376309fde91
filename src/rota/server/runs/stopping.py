"""Ends a run, whatever its state."""

import time
from dataclasses import replace

from rota.model.runs import Ending, Run
from rota.model.states import State
from rota.server.core.live import LiveRuns
from rota.server.runs.arrays import Arrays, with_progress


def stop_attempt(live: LiveRuns, run: Run, ending: Ending) -> Run:
    """Mark a run's attempt to be stopped. It keeps its instance until its engine reports every process gone."""
    assert run.attempt
    stopping = run.with_attempt(replace(run.attempt, stop=ending))
    return live.update(replace(stopping, state=State.STOPPING, reason=ending.reason))


def cancel(live: LiveRuns, arrays: Arrays, run: Run, reason: str, by: str | None = None) -> Run:
    """Cancel a run, or an array with its tasks. A run that has ended is left as it is."""
    now = time.time()
    if run.state.ended:
        return run
    run = replace(run, cancelled_by=by)
    if run.attempt:
        return stop_attempt(live, run, Ending(State.CANCELLED, reason))
    if run.state is State.FINISHING:  # its stage-out goes on, and then it gets no other attempt
        return live.update(run.with_attempt(replace(run.attempts[-1], stop=Ending(State.CANCELLED, reason))))
    if not run.progress:
        return live.update(replace(run, state=State.CANCELLED, reason=reason, ended_at=now))
    live.update(with_progress(run, replace(run.progress, cancelled=reason, cancelled_at=now), now))
    for task in arrays.live_tasks(run):
        cancel(live, arrays, live[task.id], reason, by)
    return live[run.id]


def fail(live: LiveRuns, arrays: Arrays, run: Run, reason: str) -> Run:
    """End a run as failed, once its processes are gone. An array is cancelled with that reason."""
    if run.progress:
        return cancel(live, arrays, run, reason)
    if run.attempt:
        return stop_attempt(live, run, Ending(State.FAILED, reason))
    return live.update(replace(run, state=State.FAILED, reason=reason, ended_at=time.time()))
