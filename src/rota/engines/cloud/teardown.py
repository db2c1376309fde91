"""Gives an attempt's machines back, and settles until when they are paid for. All of it may be repeated."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rota.engines.cloud.leases import renew
from rota.engines.cloud.orders import ATTEMPT_TAG, Found, Place
from rota.engines.cloud.records import Record
from rota.engines.cloud.rentals import Rental
from rota.engines.cloud.results import remarked
from rota.engines.cloud.sweeps import KEPT_DAYS
from rota.engines.protocol import Unreachable
from rota.model.runs import Outcome

_PAUSES = (2, 10)


async def tear_down(rental: Rental, verdict: Outcome) -> Outcome:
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


async def _give_back(rental: Rental, op: str, place: Place) -> list[Found]:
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
