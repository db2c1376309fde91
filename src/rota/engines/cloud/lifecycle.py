"""Keeps an attempt's machines from halting themselves, and finds out what became of one that is silent.

Gives an attempt's machines back, and settles until when they are paid for. All of it may be repeated.

Gets an attempt its machines, and makes them ready for its job.

An attempt's machines are launched, watched, emptied of results and terminated, whatever happens on the way.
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
from rota.engines.cloud.watchdog import TO_LAUNCH
from rota.engines.cloud.watching import collect, failed_for_its_results, pass_on_stop, remarked, watch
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


def term(rental: CloudAttempt) -> float:
    """Time that is paid for goes on without the server."""
    now, record = time.time(), rental.record
    left = (record.started_at or now) + record.paid_for - now if record.paid_for else 0
    return rental.office.settings.backstop + max(left, 0)


async def tend(rental: CloudAttempt, overstay: float = OVERSTAY) -> Outcome:
    """Returns only if it must be given up."""
    heard_at = due_at = time.monotonic()
    asked_at, answered = -float(ASK_CLOUD_EVERY), False
    while True:
        now = time.monotonic()
        if await renew(rental, term(rental)):
            heard_at = now
        elif now - asked_at > ASK_CLOUD_EVERY:
            asked_at, answered = now, await ask_cloud(rental)
        due_at = due_at if _should_have_ended(rental) else now
        unleased = rental.stopping.is_set() or time.time() > rental.record.leased_until
        if now - due_at > overstay or (now - heard_at > _SILENCE and answered and unleased and not rental.gone):
            rental.save(keep=True)
            return ending(Cause.LOST, "Its machine stopped answering, or would not end its work.")
        await _until_a_break(rental.machines, min(rental.office.settings.backstop / 4, _RENEW_EVERY))


async def renew(rental: CloudAttempt, seconds: float) -> bool:
    """True if every machine took it."""

    async def offer(machine: Machine) -> bool:
        with suppress(Unreachable):
            await machine.lease(seconds)
            return True
        return False

    taken = await all_of(*map(offer, rental.machines))
    if taken and taken[0] and not rental.record.halted_at:
        rental.save(heard_at=time.time(), leased_until=time.time() + seconds)
    return bool(taken) and all(taken)


async def ask_cloud(rental: CloudAttempt) -> bool:
    """Machines that have halted are started again, for their results. False if the cloud gives no answer."""
    if rental.gone:
        return True
    record = rental.record
    try:
        reached = await rental.office.skypilot.call(Reached, "reach", order=record.order, place=record.place)
    except Unreachable as error:
        trouble = error.failure.trouble if isinstance(error, Declined) else None
        no_room = trouble in (ErrorKind.CAPACITY, ErrorKind.QUOTA)
        evicted = no_room and record.order.spot  # Azure stops a spot machine that it takes, and goes on listing it
        if trouble is not ErrorKind.GONE and not evicted:
            log.warning("The machines of attempt %s could not be reached again: %s", rental.attempt, error)
            return no_room
        rental.gone = True
        with suppress(Unreachable):  # the first may be left
            await rental.head.post(FENCE | {"why": TAKEN})
        return True
    if reached.had_halted and record.begun and not record.halted_at:
        rental.save(halted_at=record.within_its_life(record.heard_at))  # until the machine itself says when
    rental.move_to(reached.addresses)
    return True


def _should_have_ended(rental: CloudAttempt) -> bool:
    record, status = rental.record, rental.status
    overtime = record.started_at and record.paid_for and time.time() > record.started_at + record.paid_for
    return bool(rental.stopping.is_set() or overtime or status.finishing or status.cause or record.halted_at)


async def _until_a_break(machines: list[Machine], seconds: float) -> None:
    links = [await machine.link() for machine in machines if machine.connected]
    if len(links) == len(machines):
        await asyncio.wait([link.ended for link in links], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    else:
        await asyncio.sleep(min(seconds, _RETRY))


_PAUSES = (2, 10)


async def tear_down(rental: CloudAttempt, verdict: Outcome) -> Outcome:
    """What cannot be terminated now is left to its backstop and the sweep."""
    record, sweeper = rental.record, rental.office.sweeper
    with suppress(OSError):
        sweeper.expect_strays(keeping=record.order.attempt if record.keep else None)
    if not record.place:
        return replace(verdict, at=time.time())
    rental.say("Its machine is being given back.")
    try:
        found = await _give_back(rental, "stop" if record.keep else "terminate", record.place)
    except Unreachable as error:
        if record.keep:
            sweeper.stop_later(record.order.attempt)
        await renew(rental, 0)
        words = f"Its machine could not be given back: {error}. It halts itself, and Rota goes on trying."
        return _charged(rental.record, remarked(verdict, words), running=False)
    if record.keep and found:
        where = f"The machine tagged {ATTEMPT_TAG}={record.order.attempt} in {record.place.region}"
        verdict = remarked(verdict, f"{where} is stopped, and keeps its disk for {KEPT_DAYS} days. Tell an admin.")
    rental.save(billed=record.billed or bool(found))
    return _charged(rental.record, verdict, running=any(each.running for each in found))


async def _give_back(rental: CloudAttempt, op: str, place: Place) -> list[Found]:
    """In every region, since a launch may have been cut short before it could say where it had got to."""
    call = partial(rental.office.skypilot.call, list[Found], op, attempt=rental.record.order.attempt)
    for pause in _PAUSES:
        with suppress(Unreachable):
            return await call(regions=rental.record.regions)
        await asyncio.sleep(pause)
    return await call(regions=(place.region,))  # another region's outage must not keep it running


def _charged(record: Record, verdict: Outcome, running: bool) -> Outcome:
    """For as long as its machines are known to have run."""
    until = record.halted_at or (time.time() if running else record.heard_at)
    return replace(verdict, at=record.within_its_life(until))


_LAUNCH_RETRY = 0.5


async def start(rental: CloudAttempt, launch: Launch | None) -> Outcome | None:
    """Gives an outcome if its job cannot begin."""
    if not launch:
        return ending(Cause.REQUEUED, "The server restarted while its machine was being launched.")
    try:
        async with asyncio.timeout(TO_LAUNCH):
            return await first_of(_set_up(rental, launch), _until_stopped(rental))
    except TimeoutError:
        return ending(Cause.LAUNCH_FAILED, f"It was not ready within {format_duration(TO_LAUNCH)}. {rental.note}")
    except Rejected as refusal:
        return ending(Cause.LAUNCH_FAILED, str(refusal))
    except OSError as error:
        return ending(Cause.LAUNCH_FAILED, f"The server's disk failed it: {error.strerror}.")
    except Unreachable as error:
        if isinstance(error, Declined) and error.failure.clean:
            rental.save(place=None)
        return ending(Cause.LAUNCH_FAILED, f"It got no machine: {error}.")


async def _until_stopped(rental: CloudAttempt) -> Outcome | None:
    await rental.stopping.wait()
    return ending(Cause.STOPPED)


async def _set_up(rental: CloudAttempt, launch: Launch) -> Outcome | None:
    office, order, regions = rental.office, rental.record.order, rental.record.regions

    def on_try(place: Place) -> None:
        now = time.time()
        rental.save(place=place, tried_at=now, leased_until=now + max(TO_LAUNCH, office.settings.backstop))
        rental.say(f"Its {order.type} is being launched in {place.region}.")

    rental.say(f"Its {order.type} is being asked for.")
    office.sweeper.expect_strays()
    rental.move_to(await office.skypilot.call(list[Address], "launch", on_try, order=order, regions=regions))
    await office.skypilot.warm()
    ready = partial(_make_ready, rental, launch, secrets.token_hex(16))
    failures = await all_of(*(_insist(rental, partial(ready, rank)) for rank in range(order.count)))
    if not (failure := next(filter(None, failures), None)):
        rental.save(begun=True, surely=True)
    return failure


async def _make_ready(rental: CloudAttempt, launch: Launch, secret: str, rank: int) -> Outcome | None:
    """The first machine starts the job, so its supervisor is left until all the others are ready for steps."""
    machine, peers = rental.machines[rank], [each.private for each in rental.record.addresses]
    await machine.stage(launch, rank, peers, secret, rental.office.zipapp, rental.record.order.boot)
    await machine.lease(term(rental) + TO_LAUNCH)
    if rank:
        await machine.begin()
        while not (found := await mirrors.read_status(await machine.link(), REMOTE)):
            await machine.news(5)
        if found[0].cause:
            return ending(Cause.LAUNCH_FAILED, found[0].note[:1000])
    return None


async def _insist(rental: CloudAttempt, step: Callable[[], Awaitable[Outcome | None]]) -> Outcome | None:
    """Through the time that a new machine takes to boot."""
    asked_at = time.monotonic()
    while True:
        try:
            return await step()
        except Unreachable as error:
            rental.say(f"Its machine has yet to answer: {error}.")
        if time.monotonic() - asked_at > ASK_CLOUD_EVERY:
            asked_at = time.monotonic()
            await ask_cloud(rental)
        if rental.gone:
            return ending(Cause.LOST, TAKEN)
        await asyncio.sleep(_LAUNCH_RETRY)


_TRY_AGAIN_EVERY = 60


async def see_through(rental: CloudAttempt, launch: Launch | None) -> None:
    """There is no launch for one that an earlier server began."""
    try:
        rental.say("")
        verdict = rental.record.verdict or await _reach_verdict(rental, launch)
        rental.save(verdict=verdict)
        if rental.record.keep and not rental.stoppable:
            verdict = await _hold_on(rental, verdict)
        outcome = await tear_down(rental, verdict)
        rental.save(outcome=failed_for_its_results(outcome) if rental.record.keep else outcome)
    finally:
        await asyncio.gather(*(machine.close() for machine in rental.machines))


async def _reach_verdict(rental: CloudAttempt, launch: Launch | None) -> Outcome:
    try:
        if not rental.record.begun and (failure := await start(rental, launch)):
            return failure
        return await first_of(watch(rental), tend(rental), pass_on_stop(rental))
    except Exception as error:  # or its machines would run for ever
        log.exception("Attempt %s could not be seen through", rental.attempt)
        rental.save(keep=rental.record.begun)
        return ending(Cause.LOST, f"Rota met a fault of its own: {error!r:.200}.")


async def _hold_on(rental: CloudAttempt, verdict: Outcome) -> Outcome:
    """A machine that cannot be stopped has its results only while it runs, so it gets the pool's backstop more."""
    patience = rental.office.settings.backstop
    rental.save(held_until=(until := rental.record.held_until or time.time() + patience))
    try:
        await first_of(_try_again(rental, verdict, until), tend(rental, patience + OVERSTAY))
    except Exception:
        log.exception("The results of attempt %s could not be tried for again", rental.attempt)
    verdict = rental.record.verdict or verdict
    if rental.record.keep:
        lost = "Its machine could not be stopped and kept, so what was left there is lost."
        verdict = failed_for_its_results(remarked(verdict, lost))
    rental.save(verdict=verdict, keep=False)
    return verdict


async def _try_again(rental: CloudAttempt, verdict: Outcome, until: float) -> Outcome:
    while rental.record.keep and not rental.gone and (left := until - time.time()) > 0:
        rental.say(
            f"{verdict.unsent or verdict.remark or verdict.detail} The machine tagged {ATTEMPT_TAG}="
            f"{rental.record.order.attempt} cannot be stopped, so it runs for {format_duration(max(left, 1))} more "
            "while Rota tries again. Tell an admin."
        )
        await asyncio.sleep(min(left, rental.office.settings.backstop / 4, _TRY_AGAIN_EVERY))
        with suppress(Unreachable):
            if await rental.head.is_done():
                rental.save(verdict=(verdict := await collect(rental)))
    return verdict
