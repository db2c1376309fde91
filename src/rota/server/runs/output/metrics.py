"""Reads the metrics that jobs report, and compares the trials of a sweep."""

import asyncio
from dataclasses import replace
from typing import Any, NamedTuple

from rota.model.arrays import MAX_TRIALS, Sweep
from rota.model.errors import NotFound, Unavailable
from rota.model.people import Principal
from rota.model.requests import RunRef
from rota.model.samples import Reported
from rota.model.states import State
from rota.server.core.permissions import require_owner
from rota.server.pools.registry import Pools, reaching
from rota.server.runs.arrays import Arrays
from rota.server.runs.output.streams import Streams
from rota.server.runs.service import Runs

_ATTEMPTS_READ = 10
_READ_TIMEOUT = 10  # `rota show` asks too, and must not hang on a cluster that has gone quiet


class Trial(NamedTuple):
    """One task of a sweep, with its parameters and its score."""

    ref: RunRef
    state: State
    parameters: dict[str, Any]
    score: float | None
    best: bool


class Metrics:
    def __init__(self, arrays: Arrays, pools: Pools, runs: Runs, streams: Streams) -> None:
        self._arrays, self._pools, self._runs, self._streams = arrays, pools, runs, streams

    async def of(self, principal: Principal, ref: RunRef, points: int) -> Reported:
        """Return the metrics of a run's latest attempts, end to end. They are as private as its log."""
        run = self._streams.readable(principal, ref)
        engine = self._pools.keeping_logs_of(run.grant.pool)
        started = [each for each in run.attempts if each.started_at]
        read = [attempt.id for attempt in started[-_ATTEMPTS_READ:]]
        try:
            async with asyncio.timeout(_READ_TIMEOUT):
                with reaching(run.grant.pool):
                    files = [await engine.metrics(attempt) for attempt in read]
        except TimeoutError:
            raise Unavailable(f"Pool {run.grant.pool} is slow to give the metrics. Ask again.") from None
        reported = await asyncio.to_thread(Reported.read, files, points, [attempt.number for attempt in read])
        if len(started) > _ATTEMPTS_READ:
            earlier = f"Only the last {_ATTEMPTS_READ} of its {len(started)} attempts are given."
            return replace(reported, left_out=(*reported.left_out, earlier))
        return reported

    async def trials(self, principal: Principal, ref: RunRef) -> tuple[Sweep, list[Trial]]:
        """Return the sweep that `ref` names, or names a trial of, with all its trials."""
        require_owner(principal, run := self._arrays.find(RunRef(ref.id)), "read")
        array_id = run.task.id if run.task else run.id
        made = self._arrays.live_tasks(self._arrays.find(RunRef(array_id)))
        made += await self._runs.history(None, array_id, None, MAX_TRIALS)
        array = self._arrays.find(RunRef(array_id))
        if not ((sweep := array.request.sweep) and (progress := array.progress)):
            raise NotFound(f"Run {run.label} is not a sweep. `rota template task` prints a file that makes one.")
        states, best = {task.task: task.state for task in made}, sweep.best(progress.scores)
        unmade = State.CANCELLED if progress.cancelled else State.PENDING
        refs = [RunRef(array_id, index) for index in range(sweep.size)]
        return sweep, [
            Trial(each, states.get(each, unmade), sweep.point(index), progress.scores.get(index), index == best)
            for index, each in enumerate(refs)
        ]
