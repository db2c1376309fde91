"""An attempt's machines are launched, watched, emptied of results and terminated, whatever happens on the way."""

import asyncio
import logging
import time
from contextlib import suppress

from rota.engines.cloud.launching import start
from rota.engines.cloud.leases import OVERSTAY, tend
from rota.engines.cloud.orders import ATTEMPT_TAG
from rota.engines.cloud.races import first_of
from rota.engines.cloud.rentals import Rental, ending
from rota.engines.cloud.results import failed_for_its_results, remarked
from rota.engines.cloud.teardown import tear_down
from rota.engines.cloud.watching import collect, pass_on_stop, watch
from rota.engines.protocol import Launch, Unreachable
from rota.model.runs import Cause, Outcome
from rota.model.words import format_duration

log = logging.getLogger(__name__)

_TRY_AGAIN_EVERY = 60


async def see_through(rental: Rental, launch: Launch | None) -> None:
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


async def _reach_verdict(rental: Rental, launch: Launch | None) -> Outcome:
    try:
        if not rental.record.begun and (failure := await start(rental, launch)):
            return failure
        return await first_of(watch(rental), tend(rental), pass_on_stop(rental))
    except Exception as error:  # or its machines would run for ever
        log.exception("Attempt %s could not be seen through", rental.attempt)
        rental.save(keep=rental.record.begun)
        return ending(Cause.LOST, f"Rota met a fault of its own: {error!r:.200}.")


async def _hold_on(rental: Rental, verdict: Outcome) -> Outcome:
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


async def _try_again(rental: Rental, verdict: Outcome, until: float) -> Outcome:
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
