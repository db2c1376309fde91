"""One attempt's machines: launched, watched, emptied of results, and terminated, whatever happens on the way."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rota.engines import dialling, mirrors, spooled
from rota.engines.cloud.backstop import TO_LAUNCH
from rota.engines.cloud.machines import REMOTE, Machine
from rota.engines.cloud.orders import Address, Found, Place, Reached, Trouble
from rota.engines.cloud.races import all_of, first_of
from rota.engines.cloud.records import Record
from rota.engines.cloud.results import bring_home, remarked
from rota.engines.cloud.settings import Settings
from rota.engines.cloud.skypilot import Declined, SkyPilot
from rota.engines.cloud.sweeps import KEPT_DAYS, Sweeper
from rota.engines.passages import Bridges
from rota.engines.protocol import Input, Launch, Message, Rejected, Report, TimeLimit, Unreachable
from rota.model.runs import AttemptId, Cause, Outcome
from rota.model.words import format_duration
from rota.supervisor.inbox import FENCE
from rota.supervisor.rented import HALTED
from rota.supervisor.spool import Spool, Status

log = logging.getLogger(__name__)

_STOP = {"op": "stop"}
_TAKEN = "The cloud took its machine away."
_RETRY, _RENEW_EVERY, _ASK_CLOUD_EVERY = 0.5, 15, 60
_SILENCE = 600  # a large machine takes nearly this long to boot
_OVERSTAY = 7200  # for packing and sending results, once it should have ended
_TEARDOWN_PAUSES = (2, 10)


class Office(Protocol):
    """What all of a pool's rentals share."""

    home: Path
    settings: Settings
    skypilot: SkyPilot
    sweeper: Sweeper
    key: Path
    zipapp: Path

    def tell(self, report: Report) -> None: ...


class Rental:
    def __init__(self, office: Office, attempt: AttemptId, copy: Spool, record: Record) -> None:
        self._office, self.attempt, self.record = office, attempt, record
        self.mirror = mirrors.Mirror(copy, record.attached)
        self._machines = [self._machine(*each) for each in enumerate(record.addresses)]
        self._status, self._note = Status(), ""
        self._stopping, self._changed = asyncio.Event(), asyncio.Event()  # the second is replaced at each change
        self._gone = False  # some of its machines are
        self._directions: dialling.Directions | None = None
        self._told: Report | None = None

    def report(self) -> Report:
        """It is never finishing, since it pays for its machines until they are gone."""
        record, own = self.record, spooled.report_of(self.attempt, self._status)
        return replace(
            own,
            started_at=record.started_at,
            outcome=record.outcome,
            finishing=None,
            shares=record.shares if record.billed else (),
            note=self._note or own.note[:1000],
            rate=record.rate,
            billed_from=record.tried_at if record.billed else None,
        )

    async def changes(self) -> AsyncGenerator[None, None]:
        """Now, and whenever its log may have grown, until it is over."""
        while not self.record.outcome:
            changed = self._changed
            yield
            await changed.wait()

    @property
    def at_work(self) -> bool:
        return bool(self.record.started_at and not self.record.verdict)

    def stop(self) -> None:
        self._stopping.set()

    async def send(self, message: Message) -> None:
        head = self._machines[0]
        if isinstance(message, TimeLimit):
            self._save(paid_for=message.seconds)
        posted = await head.post(spooled.request_for(message))
        # Its sender must wait until the work has room for more.
        while isinstance(message, Input) and self.at_work and not await mirrors.is_taken(await head.link(), posted, 1):
            pass

    async def enter(self, bridges: Bridges) -> socket.socket:
        link = await self._machines[0].link()
        self._directions = self._directions or await dialling.directions_to(link, REMOTE)
        return await dialling.passage(link, replace(self._directions, host="127.0.0.1"), bridges)

    async def run(self, launch: Launch | None) -> None:
        """There is no launch for one that an earlier server began."""
        try:
            self._update()
            verdict = self.record.verdict or await self._reach_verdict(launch)
            self._save(verdict=verdict)
            self._save(outcome=await self._tear_down(verdict))
        finally:
            await asyncio.gather(*(machine.close() for machine in self._machines))

    async def _reach_verdict(self, launch: Launch | None) -> Outcome:
        try:
            if not self.record.begun and (failure := await self._start(launch)):
                return failure
            return await first_of(self._watch(), self._tend(), self._pass_on_stop())
        except Exception as error:  # or its machines would run for ever
            log.exception("Attempt %s could not be seen through", self.attempt)
            self._save(keep=self.record.begun)
            return _now(Cause.LOST, f"Rota met a fault of its own: {error!r:.200}.")

    async def _start(self, launch: Launch | None) -> Outcome | None:
        if not launch:
            return _now(Cause.REQUEUED, "The server restarted while its machine was being launched.")
        try:
            async with asyncio.timeout(TO_LAUNCH):
                return await first_of(self._set_up(launch), self._until_stopped())
        except TimeoutError:
            return _now(Cause.LAUNCH_FAILED, f"It was not ready within {format_duration(TO_LAUNCH)}. {self._note}")
        except Rejected as refusal:
            return _now(Cause.LAUNCH_FAILED, str(refusal))
        except OSError as error:
            return _now(Cause.LAUNCH_FAILED, f"The server's disk failed it: {error.strerror}.")
        except Unreachable as error:
            if isinstance(error, Declined) and error.failure.clean:
                self._save(place=None)
            return _now(Cause.LAUNCH_FAILED, f"It got no machine: {error}.")

    async def _until_stopped(self) -> Outcome | None:
        await self._stopping.wait()
        return _now(Cause.STOPPED)

    async def _set_up(self, launch: Launch) -> Outcome | None:
        office, order = self._office, self.record.order
        self._update(f"A {order.type} is being asked for.")
        office.sweeper.expect_strays()
        addresses = await office.skypilot.call(
            list[Address], "launch", self._on_try, order=order, regions=self.record.regions
        )
        self._move_to(addresses)
        await office.skypilot.warm()
        ready = partial(self._make_ready, launch, secrets.token_hex(16))
        failures = await all_of(*(self._insist(partial(ready, rank)) for rank in range(order.count)))
        if not (failure := next(filter(None, failures), None)):
            self._save(begun=True, surely=True)
        return failure

    def _on_try(self, place: Place) -> None:
        now = time.time()
        self._save(place=place, tried_at=now, leased_until=now + max(TO_LAUNCH, self._office.settings.backstop))
        self._update(f"A {self.record.order.type} is being launched in {place.region}.")

    async def _make_ready(self, launch: Launch, secret: str, rank: int) -> Outcome | None:
        """The first machine starts the job, so its supervisor is left until all the others are ready for steps."""
        machine, peers = self._machines[rank], [each.private for each in self.record.addresses]
        await machine.furnish(launch, rank, peers, secret, self._office.zipapp, self.record.order.boot)
        await machine.lease(self._lease() + TO_LAUNCH)
        if rank:
            await machine.begin()
            while not (found := await mirrors.read_status(await machine.link(), REMOTE)):
                await machine.news(5)
            if found[0].cause:
                return _now(Cause.LAUNCH_FAILED, found[0].note[:1000])
        return None

    async def _insist(self, step: Callable[[], Awaitable[Outcome | None]]) -> Outcome | None:
        """Through the time that a new machine takes to boot."""
        asked_at = time.monotonic()
        while True:
            try:
                return await step()
            except Unreachable as error:
                self._update(f"Its machine has yet to answer: {error}.")
            if time.monotonic() - asked_at > _ASK_CLOUD_EVERY:
                asked_at = time.monotonic()
                await self._ask_cloud()
            if self._gone:
                return _now(Cause.LOST, _TAKEN)
            await asyncio.sleep(_RETRY)

    async def _watch(self) -> Outcome:
        """Until its results are home, or out of reach for good."""
        while True:
            try:
                return await self._follow(self._machines[0])
            except Unreachable as error:
                if self._gone:
                    return _now(Cause.LOST, _TAKEN)
                self._update(f"Its machine does not answer: {error}.")
            await asyncio.sleep(4 * _RETRY)

    async def _follow(self, head: Machine) -> Outcome:
        await head.begin()
        link = await head.link()
        while not await head.is_done():
            await self._catch_up(head)
            await head.news(_RENEW_EVERY)
        await self._catch_up(head)
        if (latest := self.record.halted_at) and (halted := await link.read(HALTED, most=0)):
            self._save(halted_at=min(max(halted.changed_at, self.record.heard_at), latest))
        own = spooled.report_of(self.attempt, self._status).outcome or _now(Cause.LOST, "It left no status.")
        own = replace(own, detail=own.detail[:1000].encode(errors="replace").decode())
        self._update("Its results are being brought back.")
        outcome, safe = await bring_home(self._office.home, self.attempt, self.record, link, self.mirror, own)
        if self.record.drains and not (own.drained and all(await all_of(*map(self._drain, self._machines[1:])))):
            outcome, safe = replace(outcome, unsent="Its writes did not all reach its buckets."), False
        self._save(keep=not safe)
        return outcome

    async def _catch_up(self, head: Machine) -> None:
        """The log is copied as it grows, since a spot machine can go at any moment."""
        if found := await mirrors.read_status(link := await head.link(), REMOTE):
            self._status = found[0]
            if not self.record.started_at:
                self._save(started_at=self._within_its_life(self._status.started_at or 0))
        with suppress(OSError):  # it is tried again at the end
            await self.mirror.pull_log(link, REMOTE)
        await self.mirror.pull_metrics(link, REMOTE)
        self._update("")

    async def _drain(self, other: Machine) -> bool:
        """False if it is gone, or has writes that its buckets have not."""
        if self._gone and not other.connected:
            return True  # they went with it, and the attempt is lost anyway
        await other.post(_STOP)
        await other.begin()
        while not await other.is_done():
            await other.news(_RENEW_EVERY)
        found = await mirrors.read_status(await other.link(), REMOTE)
        return not (found and found[0].unsent_in)

    async def _pass_on_stop(self) -> Outcome:
        await self._stopping.wait()
        while True:
            try:
                await self._machines[0].post(_STOP)
                return await asyncio.Future()
            except Unreachable:
                await asyncio.sleep(4 * _RETRY)

    async def _tend(self) -> Outcome:
        """Renews the leases, and asks the cloud about a machine that is silent. Returns if it must be given up."""
        heard_at = due_at = time.monotonic()
        asked_at, answered = -float(_ASK_CLOUD_EVERY), False
        while True:
            now = time.monotonic()
            if await self._renew():
                heard_at = now
            elif now - asked_at > _ASK_CLOUD_EVERY:
                asked_at, answered = now, await self._ask_cloud()
            due_at = due_at if self._is_due() else now
            unleased = self._stopping.is_set() or time.time() > self.record.leased_until
            if now - due_at > _OVERSTAY or (now - heard_at > _SILENCE and answered and unleased and not self._gone):
                self._save(keep=True)
                return _now(Cause.LOST, "Its machine stopped answering, or would not end its work.")
            await self._until_a_break(min(self._office.settings.backstop / 4, _RENEW_EVERY))

    def _is_due(self) -> bool:
        """To have ended."""
        started_at, paid_for = self.record.started_at, self.record.paid_for
        overtime = started_at and paid_for and time.time() > started_at + paid_for
        over = self._status.finishing or self._status.cause or self.record.halted_at
        return bool(self._stopping.is_set() or overtime or over)

    async def _until_a_break(self, seconds: float) -> None:
        links = [await machine.link() for machine in self._machines if machine.connected]
        if len(links) == len(self._machines):
            await asyncio.wait([link.ended for link in links], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(min(seconds, 4 * _RETRY))

    def _lease(self) -> float:
        """Time that is paid for goes on without the server."""
        now, record = time.time(), self.record
        left = (record.started_at or now) + record.paid_for - now if record.paid_for else 0
        return self._office.settings.backstop + max(left, 0)

    async def _renew(self, seconds: float | None = None) -> bool:
        """True if every machine took it."""

        async def renew(machine: Machine) -> bool:
            with suppress(Unreachable):
                await machine.lease(lease)
                return True
            return False

        lease = self._lease() if seconds is None else seconds
        taken = await all_of(*map(renew, self._machines))
        if taken and taken[0] and not self.record.halted_at:
            self._save(heard_at=time.time(), leased_until=time.time() + lease)
        return bool(taken) and all(taken)

    async def _ask_cloud(self) -> bool:
        """Machines that have halted are started again, for their results. False if the cloud gives no answer."""
        if self._gone:
            return True
        record, asked_at = self.record, time.time()
        try:
            reached = await self._office.skypilot.call(Reached, "reach", order=record.order, place=record.place)
        except Unreachable as error:
            trouble = error.failure.trouble if isinstance(error, Declined) else None
            no_room = trouble in (Trouble.CAPACITY, Trouble.QUOTA)
            evicted = no_room and record.order.spot  # Azure stops a spot machine that it takes, and goes on listing it
            if trouble is not Trouble.GONE and not evicted:
                log.warning("The machines of attempt %s could not be reached again: %s", self.attempt, error)
                return no_room
            self._gone = True
            with suppress(Unreachable):  # the first may be left
                await self._machines[0].post(FENCE | {"why": _TAKEN})
            return True
        if reached.had_halted and record.begun and not record.halted_at:
            self._save(halted_at=min(asked_at, record.leased_until))
        self._move_to(reached.addresses)
        return True

    def _move_to(self, addresses: list[Address]) -> None:
        """A machine that is started again has a new public address, and keeps its private one."""
        if self._machines:
            moved = {each.private: each for each in addresses}
            for machine in self._machines:
                machine.address = moved.get(machine.address.private, machine.address)
        else:
            self._machines = [self._machine(*each) for each in enumerate(addresses)]
        self._save(addresses=tuple(machine.address for machine in self._machines), billed=True)

    def _machine(self, rank: int, address: Address) -> Machine:
        return Machine(self.record.shares[rank].node, address, self._office.key, self.mirror.copy)

    async def _tear_down(self, verdict: Outcome) -> Outcome:
        """What cannot be terminated now is left to its backstop and the sweep."""
        record, office = self.record, self._office
        keep = record.keep and record.begun and office.settings.provider.virtual and not record.order.spot
        with suppress(OSError):
            office.sweeper.expect_strays(keeping=record.order.attempt if keep else None)
        if not record.place:
            return replace(verdict, at=time.time())
        self._update("Its machine is being given back.")
        try:
            found = await self._give_back("stop" if keep else "terminate", record.place)
        except Unreachable as error:
            if keep:
                office.sweeper.stop_later(record.order.attempt)
            await self._renew(0)
            words = f"Its machine could not be given back: {error}. It halts itself, and Rota goes on trying."
            return self._charged(remarked(verdict, words), running=False)
        if keep:
            where = f"The machine tagged rota-attempt={record.order.attempt} in {record.place.region}"
            verdict = remarked(verdict, f"{where} is stopped, and keeps its disk for {KEPT_DAYS} days. Tell an admin.")
        elif len(found) < record.order.count and verdict.cause is Cause.EXITED and verdict.exit_code:
            verdict = replace(verdict, cause=Cause.LOST, detail=_TAKEN) if record.order.count > 1 else verdict
        self._save(billed=record.billed or bool(found))
        return self._charged(verdict, running=any(each.running for each in found))

    async def _give_back(self, op: str, place: Place) -> list[Found]:
        """In every region, since a launch may have been cut short before it could say where it had got to."""
        call = partial(self._office.skypilot.call, list[Found], op, attempt=self.record.order.attempt)
        for pause in _TEARDOWN_PAUSES:
            with suppress(Unreachable):
                return await call(regions=self.record.regions)
            await asyncio.sleep(pause)
        return await call(regions=(place.region,))  # another region's outage must not keep it running

    def _charged(self, verdict: Outcome, running: bool) -> Outcome:
        """Until its machines stopped running, as far as that is known."""
        until = self.record.halted_at or (time.time() if running else self.record.leased_until)
        return replace(verdict, at=self._within_its_life(until))

    def _within_its_life(self, moment: float) -> float:
        """A machine's clock is its owner's to set."""
        return max(self.record.started_at or self.record.tried_at, min(moment, time.time()))

    def _save(self, surely: bool = False, **changes: Any) -> None:
        """A full disk must not keep a machine from being terminated."""
        record = replace(self.record, **changes)
        with suppress(*[] if surely else [OSError]):
            record.write(self.mirror.copy)
        self.record = record
        self._update()

    def _update(self, note: str | None = None) -> None:
        self._note = self._note if note is None else note
        self._changed.set()
        self._changed = asyncio.Event()
        if self._told != (report := self.report()):
            self._told = report
            self._office.tell(report)


def _now(cause: Cause, detail: str = "") -> Outcome:
    return Outcome(cause, time.time(), detail=detail)
