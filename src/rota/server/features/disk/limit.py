"""Enforces the limit `storage`: over it, a person's running work is warned and then stopped, and no more starts."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from rota.model.errors import Refused
from rota.model.people import Person
from rota.model.requests import Kind
from rota.model.runs import AttemptId, Ending, Hold, Run
from rota.model.states import State
from rota.model.words import format_duration, format_size
from rota.server.attempts.service import Attempts
from rota.server.core.hooks import Candidate
from rota.server.core.live import LiveRuns
from rota.server.features.disk.usage import StorageUsage
from rota.server.features.notifications.service import Notifications
from rota.server.people.directory import Directory
from rota.server.quotas.limits import Limits
from rota.server.runs.stopping import stop_attempt
from rota.storage.guard.messages import HOW_TO_FREE_SPACE

_GRACE = 15  # seconds from the warning to the stop
_SURVEY_EVERY = 2  # seconds between surveys, at least
_REST = 10  # the pause after a survey, as a multiple of the time that it took
_SUBMIT_TIMEOUT = 2
_FRESH = 1  # seconds for which a survey is recent enough for a submit
_HINT = f"{HOW_TO_FREE_SPACE} An admin can raise the limit."  # it ends the reason of each run that this limit holds


class StorageLimit:
    """Enforces the limit `storage`. It measures only while someone with that limit has a running or held run."""

    def __init__(
        self,
        live: LiveRuns,
        directory: Directory,
        limits: Limits,
        usage: StorageUsage,
        attempts: Attempts,
        notifications: Notifications,
    ) -> None:
        self._live, self._directory, self._limits, self._usage = live, directory, limits, usage
        self._attempts, self._notifications = attempts, notifications
        self._watched: defaultdict[int, set[int]] = defaultdict(set)  # by person: their running and held runs
        self._ended_at: dict[int, float] = {}  # by person: when their latest attempt ended
        self._warned: dict[AttemptId, tuple[float, str]] = {}  # when, by the monotonic clock, and with what
        self._wake = asyncio.Event()
        live.observe(self._on_change)

    def wake(self) -> None:
        """Check everyone's use again, because a limit may have changed."""
        self._wake.set()

    def explain_running(self, run: Run) -> str | None:
        return self._warned[run.attempt.id][1] if run.attempt and run.attempt.id in self._warned else None

    def validate_start(self, candidate: Candidate) -> None:
        if excess := self._excess(candidate.person):
            raise Refused(f"{excess} {_HINT}")

    async def before_submit(self, person: Person) -> None:
        """Measure again if the answer could have changed, so that nobody is refused for files that are gone."""
        if self._usage.limit_of(person) is None:
            return
        latest = self._usage.latest
        stale = self._is_unmeasured(person) and time.time() - latest.started_at > _FRESH and latest.took < _FRESH / 2
        if stale or self._excess(person):
            await self._usage.refresh(_SUBMIT_TIMEOUT)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if self._needs_survey():
                await self._usage.refresh(None)
                self._review()
                self._release_holds()
                await asyncio.sleep(max(_SURVEY_EVERY, _REST * self._usage.latest.took))
                continue
            self._warned.clear()
            self._release_holds()
            expiry = self._limits.next_expiry(time.time())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), expiry and expiry - time.time())

    def _on_change(self, before: Run | None, run: Run) -> None:
        if before and before.attempt and not run.attempt:
            self._ended_at[run.owner] = time.time()
        if not (run.attempt or (run.hold is Hold.RULES and not run.state.ended)) or run.slurm_job:
            self._watched[run.owner].discard(run.id)
        elif run.id not in self._watched[run.owner]:
            self._watched[run.owner].add(run.id)
            if self._usage.limit_of(self._directory.people[run.owner]) is not None:
                self.wake()

    def _needs_survey(self) -> bool:
        people = (it for it in self._directory.people.values() if self._usage.limit_of(it) is not None)
        return any(self._watched[person.id] or self._is_unmeasured(person) for person in people)

    def _is_unmeasured(self, person: Person) -> bool:
        """Return whether an attempt of the person's has ended since the latest survey began."""
        return self._ended_at.get(person.id, 0) >= self._usage.latest.started_at

    def _excess(self, person: Person) -> str | None:
        """Return a sentence that gives the person's use and limit, or None if they are within it."""
        if not (used := self._usage.latest.bytes_of(person)):
            return None
        limit = self._limits.rules(time.time()).personal(person, "storage")
        if limit.value is None or used <= limit.value:
            return None
        return f"{person.name} uses {format_size(used)} of storage, and the limit is {limit}."

    def _release_holds(self) -> None:
        """Release the runs that this limit held, if their owners are within it again."""
        for owner, run_ids in list(self._watched.items()):
            held = [run for run in map(self._live.get, run_ids) if run and run.hold is Hold.RULES]
            if held and not self._excess(self._directory.people[owner]):
                for run in held:
                    if run.reason.endswith(_HINT):
                        self._live.update(replace(self._live[run.id], hold=None, reason=""))

    def _review(self) -> None:
        """Warn the runs of those over their limit. Stop a run only on a survey that began after its grace period."""
        earlier, self._warned, now = self._warned, {}, time.monotonic()
        surveyed_at = now - max(time.time() - self._usage.latest.started_at, 0)
        for owner, run_ids in list(self._watched.items()):
            if not run_ids or not (excess := self._excess(self._directory.people[owner])):
                continue
            for run in [self._live[run_id] for run_id in run_ids]:
                if not (run.attempt and run.attempt.started_at) or run.attempt.stop or run.state is State.STOPPED:
                    continue
                warning = f"This run is stopped in {format_duration(_GRACE)} unless space is freed."
                text = f"{excess} {warning} {HOW_TO_FREE_SPACE}"
                warned_at, _ = self._warned[run.attempt.id] = earlier.get(run.attempt.id, (now, text))
                if run.attempt.id not in earlier:
                    self._attempts.notify(run.attempt.id, f"Warning: {text}")
                    self._notifications.alert(run, "will be stopped", text)
                elif surveyed_at - warned_at >= _GRACE:
                    state = State.STOPPED if run.request.kind is Kind.RESERVATION else State.FAILED
                    stop_attempt(
                        self._live, run, Ending(state, f"Stopped at the storage limit. {excess} {HOW_TO_FREE_SPACE}")
                    )
