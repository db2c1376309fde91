"""The engine: a rental for each attempt, the price list, and the sweep.

pools/POOL/PROVIDER/owner       tags the pool's machines, so that several pools and servers can share an account
pools/POOL/PROVIDER/ATTEMPT/    the attempt's record and log
pools/POOL/PROVIDER/skypilot/   SkyPilot's home, with its catalog and the pool's SSH key
"""

import asyncio
import logging
import os
import re
import shutil
import socket
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from rota.engines import spooled, zipapp
from rota.engines.background import Background
from rota.engines.cloud.backstop import boot_command
from rota.engines.cloud.lifecycle import see_through
from rota.engines.cloud.orders import ATTEMPT_TAG, OWNER_TAG, Order
from rota.engines.cloud.owners import owner_tag, require_original
from rota.engines.cloud.prices import PriceList
from rota.engines.cloud.records import Record
from rota.engines.cloud.rentals import Rental
from rota.engines.cloud.settings import Settings, read_settings
from rota.engines.cloud.skypilot import SkyPilot
from rota.engines.cloud.spools import as_rented
from rota.engines.cloud.storage import CloudStorage
from rota.engines.cloud.sweeps import KEPT_DAYS, Sweeper
from rota.engines.logs import SpooledLogs
from rota.engines.passages import NO_ENTRANCE, Bridges
from rota.engines.protocol import Abilities, Launch, Message, Rejected, Report, Unreachable
from rota.model.checks import Check, Health
from rota.model.errors import Refused
from rota.model.nodes import Inventory, Share
from rota.model.offers import Offer
from rota.model.people import Account
from rota.model.pools import Pool
from rota.model.requests import Attachment
from rota.model.runs import AttemptId, Cause, Outcome
from rota.model.words import counted, listed
from rota.storage import quarantine
from rota.supervisor.spool import Spool

log = logging.getLogger(__name__)

_LOOK_AT_PRICES_EVERY = 3600


class CloudEngine(SpooledLogs):
    def __init__(self, home: Path, pool: Pool) -> None:
        self.home, self.settings, self._name = home, read_settings(pool), pool.name
        self.abilities = Abilities(
            places_work=True, rents=True, shared_paths=(), caution=self.settings.provider.caution
        )
        self.storage = CloudStorage(home)
        self._folder = home / "pools" / pool.name / self.settings.provider.name
        self._damaged: dict[AttemptId, Report] = {}  # on those whose records were set aside
        self._rentals: dict[AttemptId, Rental] = {}
        self._events: asyncio.Queue[Report | Inventory] = asyncio.Queue()
        self._bridges = Bridges()
        self._background = Background()
        self._in_charge = False

    async def open(self) -> None:
        folder = self._folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        self._owner = owner_tag(folder)
        self.skypilot = SkyPilot(self.home, folder / "skypilot", self.settings, self._owner)
        self.sweeper = Sweeper(folder, self.skypilot, self.settings.regions, self._owns)
        self._prices = PriceList(folder, self.skypilot, self.settings)
        self.key, self.zipapp = self.skypilot.key, zipapp.build(self.home)
        with suppress(Unreachable):
            self._take_charge()

    async def close(self) -> None:
        await self._bridges.close()
        await self._background.close()
        await self.skypilot.rest()

    async def vet(self) -> None:
        title, settings = self.settings.provider.title, self.settings
        if not shutil.which("ssh"):
            raise Rejected("The server reaches cloud machines with OpenSSH, and has no ssh on its PATH. Install it.")
        try:
            self._take_charge()
            known = {offer.region.lower() for offer in await self._prices.fetch()}
            if unknown := [region for region in settings.regions if region.lower() not in known]:
                raise Rejected(f"{title} has no region {unknown[0]}. Write it like {settings.provider.region}.")
            if not (self._prices.market and (offers := self._prices.market.offers)):
                raise Rejected(f"No machine of {title}'s in {listed(settings.regions)} is of those types.")
            await self.sweeper.sweep()
            order = order_for(AttemptId(0, 0), offers[0], 1, settings)
            await self.skypilot.call(object, "rehearse", order=order, region=offers[0].region)
        except Unreachable as error:
            raise Rejected(f"Pool {self._name} cannot be used: {error}.") from None

    @property
    def unsettled(self) -> bool:
        return self._in_charge and self.sweeper.unsettled

    def can_adjust(self, pool: Pool) -> bool:
        if (wanted := read_settings(pool)).provider != self.settings.provider:
            raise Refused(
                f"The provider of pool {self._name} is {self.settings.provider.name}, and cannot change.\n"
                "Add another pool, or remove this one first."
            )
        return replace(wanted, machines=self.settings.machines) == self.settings

    def adjust(self, pool: Pool) -> None:
        self.settings = read_settings(pool)
        self._prices = PriceList(self._folder, self.skypilot, self.settings)
        if self._prices.market:
            self._events.put_nowait(Inventory(market=self._prices.market))

    async def wind_up(self) -> None:
        try:
            self._take_charge()
            await self.sweeper.sweep()
            if unseen := next(iter(self.sweeper.unseen.items()), None):
                raise Unreachable(": ".join(unseen))
        except Unreachable as error:
            raise Rejected(f"It may still have machines, tagged {OWNER_TAG}={self._owner}: {error}.") from None
        if leaving := [each.record.order.attempt for each in self._rentals.values() if not each.record.outcome]:
            raise Rejected(f"The machines of {listed(leaving)} are still being given back. Try again soon.")
        if kept := self.sweeper.kept:
            raise Rejected(f"{_left_on('stopped', kept)} Take what is wanted, and terminate them.")

    async def login(self, account: Account) -> Sequence[str]:
        """Everyone's work goes in under the server's credentials, which a sweep tries."""
        self._take_charge()
        await self.sweeper.sweep()
        return ()

    async def drain(self, node: str, reason: str | None) -> None:
        """It lists no node."""

    async def inventory(self) -> Inventory:
        self._take_charge()
        if not self._prices.market:
            await self._prices.fetch()
        return Inventory(market=self._prices.market)

    async def attempts(self) -> Sequence[Report]:
        self._take_charge()
        while not self._events.empty():
            self._events.get_nowait()
        return [*(rental.report() for rental in self._rentals.values()), *self._damaged.values()]

    async def events(self) -> AsyncGenerator[Report | Inventory, None]:
        watching = asyncio.create_task(self._watch_prices())
        try:
            while True:
                yield await self._events.get()
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    async def start(self, launch: Launch) -> None:
        market, shape = (await self.inventory()).market, launch.grant.shape
        if launch.attempt in self._rentals:
            return
        if not (market and (offers := market.candidates(shape))):
            raise Rejected(f"Pool {self._name} no longer has a machine with {shape}. See `rota offers`.")
        launch = as_rented(replace(launch, shares=tuple(_shares(launch))), market.buckets)
        record = Record(
            order_for(launch.attempt, offers[0], shape.nodes, self.settings),
            tuple(offer.region for offer in offers),
            launch.shares,
            launch.account.uid,
            attached=launch.request.attachment is not Attachment.NONE,
            shipped=bool(launch.parcel),
            drains=not all(order.read_only for order in launch.buckets),
            paid_for=launch.request.time and launch.grant.time,
        )
        copy = self._copy(launch.attempt)
        try:
            shutil.rmtree(copy.path, ignore_errors=True)
            os.mkdir(copy.path)
            copy.write("log", b"")
            record.write(copy)
        except OSError as error:
            raise Unreachable(f"its record could not be saved: {error.strerror}") from error
        self._track(launch.attempt, record, launch)

    async def stop(self, attempt: AttemptId) -> None:
        self._take_charge()
        if rental := self._rentals.get(attempt):
            rental.stopping.set()
        else:
            self.tell(Report(attempt, outcome=Outcome(Cause.STOPPED, time.time())))

    async def send(self, attempt: AttemptId, message: Message) -> None:
        if (rental := self._rentals.get(attempt)) and rental.at_work:
            await rental.send(message)

    async def enter(self, attempt: AttemptId) -> socket.socket:
        if not ((rental := self._rentals.get(attempt)) and rental.at_work):
            raise Rejected(NO_ENTRANCE)
        return await rental.enter(self._bridges)

    async def release(self, attempt: AttemptId) -> None:
        self._damaged.pop(attempt, None)
        if not ((rental := self._rentals.get(attempt)) and rental.record.outcome):
            return
        spooled.release(self.home, attempt, self._copy(attempt))
        del self._rentals[attempt]
        if not self._rentals:
            await self.skypilot.rest()

    async def checks(self) -> Sequence[Check]:
        return list(self._checks(f"Pool {self._name}"))

    def tell(self, report: Report) -> None:
        self._events.put_nowait(report)

    def _checks(self, name: str) -> Iterator[Check]:
        settings, way_in = self.settings, f"log in with the key {self.key}"
        self._take_charge()
        if trouble := self.sweeper.trouble:
            detail = f"Stray machines cannot be looked for: {trouble}."
            yield Check(name, Health.ERROR, detail, f"`rota pool login {self._name}` tries again.")
        else:
            where = f"{settings.provider.title} in {listed(settings.regions)}"
            yield Check(name, Health.OK, f"It may rent {counted(settings.machines, 'machine')} from {where}.")
        for region, why in self.sweeper.unseen.items():
            detail = f"Stray machines cannot be looked for in its former region: {why}."
            mend = f"Look in {region} for any that are tagged {OWNER_TAG}={self._owner}."
            yield Check(f"{name} {region}", Health.WARNING, detail, mend)
        if kept := self.sweeper.kept:
            yield Check(f"{name} results", Health.WARNING, _left_on("stopped", kept), f"Start one, and {way_in}.")
        for record in (each.record for each in self._rentals.values() if each.record.held_until and each.record.keep):
            head, detail = record.addresses[0], _left_on("running", [record.order.attempt])
            mend = f"They will soon be terminated, so {way_in}, as {head.user}@{head.host}, port {head.port}."
            yield Check(f"{name} results", Health.ERROR, detail, mend)

    def _take_charge(self) -> None:
        """Of the machines that earlier servers left. Raises Unreachable while they may be another server's."""
        if self._in_charge:
            return
        require_original(self._folder)
        self._in_charge = True
        for path in list(self._folder.glob("[0-9]*.[0-9]*")):
            if not (re.fullmatch(r"[0-9]+\.[0-9]+", path.name) and path.is_dir()):
                with suppress(OSError):
                    quarantine.move(self.home, path, f"pool-{self._name}-{path.name}")
                continue
            attempt = AttemptId(*map(int, path.name.split(".")))
            try:
                self._track(attempt, Record.read(self._copy(attempt)), None)
            except FileNotFoundError:  # an earlier server died while it made this, and before any machine
                shutil.rmtree(path, ignore_errors=True)
            except (OSError, ValueError) as error:
                log.error("The record of attempt %s is damaged, so its machines are kept, stopped: %s", attempt, error)
                self.sweeper.stop_later(_tag_of(attempt))
                detail = f"Its record on the server was damaged. Its machine's disk is kept for {KEPT_DAYS} days."
                self._damaged[attempt] = Report(attempt, outcome=Outcome(Cause.UNKNOWN, time.time(), detail=detail))
                with suppress(OSError):
                    Record.set_aside(self._copy(attempt))
                    spooled.put_away(self._copy(attempt), spooled.archived(self.home, attempt))
        self._background.start(self.sweeper.run())

    def _owns(self, attempt: str) -> bool:
        return any(each.record.order.attempt == attempt and not each.record.outcome for each in self._rentals.values())

    def _copy(self, attempt: AttemptId) -> Spool:
        return Spool(str(self._folder / str(attempt)))

    def _logs(self, attempt: AttemptId) -> Spool:
        return self._copy(attempt) if attempt in self._rentals else spooled.archived(self.home, attempt)

    def _growth(self, attempt: AttemptId) -> AsyncGenerator[None, None] | None:
        return rental.changes() if (rental := self._rentals.get(attempt)) else None

    def _track(self, attempt: AttemptId, record: Record, launch: Launch | None) -> None:
        rental = self._rentals[attempt] = Rental(self, attempt, self._copy(attempt), record)
        if not record.outcome:
            self._background.start(see_through(rental, launch))

    async def _watch_prices(self) -> None:
        while True:
            try:
                if self._prices.is_stale:
                    await self._prices.fetch()
                    self._events.put_nowait(await self.inventory())
            except Unreachable as error:
                log.warning("Pool %s keeps its old prices: %s", self._name, error)
            await asyncio.sleep(_LOOK_AT_PRICES_EVERY)


def order_for(attempt: AttemptId, offer: Offer, count: int, settings: Settings) -> Order:
    return Order(
        _tag_of(attempt),
        offer.type,
        {offer.gpus.model: offer.gpus.count} if offer.gpus.model else {},
        offer.spot,
        count,
        settings.disk,
        settings.machine_image,
        list(settings.ssh_from) if settings.provider.virtual else [],
        boot_command(settings),
    )


def _tag_of(attempt: AttemptId) -> str:
    return f"{attempt.run}-{attempt.number}"


def _left_on(state: str, attempts: Sequence[str]) -> str:
    return f"Results are left on the {state} machines whose {ATTEMPT_TAG} tag is {listed(attempts)}."


def _shares(launch: Launch) -> Iterator[Share]:
    shape = launch.grant.shape
    for node in (f"rota-{launch.attempt.run}-{rank}" for rank in range(shape.nodes)):
        slots = tuple(f"{node}-gpu{number}" for number in range(shape.gpus.count))
        yield Share(node, shape.millicpus, shape.memory, slots, Fraction(len(slots)))


make = CloudEngine
