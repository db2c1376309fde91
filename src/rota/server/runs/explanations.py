"""Explains why a run is in its present state, and when it may start."""

import heapq
import math
import time
from collections.abc import Iterable

from rota.model.requests import Dependencies, When
from rota.model.runs import Attempt, Hold, Run
from rota.model.states import Awaited, State
from rota.model.words import counted, format_duration, listed
from rota.planner.reasons import Forecast
from rota.server.attempts import backoff
from rota.server.attempts.endings import oom_killed
from rota.server.attempts.service import Attempts
from rota.server.core.hooks import Hooks
from rota.server.pools.registry import Pools
from rota.server.scheduler.service import Scheduler

_EVENTS = {When.STARTED: "start", When.ENDED: "end", When.NOT_COMPLETED: "fail"}


class Explanations:
    def __init__(self, pools: Pools, scheduler: Scheduler, attempts: Attempts, hooks: Hooks) -> None:
        self._pools, self._scheduler, self._attempts = pools, scheduler, attempts
        self._hooks = hooks

    def of(self, run: Run) -> Forecast:
        if run.state.ended:
            return Forecast(run.reason)
        if run.state is State.STOPPED:
            return Forecast(_stopped(run))
        if run.attempt:
            return self._admitted(run, run.attempt)
        if run.state is State.FINISHING:
            return Forecast(self._attempts.stage_out.explain(run))
        forecast = self._waiting(run) if run.unadmitted else Forecast("")
        if run.progress and run.request.array and run.state is not State.PENDING:
            done = f"{sum(run.progress.ended.values()):,} of its {counted(len(run.request.array.indices), 'task')}"
            return forecast._replace(reason=f"{done} have ended. {forecast.reason}".strip())
        return forecast if forecast.reason else Forecast("Its tasks are waiting, each for its own reason.")

    def in_start_order(self, waiting: Iterable[Run], most: int) -> list[Run]:
        """Return the waiting runs that should start first.

        Those with no estimate follow in the queue's order: first those that wait only for room, and last those that
        are held or wait for another run.
        """
        turns = self._scheduler.turns

        def key(run: Run) -> tuple[float, bool, bool, float, int]:
            if not (forecast := self._scheduler.forecast(run)) and (run.attempt or run.not_before):
                forecast = self.of(run)
            if not forecast:
                return math.inf, True, True, math.inf, run.id
            blocked = forecast.awaited not in (Awaited.ROOM, Awaited.TURN, Awaited.ENGINE)
            return forecast.start or math.inf, blocked, False, turns.get(run.id, math.inf), run.id

        return heapq.nsmallest(most, waiting, key)

    def _waiting(self, run: Run) -> Forecast:
        if run.slurm_job:
            return Forecast(f"It is Slurm's own job {run.slurm_job}. {run.reason}", awaited=Awaited.ENGINE)
        if run.hold is Hold.RULES:
            reason = (
                f"Held, because the rules changed while it waited. {run.reason} `rota release {run.label}` tries again."
            )
            return Forecast(reason, awaited=Awaited.OWNER)
        if run.hold is Hold.RESTORED:
            reason = f"Held, because it came from a backup and may have run since. `rota release {run.label}` frees it."
            return Forecast(reason, awaited=Awaited.OWNER)
        if run.hold:
            who, awaited = ("its owner", Awaited.OWNER) if run.hold is Hold.OWNER else ("an admin", Awaited.ADMIN)
            return Forecast(f"Held by {who}, until `rota release {run.label}`.", awaited=awaited)
        if broken_by := run.awaiting.broken_by:
            reason = f"Its dependency on run {broken_by} can never be met. End it with `rota cancel {run.label}`."
            return Forecast(reason, awaited=Awaited.FAILED_DEPENDENCY)
        if run.not_before and not run.awaiting:
            left = format_duration(max(run.not_before - time.time(), 1))
            reason = f"It may not begin for another {left}."
            if run.not_before == backoff.until(run) and (ending := run.attempts[-1].ending):
                reason = f"It backs off for another {left}. Its last attempt: {ending.reason}"
            return Forecast(reason, run.not_before, Awaited.BEGIN)
        if run.awaiting:
            return Forecast(_awaiting(run.awaiting), awaited=Awaited.DEPENDENCY)
        forecast = self._scheduler.forecast(run) or Forecast("Waiting for the planner's next pass.")
        if run.attempts and (ending := run.attempts[-1].ending):
            return forecast._replace(reason=f"{forecast.reason} Its last attempt: {ending.reason}")
        return forecast

    def _admitted(self, run: Run, attempt: Attempt) -> Forecast:
        news, pool_error = self._attempts.news.get(attempt.id), self._pools[run.grant.pool].error
        nodes = listed(share.node for share in attempt.shares)
        if run.state is State.STOPPING:
            sentences = [attempt.stop.reason if attempt.stop else run.reason, "Waiting for its processes to end."]
        elif run.state is State.PENDING:
            sentences = [f"Waiting in pool {run.grant.pool}'s own queue."]
        else:
            sentences = [f"{run.state.capitalize()} on {nodes or f'pool {run.grant.pool}'}."]
        if attempt.oom_kills:
            sentences.append(oom_killed(attempt.oom_kills, run.grant.shape.memory))
        if run.slurm_job:
            sentences.append(f"It is Slurm's own job {run.slurm_job}, and its output is where Slurm puts it.")
        if pool_error:
            sentences.append(f"The pool is unreachable: {pool_error}")
        elif news and news.note:
            sentences.append(news.note)
        sentences += filter(None, (self._attempts.warnings.get(run.id), self._attempts.reminders.get(run.id)))
        sentences += filter(None, (warning(run) for warning in self._hooks.explain_running))
        if attempt.id in self._attempts.overdue:
            sentences.append("It keeps its slots until it is seen gone, or an admin runs `rota cancel --force`.")
        awaited = Awaited.ENGINE if run.state is State.PENDING else None
        return Forecast(" ".join(sentences), news.estimated_start if news else None, awaited)


def _stopped(run: Run) -> str:
    until = run.attempt and run.attempt.held_until
    held = f" It keeps its instance for another {format_duration(max(until - time.time(), 1), 2)}." if until else ""
    return f"{run.reason}{held} `rota container start {run.handle}` starts it."


def _awaiting(after: Dependencies) -> str:
    events = (f"run {each.run} to {_EVENTS.get(each.when, 'complete')}" for each in after.conditions)
    return f"Waiting for {'any one of: ' if after.any_one and len(after.conditions) > 1 else ''}{listed(events)}."
