"""Gets an attempt its machines, and makes them ready for its job."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial

from rota.engines import mirrors
from rota.engines.cloud.backstop import TO_LAUNCH
from rota.engines.cloud.leases import ASK_CLOUD_EVERY, ask_cloud, term
from rota.engines.cloud.machines import REMOTE
from rota.engines.cloud.orders import Address, Place
from rota.engines.cloud.races import all_of, first_of
from rota.engines.cloud.rentals import TAKEN, Rental, ending
from rota.engines.cloud.skypilot import Declined
from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.model.runs import Cause, Outcome
from rota.model.words import format_duration

_RETRY = 0.5


async def start(rental: Rental, launch: Launch | None) -> Outcome | None:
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


async def _until_stopped(rental: Rental) -> Outcome | None:
    await rental.stopping.wait()
    return ending(Cause.STOPPED)


async def _set_up(rental: Rental, launch: Launch) -> Outcome | None:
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


async def _make_ready(rental: Rental, launch: Launch, secret: str, rank: int) -> Outcome | None:
    """The first machine starts the job, so its supervisor is left until all the others are ready for steps."""
    machine, peers = rental.machines[rank], [each.private for each in rental.record.addresses]
    await machine.furnish(launch, rank, peers, secret, rental.office.zipapp, rental.record.order.boot)
    await machine.lease(term(rental) + TO_LAUNCH)
    if rank:
        await machine.begin()
        while not (found := await mirrors.read_status(await machine.link(), REMOTE)):
            await machine.news(5)
        if found[0].cause:
            return ending(Cause.LAUNCH_FAILED, found[0].note[:1000])
    return None


async def _insist(rental: Rental, step: Callable[[], Awaitable[Outcome | None]]) -> Outcome | None:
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
        await asyncio.sleep(_RETRY)
