"""The life of an attempt's machines: launched, watched, emptied of results and terminated, whatever happens.

`run_attempt` is the whole of it. `start` launches the machines, `keep_leased` keeps them from halting themselves while
the job runs, and `tear_down` gives them back.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rota.engines.base import all_of, first_of
from rota.engines.cloud.attempts import TAKEN, CloudAttempt, Record, ending
from rota.engines.cloud.machines import REMOTE, Machine
from rota.engines.cloud.messages import ATTEMPT_TAG, Address, ErrorKind, Found, Place, Reached
from rota.engines.cloud.skypilot import Declined
from rota.engines.cloud.sweeps import KEPT_DAYS
from rota.engines.cloud.watchdog import LAUNCH_TIMEOUT
from rota.engines.cloud.watching import collect, failed_for_its_results, pass_on_stop, watch, with_remark
from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.engines.remote import mirrors
from rota.model.runs import Cause, Outcome
from rota.model.words import format_duration
from rota.node.remote.supervisor import FENCE

log = logging.getLogger(__name__)


ASK_CLOUD_EVERY = 60
OVERSTAY = 7200  # for packing and sending results, once it should have ended

_RETRY, _RENEW_EVERY = 2.0, 15
_SILENCE = 600  # a large machine takes nearly this long to boot

_PAUSES = (2, 10)  # between tries at a teardown

_LAUNCH_RETRY = 0.5

_TRY_AGAIN_EVERY = 60


async def run_attempt(attempt: CloudAttempt, launch: Launch | None) -> None:
    """Drive an attempt to its outcome. There is no launch for one that an earlier server began."""
    try:
        attempt.set_note("")
        verdict = attempt.record.verdict or await _run_job(attempt, launch)
        attempt.save(verdict=verdict)
        if attempt.record.keep and not attempt.stoppable:
            verdict = await _keep_running(attempt, verdict)
        outcome = await tear_down(attempt, verdict)
        attempt.save(outcome=failed_for_its_results(outcome) if attempt.record.keep else outcome)
    finally:
        await asyncio.gather(*(machine.close() for machine in attempt.machines))


async def _run_job(attempt: CloudAttempt, launch: Launch | None) -> Outcome:
    try:
        if not attempt.record.begun and (failure := await start(attempt, launch)):
            return failure
        return await first_of(watch(attempt), keep_leased(attempt), pass_on_stop(attempt))
    except Exception as error:  # or its machines would run for ever
        log.exception("Attempt %s could not be seen through", attempt.id)
        attempt.save(keep=attempt.record.begun)
        return ending(Cause.LOST, f"Rota met a fault of its own: {error!r:.200}.")


async def start(attempt: CloudAttempt, launch: Launch | None) -> Outcome | None:
    """Launch the machines and make them ready. Return an outcome only if the job cannot begin."""
    if not launch:
        return ending(Cause.REQUEUED, "The server restarted while its machine was being launched.")
    try:
        async with asyncio.timeout(LAUNCH_TIMEOUT):
            return await first_of(_set_up(attempt, launch), _until_stopped(attempt))
    except TimeoutError:
        return ending(Cause.LAUNCH_FAILED, f"It was not ready within {format_duration(LAUNCH_TIMEOUT)}. {attempt.note}")
    except Rejected as refusal:
        return ending(Cause.LAUNCH_FAILED, str(refusal))
    except OSError as error:
        return ending(Cause.LAUNCH_FAILED, f"The server's disk failed it: {error.strerror}.")
    except Unreachable as error:
        if isinstance(error, Declined) and error.failure.clean:
            attempt.save(place=None)
        return ending(Cause.LAUNCH_FAILED, f"It got no machine: {error}.")


async def _until_stopped(attempt: CloudAttempt) -> Outcome | None:
    await attempt.stopping.wait()
    return ending(Cause.STOPPED)


async def _set_up(attempt: CloudAttempt, launch: Launch) -> Outcome | None:
    context, order, regions = attempt.context, attempt.record.order, attempt.record.regions

    def on_try(place: Place) -> None:
        now = time.time()
        attempt.save(place=place, tried_at=now, leased_until=now + max(LAUNCH_TIMEOUT, context.settings.backstop))
        attempt.set_note(f"Its {order.type} is being launched in {place.region}.")

    attempt.set_note(f"Its {order.type} is being asked for.")
    context.sweeper.expect_strays()
    attempt.move_to(await context.skypilot.call(list[Address], "launch", on_try, order=order, regions=regions))
    await context.skypilot.start_spare()
    ready = partial(_make_ready, attempt, launch, secrets.token_hex(16))
    failures = await all_of(*(_retry_while_booting(attempt, partial(ready, rank)) for rank in range(order.count)))
    if not (failure := next(filter(None, failures), None)):
        attempt.save(begun=True, strict=True)
    return failure


async def _make_ready(attempt: CloudAttempt, launch: Launch, secret: str, rank: int) -> Outcome | None:
    """Stage one machine, and return an outcome only if that fails.

    The first machine starts the job, so its supervisor is left until all the others are ready for steps.
    """
    machine, peers = attempt.machines[rank], [each.private for each in attempt.record.addresses]
    context, boot = attempt.context, attempt.record.order.boot
    if image := launch.grant.image:
        attempt.set_note(f"Its machine is starting, and pulling {image}.")
    await machine.stage(launch, rank, peers, secret, context.zipapp, boot, context.settings.provider)
    await machine.lease(lease_length(attempt) + LAUNCH_TIMEOUT)
    if rank:
        await machine.begin()
        while not (found := await mirrors.read_status(await machine.connection(), REMOTE)):
            await machine.news(5)
        if found[0].cause:
            failure = ending(Cause.LAUNCH_FAILED, found[0].note[:1000])
            return replace(failure, no_gpu=found[0].no_gpu, broken_node=found[0].broken_node)
    return None


async def _retry_while_booting(attempt: CloudAttempt, step: Callable[[], Awaitable[Outcome | None]]) -> Outcome | None:
    """Retry a step through the time that a new machine takes to boot, unless the cloud takes the machine away."""
    asked_at = time.monotonic()
    while True:
        try:
            return await step()
        except Unreachable as error:
            attempt.set_note(f"Its machine has yet to answer: {error}.")
        if time.monotonic() - asked_at > ASK_CLOUD_EVERY:
            asked_at = time.monotonic()
            await ask_cloud(attempt)
        if attempt.gone:
            return ending(Cause.LOST, TAKEN)
        await asyncio.sleep(_LAUNCH_RETRY)


def lease_length(attempt: CloudAttempt) -> float:
    """Return how long the machines may run without hearing from the server.

    Time that is paid for goes on without it.
    """
    now, record = time.time(), attempt.record
    left = (record.started_at or now) + record.paid_for - now if record.paid_for else 0
    return attempt.context.settings.backstop + max(left, 0)


async def keep_leased(attempt: CloudAttempt, overstay: float = OVERSTAY) -> Outcome:
    """Renew the machines' leases, and ask the cloud about silent ones. Return only if the attempt must be given up."""
    heard_at = due_at = time.monotonic()
    asked_at, answered = -float(ASK_CLOUD_EVERY), False
    while True:
        now = time.monotonic()
        if await renew(attempt, lease_length(attempt)):
            heard_at = now
        elif now - asked_at > ASK_CLOUD_EVERY:
            asked_at, answered = now, await ask_cloud(attempt)
        if not _should_have_ended(attempt):
            due_at = now
        unleased = attempt.stopping.is_set() or time.time() > attempt.record.leased_until
        if now - due_at > overstay or (now - heard_at > _SILENCE and answered and unleased and not attempt.gone):
            attempt.save(keep=True)
            return ending(Cause.LOST, "Its machine stopped answering, or would not end its work.")
        await _until_disconnect(attempt.machines, min(attempt.context.settings.backstop / 4, _RENEW_EVERY))


async def renew(attempt: CloudAttempt, seconds: float) -> bool:
    """Write a lease of that many seconds on each machine. Return True if every one took it."""

    async def offer(machine: Machine) -> bool:
        with suppress(Unreachable):
            await machine.lease(seconds)
            return True
        return False

    taken = await all_of(*map(offer, attempt.machines))
    if taken and taken[0] and not attempt.record.halted_at:
        attempt.save(heard_at=time.time(), leased_until=time.time() + seconds)
    return bool(taken) and all(taken)


async def ask_cloud(attempt: CloudAttempt) -> bool:
    """Ask the cloud what became of silent machines, and start halted ones again for their results.

    Return False if the cloud gives no answer.
    """
    if attempt.gone:
        return True
    record = attempt.record
    try:
        reached = await attempt.context.skypilot.call(Reached, "reach", order=record.order, place=record.place)
    except Unreachable as error:
        kind = error.failure.trouble if isinstance(error, Declined) else None
        no_capacity = kind in (ErrorKind.CAPACITY, ErrorKind.QUOTA)
        evicted = no_capacity and record.order.spot  # Azure stops a spot machine that it takes, and goes on listing it
        if kind is not ErrorKind.GONE and not evicted:
            log.warning("The machines of attempt %s could not be reached again: %s", attempt.id, error)
            return no_capacity
        attempt.gone = True
        with suppress(Unreachable):  # the first may be left
            await attempt.head.post(FENCE | {"why": TAKEN})
        return True
    if reached.had_halted and record.begun and not record.halted_at:
        attempt.save(halted_at=record.clamped(record.heard_at))  # until the machine itself says when
    attempt.move_to(reached.addresses)
    return True


def _should_have_ended(attempt: CloudAttempt) -> bool:
    record, status = attempt.record, attempt.status
    overtime = record.started_at and record.paid_for and time.time() > record.started_at + record.paid_for
    return bool(attempt.stopping.is_set() or overtime or status.finishing or status.cause or record.halted_at)


async def _until_disconnect(machines: list[Machine], seconds: float) -> None:
    connections = [await machine.connection() for machine in machines if machine.connected]
    if len(connections) == len(machines):
        await asyncio.wait(
            [connection.ended for connection in connections], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
        )
    else:
        await asyncio.sleep(min(seconds, _RETRY))


async def _keep_running(attempt: CloudAttempt, verdict: Outcome) -> Outcome:
    """Keep machines that cannot be stopped running for the pool's `backstop` time, and try again for their results.

    Such a machine has its results only while it runs.
    """
    patience = attempt.context.settings.backstop
    until = attempt.record.held_until or time.time() + patience
    attempt.save(held_until=until)
    try:
        await first_of(_collect_again(attempt, verdict, until), keep_leased(attempt, patience + OVERSTAY))
    except Exception:
        log.exception("The results of attempt %s could not be tried for again", attempt.id)
    verdict = attempt.record.verdict or verdict
    if attempt.record.keep:
        lost = "Its machine could not be stopped and kept, so what was left there is lost."
        verdict = failed_for_its_results(with_remark(verdict, lost))
    attempt.save(verdict=verdict, keep=False)
    return verdict


async def _collect_again(attempt: CloudAttempt, verdict: Outcome, until: float) -> Outcome:
    while attempt.record.keep and not attempt.gone and (left := until - time.time()) > 0:
        attempt.set_note(
            f"{verdict.unsent or verdict.remark or verdict.detail} The machine tagged {ATTEMPT_TAG}="
            f"{attempt.record.order.attempt} cannot be stopped, so it runs for {format_duration(max(left, 1))} more "
            "while Rota tries again. Tell an admin."
        )
        await asyncio.sleep(min(left, attempt.context.settings.backstop / 4, _TRY_AGAIN_EVERY))
        with suppress(Unreachable):
            if await attempt.head.is_done():
                verdict = await collect(attempt)
                attempt.save(verdict=verdict)
    return verdict


async def tear_down(attempt: CloudAttempt, verdict: Outcome) -> Outcome:
    """Terminate or stop the machines, and date the outcome at the end of what is paid for.

    It may be repeated. What cannot be terminated now is left to its watchdog and the sweep.
    """
    record, sweeper = attempt.record, attempt.context.sweeper
    with suppress(OSError):
        sweeper.expect_strays(keeping=record.order.attempt if record.keep else None)
    if not record.place:
        return replace(verdict, at=time.time())
    attempt.set_note("Its machine is being given back.")
    try:
        found = await _stop_or_terminate(attempt, "stop" if record.keep else "terminate", record.place)
    except Unreachable as error:
        if record.keep:
            sweeper.stop_later(record.order.attempt)
        await renew(attempt, 0)
        words = f"Its machine could not be given back: {error}. It halts itself, and Rota goes on trying."
        return _charged(attempt.record, with_remark(verdict, words), running=False)
    if record.keep and found:
        where = f"The machine tagged {ATTEMPT_TAG}={record.order.attempt} in {record.place.region}"
        verdict = with_remark(verdict, f"{where} is stopped, and keeps its disk for {KEPT_DAYS} days. Tell an admin.")
    attempt.save(billed=record.billed or bool(found))
    return _charged(attempt.record, verdict, running=any(each.running for each in found))


async def _stop_or_terminate(attempt: CloudAttempt, op: str, place: Place) -> list[Found]:
    """Stop or terminate the attempt's machines in every region, and return those that were found.

    A launch may have been cut short before it could say which region it had got to.
    """
    call = partial(attempt.context.skypilot.call, list[Found], op, attempt=attempt.record.order.attempt)
    for pause in _PAUSES:
        with suppress(Unreachable):
            return await call(regions=attempt.record.regions)
        await asyncio.sleep(pause)
    return await call(regions=(place.region,))  # another region's outage must not keep it running


def _charged(record: Record, verdict: Outcome, running: bool) -> Outcome:
    """Date the outcome at the last moment that the machines are known to have run."""
    until = record.halted_at or (time.time() if running else record.heard_at)
    return replace(verdict, at=record.clamped(until))
