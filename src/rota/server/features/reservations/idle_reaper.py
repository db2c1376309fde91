"""Warns a run that is idle or nearly out of time, and stops one that stays idle.

It acts only when a sample arrives, so a run that cannot be observed is never taken for idle. Each attempt's idle timer
is saved, and goes on after a restart of the server.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from rota.engines.protocol import Pace
from rota.model.errors import Refused
from rota.model.notifications import Event
from rota.model.pools import IdleStopRule
from rota.model.requests import Kind
from rota.model.runs import Attempt, Ending, Mode, Run
from rota.model.states import Awaited, State
from rota.model.words import format_duration
from rota.server.attempts.service import Attempts
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.features.reservations.policy import IdleTimer, gpus_at_work, is_interactive, notice_for, window_for
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.limits import Limits
from rota.server.quotas.policy import within_limits
from rota.server.runs.output.samples import Observation, Samples
from rota.server.runs.stopping import stop_attempt
from rota.server.scheduler.queue import Queue
from rota.server.scheduler.service import Scheduler

_TIMERS = TypeAdapter(dict[str, IdleTimer])  # by attempt
_SAVE_EVERY = 10
_REPORT_IDLE_AFTER = 60  # seconds


class SavedIdleTimers:
    """Idle timers in a file beside the database. Losing it, or its last seconds, only restarts some timers."""

    def __init__(self, path: Path) -> None:
        self._path, self._saved_at = path, 0.0
        self._unclaimed: dict[str, IdleTimer] = {}
        with suppress(OSError, ValueError):
            self._unclaimed = _TIMERS.validate_json(path.read_bytes())

    def take(self, attempt: Attempt) -> IdleTimer | None:
        """Return an attempt's timer as an earlier server left it. Each is returned only once."""
        idle_timer = self._unclaimed.pop(str(attempt.id), None)
        # A timer older than the attempt belongs to another run, which had the same id in an earlier database.
        return idle_timer if idle_timer and idle_timer.active_at > attempt.admitted_at else None

    def save(self, idle_timers: Callable[[], Mapping[str, IdleTimer]], window: float) -> None:
        """Write the timers to the file, unless it was written a moment ago."""
        if abs(time.time() - self._saved_at) >= min(window, _SAVE_EVERY):
            self._saved_at = time.time()
            with suppress(OSError):
                self._path.parent.mkdir(exist_ok=True)
                (draft := self._path.with_suffix(".new")).write_bytes(_TIMERS.dump_json(dict(idle_timers())))
                draft.replace(self._path)


@dataclass
class _Watched:
    idle_timer: IdleTimer
    pace: float | None = None  # the interval between samples that its supervisor was asked for
    warned_of_limit: int | None = None


class IdleReaper:
    def __init__(
        self,
        live: LiveRuns,
        queue: Queue,
        pools: Pools,
        directory: Directory,
        limits: Limits,
        scheduler: Scheduler,
        attempts: Attempts,
        samples: Samples,
        hooks: Hooks,
    ) -> None:
        self._live, self._queue, self._pools, self._directory = live, queue, pools, directory
        self._limits, self._scheduler, self._attempts = limits, scheduler, attempts
        self._hooks = hooks
        self._watched: dict[int, _Watched] = {}
        self._saved = SavedIdleTimers(samples.folder / "vigils.json")
        samples.observe(self._review)
        live.observe(self._on_change)

    def idle_since(self, run: Run) -> float | None:
        """Return when a run became idle, or None if it is busy, was busy a moment ago, or is not known to be idle."""
        idle_timer = self._watched[run.id].idle_timer if run.id in self._watched else None
        if idle_timer and (idle_timer.stop_at or time.time() - idle_timer.active_at > _REPORT_IDLE_AFTER):
            return idle_timer.active_at
        return None

    def timeout(self, run: Run) -> int | None:
        """Return the `idle_timeout` that applies to a run, or None if it is never stopped for idleness."""
        request, gpus = run.request, run.grant.shape.gpus.count
        batch = request.kind is Kind.JOB and gpus and self._pools[run.grant.pool].pool.reclaim_jobs
        if not (is_interactive(request) or batch):
            return None
        rules = self._limits.rules(time.time())
        rules = rules.for_gpu_reservations() if gpus else rules
        rules = rules.for_rented_machines() if self._pools[run.grant.pool].engine.abilities.rents else rules
        return rules.seconds(self._directory.people[run.owner], run.grant, "idle_timeout")

    def _on_change(self, _: Run | None, run: Run) -> None:
        if not run.attempt or run.attempt.stop or run.attempt.mode is Mode.VACANT:
            self._watched.pop(run.id, None)
            self._attempts.reminders.pop(run.id, None)

    def _review(self, seen: Observation) -> None:
        """Update a run's idle timer from a new sample, and warn or stop the run if that is due."""
        run, now = seen.run, time.time()
        if not (attempt := run.attempt) or attempt.stop or attempt.mode is Mode.VACANT:
            return
        resumed = self._saved.take(attempt)
        watched, timeout = self._watched.setdefault(run.id, _Watched(resumed or IdleTimer(now))), self.timeout(run)
        limit = run.grant.time if is_interactive(run.request) else None
        pace = min((window_for(each) for each in (timeout, limit) if each), default=None)
        if pace != watched.pace:
            watched.pace = pace
            self._attempts.send(attempt.id, Pace(pace))
        if resumed:  # this sample is an old one, and its GPUs have yet to be read
            return

        gpus_busy = run.state is not State.PAUSED and gpus_at_work(seen.readings, seen.counters)
        before = watched.idle_timer.after_sample(seen.counters, gpus_busy, window_for(timeout or float("inf")), now)
        idle_timer = before.with_deadline(timeout, attempt.kept_until, now)
        only_if_wanted = self._pools[run.grant.pool].pool.reclaim is IdleStopRule.WANTED
        if idle_timer.stop_at and only_if_wanted and not self._is_wanted(run, attempt):
            idle_timer = idle_timer.with_deadline(None, None, now)
        watched.idle_timer = idle_timer
        if timeout:
            self._saved.save(self._idle_timers, window_for(timeout))

        idle_warning = _idle_warning(run, idle_timer, now)
        limit_warning = self._limit_warning(run, limit, limit - seen.counters.seconds) if limit else ""
        if idle_warning and not before.stop_at:
            self._warn(run, idle_warning)
        if limit_warning and watched.warned_of_limit != limit:
            watched.warned_of_limit = limit
            self._warn(run, limit_warning)
        self._attempts.reminders[run.id] = f"{idle_warning} {limit_warning}".strip()

        if (
            timeout
            and idle_timer.stop_at
            and now >= idle_timer.stop_at
            and not (only_if_wanted and self._is_freeing(run))
        ):
            reason = (
                f"It was idle for {format_duration(timeout)}, which is idle_timeout, so its instance was taken back."
            )
            stop_attempt(self._live, run, Ending(State.IDLE, reason))

    def _idle_timers(self) -> dict[str, IdleTimer]:
        runs = (run for run in map(self._live.get, self._watched) if run and run.attempt)
        return {str(run.attempts[-1].id): self._watched[run.id].idle_timer for run in runs}

    def _limit_warning(self, run: Run, limit: int, left: float) -> str:
        if left > notice_for(limit):
            return ""
        warning = f"Run {run.label} reaches its time limit in {format_duration(left, 2)}. Save your work"
        longer, rules = limit + run.spent + 3600, self._limits.rules(time.time())
        try:
            owner = self._directory.people[run.owner]
            within_limits(replace(run.request, time=longer), replace(run.grant, time=longer), owner, rules)
        except Refused:
            return f"{warning}: your limits do not allow another hour."
        return f"{warning}, or ask for more with `rota extend {run.handle} 1h`."

    def _warn(self, run: Run, text: str) -> None:
        self._attempts.notify(run.attempts[-1].id, text)
        for warn in self._hooks.on_warning:
            warn(run, Event.IDLE, text)

    def _is_wanted(self, run: Run, attempt: Attempt) -> bool:
        """Return whether another run waits for capacity in this run's pool.

        If this run has GPUs, only a run that waits for that kind of GPU counts.
        """
        pool, held = run.grant.pool, {uuid for share in attempt.shares for uuid in share.slots}
        kinds = {slot.kind for node in self._pools[pool].inventory.nodes for slot in node.slots if slot.uuid in held}
        firsts = [self._live[entries[0].run_id] for entries in self._queue.groups().values()]
        waiting = [each for each in firsts if self._awaited(each) in (Awaited.ROOM, Awaited.TURN)]
        waiting += [each for each in map(self._live.__getitem__, self._queue.holders) if each.state is State.PENDING]
        wants = [each.grant.shape.gpus for each in waiting if each.grant.pool == pool]
        if not run.grant.shape.gpus.count:
            return bool(wants)
        return any(gpus.count and (not kinds or any(map(gpus.accepts, kinds))) for gpus in wants)

    def _awaited(self, run: Run) -> Awaited | None:
        forecast = self._scheduler.forecast(run)
        return forecast.awaited if forecast else None

    def _is_freeing(self, run: Run) -> bool:
        """Return whether another run is leaving the pool, which may free all that the waiting runs need."""
        return any(holder.leaving and holder.ask.pool == run.grant.pool for holder in self._queue.holders.values())


def _idle_warning(run: Run, idle_timer: IdleTimer, now: float) -> str:
    if not idle_timer.stop_at:
        return ""
    idle, left = format_duration(now - idle_timer.active_at, 2), format_duration(idle_timer.stop_at - now, 2)
    return (
        f"Run {run.label} has been idle for {idle}, and will be stopped in {left}. "
        f"To keep it, use it or run `rota keep-alive {run.handle}`."
    )
