"""Changes a run after it was submitted. Either all that was asked for is changed, or nothing."""

import math
import time
from dataclasses import dataclass, replace

from rota.model.errors import BadInput, Refused, quoted
from rota.model.people import Principal
from rota.model.requests import Dependencies, RunRef
from rota.model.runs import Run
from rota.model.states import Awaited
from rota.model.units import MAX_DURATION, parse_duration
from rota.model.words import format_duration
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_not_native, require_owner
from rota.server.runs.arrays import Arrays
from rota.server.runs.dependencies import Dependents
from rota.server.runs.submit.admission import Admission
from rota.server.scheduler.queue import Queue
from rota.server.scheduler.service import Scheduler


@dataclass(frozen=True, slots=True)
class NewTime:
    """A new time limit, or an amount to add to the present one or take from it."""

    seconds: int | None  # None is no limit
    sign: int = 0  # 1 or -1 where it is added to the present limit, or taken from it

    @classmethod
    def parse(cls, text: str) -> "NewTime":
        """Parse `2h`, `+30m`, `-30m` or `none`."""
        sign = {"+": 1, "-": -1}.get(text.strip()[:1], 0)
        seconds = parse_duration(text.strip()[abs(sign) :])
        if sign and not seconds:
            raise BadInput(f"{quoted(text)} neither adds time nor takes any away.")
        return cls(seconds, sign)

    def given(self, limit: int | None) -> int | None:
        """Return the new limit of a run whose present one is `limit`."""
        if not (self.sign and self.seconds):
            return self.seconds
        if limit is None:
            raise Refused("It has no time limit to add to or take from. Give the whole limit.")
        if not 0 < (changed := limit + self.sign * self.seconds) <= MAX_DURATION:
            raise Refused(f"Its time limit is {format_duration(limit)}, and must stay above zero and within ten years.")
        return changed


@dataclass(frozen=True, slots=True)
class Change:
    """The fields of a run to change. None leaves a field as it is."""

    name: str | None = None
    comment: str | None = None
    time: NewTime | None = None
    at_once: int | None = None  # how many of an array's tasks may run at once; 0 is no limit
    after: Dependencies | None = None
    begin: float | None = None


class Changes:
    def __init__(
        self,
        live: LiveRuns,
        queue: Queue,
        scheduler: Scheduler,
        arrays: Arrays,
        dependents: Dependents,
        admission: Admission,
        audit: Audit,
    ) -> None:
        self._live, self._arrays, self._dependents = live, arrays, dependents
        self._admission, self._audit = admission, audit
        self._queue, self._scheduler = queue, scheduler

    async def apply(self, principal: Principal, ref: RunRef, change: Change) -> Run:
        """Change a run, and return it. A change to an array applies to its live tasks too."""
        require_owner(principal, self._arrays.find(RunRef(ref.id)), "change")
        run, now = self._arrays.find(ref), time.time()
        _require_changeable(run, change)
        awaiting = None if change.after is None else self._dependents.resolve_anew(run, change.after)
        changed = [_with_plain_changes(each, change, now) for each in (run, *self._arrays.live_tasks(run))]
        if change.time:
            changed = self._retimed(principal, changed, change.time, now)
        for each in changed:
            if awaiting is not None and each.unadmitted:
                self._dependents.begin(self._live.update(replace(each, awaiting=awaiting)))
            else:
                self._live.update(each)
        fields = ",".join(name for name in Change.__slots__ if getattr(change, name) is not None)
        self._audit.note_on_run(principal, "change", run, {"fields": fields})
        await self._audit.saved()
        return self._live[run.id]

    def check_extend(self, principal: Principal, run: Run) -> None:
        """Refuse if the run could not be given even one more minute."""
        minute = NewTime(60, 1)
        _require_changeable(run, Change(time=minute))
        self._retimed(principal, [run, *self._arrays.live_tasks(run)], minute, time.time())

    def _retimed(self, principal: Principal, runs: list[Run], new_time: NewTime, now: float) -> list[Run]:
        """Return a run and its tasks with a new time limit, or refuse it."""
        changed = self._admission.retimed([(each, new_time.given(each.grant.time)) for each in runs], now)
        if (limit := changed[0].grant.time) and not new_time.given(runs[0].grant.time):
            raise Refused(f"Its max_runtime is {format_duration(limit)}. Ask for a time within that.")
        if not principal.admin:
            for each in changed:
                self._require_nobody_delayed(each)
        return changed

    def _require_nobody_delayed(self, run: Run) -> None:
        """Refuse more time for a running job if that could delay another user's.

        The job may have been backfilled ahead of others only because it was short.
        """
        was = self._live[run.id].grant.time
        if not (run.attempt and was and (limit := run.grant.time or math.inf) > was):
            return
        end = (run.attempt.started_at or time.time()) + limit
        for claim, entries in self._queue.groups().items():
            rival = claim.ask.user != run.user and claim.ask.pool == run.grant.pool
            if rival and self._could_start_before(self._live[entries[0].run_id], end):
                raise Refused(
                    f"Others are waiting in pool {run.grant.pool}, so only an admin can give a running job more time."
                )

    def _could_start_before(self, waiting: Run, end: float) -> bool:
        """Return whether a waiting run could start before `end`.

        One that waits for its own limits or credits has been promised nothing, and does not count.
        """
        if not (forecast := self._scheduler.forecast(waiting)):
            return True
        return forecast.awaited not in (Awaited.LIMIT, Awaited.CREDITS) and (forecast.start or 0) < end


def _require_changeable(run: Run, change: Change) -> None:
    require_not_native(run, "change")
    if run.state.ended:
        raise Refused(f"Run {run.label} has ended.")
    if change.at_once is not None and not run.progress:
        raise Refused(f"Run {run.label} is not an array, so it has no tasks to cap.")
    if (change.after is not None or change.begin) and run.attempt:
        raise Refused(f"Run {run.label} is {run.state}, and only a waiting run can be made to wait longer.")


def _with_plain_changes(run: Run, change: Change, now: float) -> Run:
    """Return the run with the changes that need no check against limits or other runs."""
    request = replace(run.request, name=change.name or run.request.name)
    if change.comment is not None:
        request = replace(request, comment=change.comment or None)
    if change.at_once is not None and request.array:
        request = replace(request, array=replace(request.array, at_once=change.at_once or None))
    if change.begin and run.unadmitted:
        request = replace(request, begin=change.begin)
        run = replace(run, not_before=change.begin if change.begin > now else None)
    return replace(run, request=request)
