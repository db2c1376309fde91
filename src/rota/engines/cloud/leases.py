"""Keeps an attempt's machines from halting themselves, and finds out what became of one that is silent."""

import asyncio
import logging
import time
from contextlib import suppress

from rota.engines.cloud.machines import Machine
from rota.engines.cloud.orders import Reached, Trouble
from rota.engines.cloud.races import all_of
from rota.engines.cloud.rentals import TAKEN, Rental, ending
from rota.engines.cloud.skypilot import Declined
from rota.engines.protocol import Unreachable
from rota.model.runs import Cause, Outcome
from rota.supervisor.inbox import FENCE

log = logging.getLogger(__name__)

ASK_CLOUD_EVERY = 60
OVERSTAY = 7200  # for packing and sending results, once it should have ended

_RETRY, _RENEW_EVERY = 2.0, 15
_SILENCE = 600  # a large machine takes nearly this long to boot


def term(rental: Rental) -> float:
    """Time that is paid for goes on without the server."""
    now, record = time.time(), rental.record
    left = (record.started_at or now) + record.paid_for - now if record.paid_for else 0
    return rental.office.settings.backstop + max(left, 0)


async def tend(rental: Rental, overstay: float = OVERSTAY) -> Outcome:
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


async def renew(rental: Rental, seconds: float) -> bool:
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


async def ask_cloud(rental: Rental) -> bool:
    """Machines that have halted are started again, for their results. False if the cloud gives no answer."""
    if rental.gone:
        return True
    record = rental.record
    try:
        reached = await rental.office.skypilot.call(Reached, "reach", order=record.order, place=record.place)
    except Unreachable as error:
        trouble = error.failure.trouble if isinstance(error, Declined) else None
        no_room = trouble in (Trouble.CAPACITY, Trouble.QUOTA)
        evicted = no_room and record.order.spot  # Azure stops a spot machine that it takes, and goes on listing it
        if trouble is not Trouble.GONE and not evicted:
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


def _should_have_ended(rental: Rental) -> bool:
    record, status = rental.record, rental.status
    overtime = record.started_at and record.paid_for and time.time() > record.started_at + record.paid_for
    return bool(rental.stopping.is_set() or overtime or status.finishing or status.cause or record.halted_at)


async def _until_a_break(machines: list[Machine], seconds: float) -> None:
    links = [await machine.link() for machine in machines if machine.connected]
    if len(links) == len(machines):
        await asyncio.wait([link.ended for link in links], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    else:
        await asyncio.sleep(min(seconds, _RETRY))
