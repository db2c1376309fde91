"""Carries each attempt from admission to its end, by telling its engine what the run's record says.

Every step is on disk before the engine hears of it, and every call to an engine may be repeated.
So a restarted server needs no recovery of its own: it drives each live attempt from where it stands.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import replace

from rota.engines.protocol import Engine, Message, Notice, Postponed, Rejected, Report, Switch, TimeLimit, Unreachable
from rota.model.credits import Price
from rota.model.errors import Unavailable
from rota.model.nodes import Inventory, Reading, Share
from rota.model.pools import DEFAULT_POOL
from rota.model.runs import Attempt, AttemptId, Cause, Ending, Mode, Outcome, Run
from rota.model.samples import Counters
from rota.model.states import NEXT, State
from rota.model.words import format_duration
from rota.node.spool import boot_id
from rota.server.attempts.endings import conclude
from rota.server.attempts.gpu_faults import GpuFaults
from rota.server.attempts.gpu_use import GpuUseTracker, readings_of
from rota.server.attempts.launches import Launches
from rota.server.attempts.stage_out import StageOut
from rota.server.core.live import LiveRuns
from rota.server.core.store.journal import Journal
from rota.server.core.tasks import unexpected
from rota.server.people.sign_in.tokens import attempt_token, hashed
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import placed_rate
from rota.server.runs.stopping import stop_attempt

log = logging.getLogger(__name__)

Spawn = Callable[[Coroutine[None, None, None]], asyncio.Task[None]]


class Attempts:
    """Drives each live attempt in a task of its own, and applies engines' reports to the runs."""

    start_deadline = 300.0
    stop_deadline = 60.0  # past the grace period
    retry = 1.0

    def __init__(
        self, live: LiveRuns, pools: Pools, launches: Launches, gpu_use: GpuUseTracker, journal: Journal, spawn: Spawn
    ) -> None:
        self._live, self._pools, self._launches, self._journal = live, pools, launches, journal
        self._gpu_use, self._spawn = gpu_use, spawn
        self._tokens: dict[int, str] = {}
        self.stage_out = StageOut(live, self._conclude)
        self.gpu_faults = GpuFaults(pools)
        self._driven: set[AttemptId] = set()
        self.news: dict[AttemptId, Report] = {}  # the engine's latest report on each live attempt
        self.overdue: set[AttemptId] = set()  # those that should have stopped by now
        self.warnings: dict[int, str] = {}  # by run: that its credits will soon end
        self.reminders: dict[int, str] = {}  # that idleness or its time limit will soon stop it
        self.on_counters: list[Callable[[Run, Counters], None]] = []
        self.on_readings: list[Callable[[Run, list[Reading]], None]] = []  # one for each of its slots

    def admit(self, run: Run, shares: tuple[Share, ...], price: Price) -> None:
        """Give a run a new attempt on these shares, and start driving it."""
        token = self._tokens[run.id] = attempt_token(run)
        attempt_id, boot = AttemptId(run.id, len(run.attempts) + 1), boot_id() if run.grant.pool == DEFAULT_POOL else ""
        attempt = Attempt(attempt_id, time.time(), shares, hashed(token), *price, boot=boot)
        self.drive(self._live.update(replace(run, state=State.STARTING, attempts=(*run.attempts, attempt))))

    def drive(self, run: Run) -> None:
        """Start the task that drives a run's attempt, unless it has one."""
        if run.attempt and run.attempt.id not in self._driven:
            self._driven.add(run.attempt.id)
            self._spawn(self._drive(run.attempt.id, self._pools[run.grant.pool].engine))

    def current(self, attempt_id: AttemptId) -> tuple[Run, Attempt] | None:
        """Return an attempt with its run, or None once the attempt is over."""
        run = self._live.get(attempt_id.run)
        return (run, run.attempt) if run and run.attempt and run.attempt.id == attempt_id else None

    def hear(self, report: Report, engine: Engine) -> None:
        """Update a run's record from an engine's report. An unexpected error fails only that attempt."""
        try:
            self._hear(report, engine)
        except Unavailable:
            raise
        except Exception as error:
            self._fail(report.attempt, error, over=bool(report.outcome))

    def _fail(self, attempt_id: AttemptId, error: Exception, over: bool = False) -> None:
        """Fail the one attempt in which an unexpected error was met. It is `over` if its processes are gone."""
        log.error("Attempt %s met an unexpected error", attempt_id, exc_info=error)
        reason = unexpected(error)
        if over:
            self.end(attempt_id, Cause.UNKNOWN, reason)
        elif (current := self.current(attempt_id)) and not current[1].stop:
            stop_attempt(self._live, current[0], Ending(State.FAILED, reason))

    def _hear(self, report: Report, engine: Engine) -> None:
        if not (current := self.current(report.attempt)):
            self.stage_out.hear(report)
            if report.attempt not in self._driven and not report.finishing:
                self._spawn(self._clean_up_orphan(report, engine))
            return
        run, attempt = current
        attempt = self._priced(run, attempt, report)
        started_at = attempt.started_at or report.started_at
        if report.outcome or report.finishing:
            # The clock may have been set since the start was recorded. A report's start and end agree with each other.
            started_at = report.started_at or started_at
        attempt = replace(
            attempt,
            accepted=True,
            started_at=started_at,
            shares=report.shares or attempt.shares,
            steps=report.steps or attempt.steps,
            job=report.job or attempt.job,
            cpu_ids=attempt.cpu_ids or report.cpu_ids,
            oom_kills=max(report.oom_kills, attempt.oom_kills),
        )
        self.gpu_faults.hear(run, attempt, report)
        if report.outcome:
            self._conclude(run, attempt, report.outcome)
            return
        if report.finishing:
            self.stage_out.begin(run, self._gpu_use.counted(attempt), report.finishing, report.note)
            return
        self._note(report)
        state = _state(attempt, report, engine)
        if attempt.mode and state not in NEXT[run.state]:  # a new server has yet to hear from its supervisor
            state = run.state
        if (state, attempt) != (run.state, run.attempt):
            run = self._live.update(replace(run.with_attempt(attempt), state=state))
        if report.counters and started_at and run.attempt:
            for observer in self.on_counters:
                observer(run, report.counters)

    def end(self, attempt_id: AttemptId, cause: Cause, detail: str, at: float | None = None) -> None:
        """End an attempt on which its engine will give no outcome, now or `at` an earlier time."""
        if current := self.current(attempt_id):
            self._conclude(*current, Outcome(cause, at or time.time(), detail=detail))

    def measure(self, pool: str, inventory: Inventory) -> None:
        """Pass a pool's latest GPU readings to the totals and the observers of its attempts."""
        here = [found for found in map(self.current, self._driven) if found and found[0].grant.pool == pool]
        self._gpu_use.sample([attempt for _, attempt in here], inventory.readings)
        for run, attempt in here:
            if readings := readings_of(attempt, inventory.readings):
                for observer in self.on_readings:
                    observer(run, readings)

    def notify(self, attempt_id: AttemptId, text: str) -> None:
        """Write a line to an attempt's output, where its owner will see it."""
        self.send(attempt_id, Notice(text))

    def send(self, attempt_id: AttemptId, message: Message) -> None:
        engine = self._pools[self._live[attempt_id.run].grant.pool].engine
        self._spawn(self._retry_until_reached(lambda: engine.send(attempt_id, message)))

    def _priced(self, run: Run, attempt: Attempt, report: Report) -> Attempt:
        """Return the attempt with its real rate, which is known once its engine has placed it or rented machines."""
        if report.rate:
            return _at_rate(replace(attempt, billed_from=attempt.billed_from or report.billed_from), report.rate)
        if not (attempt.rate and report.shares and not attempt.shares):
            return attempt
        state = self._pools[run.grant.pool]
        rate = placed_rate(state.pool.prices, run.grant.shape, report.shares, state.inventory.nodes, attempt.rate)
        return _at_rate(attempt, rate)

    def _conclude(self, run: Run, attempt: Attempt, outcome: Outcome) -> None:
        if outcome.no_gpu:
            attempt = self.gpu_faults.settle(run, attempt, outcome)
        after = conclude(run, self._gpu_use.counted(attempt), outcome)
        # An attempt that its engine gave up before it started has not had its turn.
        by_choice = after.retries_used > run.retries_used or (outcome.cause is Cause.REQUEUED and attempt.started_at)
        self._live.update(self._live.at_the_back(after) if by_choice else after)

    def _note(self, report: Report) -> None:
        if self.news.get(report.attempt) != report:
            self.news[report.attempt] = report
            self._live.wake(report.attempt.run)

    async def _drive(self, attempt_id: AttemptId, engine: Engine) -> None:
        try:
            await self._start(attempt_id, engine)
            await self._follow(attempt_id, engine)
        except Exception as error:
            self._fail(attempt_id, error)
        await self._stop(attempt_id, engine)
        self.news.pop(attempt_id, None)
        self.overdue.discard(attempt_id)
        self._gpu_use.forget(attempt_id)
        await self._journal.commit_eventually()
        self._driven.discard(attempt_id)
        if attempt_id in self.stage_out:
            return  # it is released when its last report has been heard and saved
        await self._journal.commit_eventually()  # that report may have come meanwhile
        await self._retry_until_reached(lambda: engine.release(attempt_id))

    async def _start(self, attempt_id: AttemptId, engine: Engine) -> None:
        token = self._tokens.pop(attempt_id.run, None)
        await self._journal.commit_eventually()
        error = None
        try:
            async with asyncio.timeout(self.start_deadline):
                while (current := self.current(attempt_id)) and not (current[1].accepted or current[1].stop):
                    try:
                        token = token or await self._renew_token(*current)
                        setup = self._pools[current[0].grant.pool].pool.setup
                        await engine.start(await self._launches.prepare(current[0], token, setup))
                    except Postponed as postponed:
                        self._postpone(attempt_id, str(postponed))
                    except Unreachable as unreachable:
                        error = str(unreachable)
                        self._note(Report(attempt_id, note=f"It cannot start yet: {error}."))
                    await self._pause(attempt_id, current[0])
        except Rejected as rejected:
            self.end(attempt_id, Cause.LAUNCH_FAILED, str(rejected))
        except TimeoutError:
            if (current := self.current(attempt_id)) and not (current[1].accepted or current[1].stop):
                late = f"It did not start within {format_duration(self.start_deadline)}"
                # An engine that cannot be reached is no fault of the run's.
                ending = Ending(State.PENDING, f"{late}: {error}.") if error else Ending(State.FAILED, f"{late}.")
                stop_attempt(self._live, current[0], ending)

    def _postpone(self, attempt_id: AttemptId, why: str) -> None:
        if (current := self.current(attempt_id)) and not current[1].stop:
            ending = Ending(State.PENDING, f"It could not start: {why.rstrip('.')}.", backoff=True)
            stop_attempt(self._live, current[0], ending)

    async def _follow(self, attempt_id: AttemptId, engine: Engine) -> None:
        """Send the engine each new time limit or mode, until the attempt is over or must be stopped."""
        told: dict[type, Message] = {}
        while (current := self.current(attempt_id)) and not current[1].stop:
            run, attempt = current
            message = next((each for each in _messages(run, attempt) if told.get(type(each)) != each), None)
            if not message:
                await self._live.changed(attempt_id.run)
                continue
            try:
                await self._journal.commit()
                await engine.send(attempt_id, message)
                told[type(message)] = message
            except (Unavailable, Unreachable):
                await self._pause(attempt_id, run)

    async def _renew_token(self, run: Run, attempt: Attempt) -> str:
        """Give an attempt a new token.

        The server that made the old one stored only its hash, and died before the engine had the attempt.
        """
        token = attempt_token(run)
        self._live.update(run.with_attempt(replace(attempt, token=hashed(token))))
        await self._journal.commit_eventually()
        return token

    async def _stop(self, attempt_id: AttemptId, engine: Engine) -> None:
        """Keep asking the engine to stop an attempt, until it is over."""
        overdue = time.monotonic() + self._launches.longest_grace + self.stop_deadline
        while current := self.current(attempt_id):
            try:
                # A next server would take an unsaved requeue for a cancel. But an end waits for no disk,
                # since stopping the job that filled it must work.
                if (stop := current[1].stop) and not stop.state.ended:
                    await self._journal.commit()
                async with asyncio.timeout(self.stop_deadline):
                    await engine.stop(attempt_id)
            except Unavailable as error:
                self._note(Report(attempt_id, note=f"It is stopped once that is saved. {error}"))
            except (Unreachable, TimeoutError) as error:
                self._note(Report(attempt_id, note=f"Its engine cannot be reached: {str(error) or 'no answer'}."))
            except Exception as error:
                if attempt_id not in self.overdue:
                    log.exception("Attempt %s could not be stopped", attempt_id)
                self.overdue.add(attempt_id)
                self._note(Report(attempt_id, note=unexpected(error)))
            if time.monotonic() > overdue:
                self.overdue.add(attempt_id)
            await self._pause(attempt_id, current[0])

    async def _pause(self, attempt_id: AttemptId, seen: Run) -> None:
        """Wait until the run changes, or it is time to try again."""
        if self._live.get(attempt_id.run) is seen:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.retry):
                    await self._live.changed(attempt_id.run)

    async def _clean_up_orphan(self, report: Report, engine: Engine) -> None:
        """Stop or release an attempt that no run owns.

        Either an admin gave up on it, or its server died before releasing it.
        """
        await self._journal.commit_eventually()
        await self._retry_until_reached(lambda: (engine.release if report.outcome else engine.stop)(report.attempt))

    async def _retry_until_reached(self, call: Callable[[], Coroutine[None, None, None]]) -> None:
        while True:
            try:
                return await call()
            except Unreachable:
                await asyncio.sleep(self.retry)


def _at_rate(attempt: Attempt, rate: int) -> Attempt:
    """Return the attempt at a new rate, with its held credits scaled to cover the same time."""
    return replace(attempt, rate=rate, held=-(-attempt.held * rate // (attempt.rate or rate)))


def _state(attempt: Attempt, report: Report, engine: Engine) -> State:
    if attempt.stop:
        return State.STOPPING
    if not attempt.started_at:
        return State.PENDING if engine.abilities.places_work and not engine.abilities.rents else State.STARTING
    if attempt.mode is Mode.VACANT:
        return State.STOPPED if report.mode is Mode.VACANT else State.STOPPING
    return {Mode.PAUSED: State.PAUSED, Mode.VACANT: State.STARTING}.get(report.mode, State.RUNNING)


def _messages(run: Run, attempt: Attempt) -> Iterator[Message]:
    """Yield a message for each change that was asked for since the launch. Each is safe to send again."""
    if attempt.started_at and attempt.retimed:
        yield TimeLimit(run.grant.time)
    if attempt.started_at and attempt.mode:
        yield Switch(attempt.mode)
