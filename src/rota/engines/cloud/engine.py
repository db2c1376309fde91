"""The engine: a rental for each attempt, the price list, and the sweep.

pools/POOL/PROVIDER/owner       tags the pool's machines, so that several pools and servers can share an account
pools/POOL/PROVIDER/ATTEMPT/    the attempt's record and log
pools/POOL/PROVIDER/skypilot/   SkyPilot's home, with its catalog and the pool's SSH key
"""

import asyncio
import logging
import os
import secrets
import shutil
import socket
import time
from collections.abc import AsyncGenerator, Coroutine, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from rota.engines import spooled, zipapp
from rota.engines.cloud.backstop import boot_command
from rota.engines.cloud.orders import ATTEMPT_TAG, Order
from rota.engines.cloud.prices import PriceList
from rota.engines.cloud.records import Record
from rota.engines.cloud.rentals import Rental
from rota.engines.cloud.settings import Settings, read_settings
from rota.engines.cloud.skypilot import SkyPilot
from rota.engines.cloud.spools import as_rented
from rota.engines.cloud.storage import CloudStorage
from rota.engines.cloud.sweeps import Sweeper
from rota.engines.passages import NO_ENTRANCE, Bridges
from rota.engines.protocol import Abilities, Chunk, Launch, Message, Rejected, Report, Unreachable
from rota.model.checks import Check, Health
from rota.model.nodes import Inventory, Share
from rota.model.offers import Offer
from rota.model.people import Account
from rota.model.pools import Pool
from rota.model.requests import Attachment
from rota.model.runs import AttemptId, Cause, Outcome
from rota.model.words import counted, listed
from rota.supervisor.spool import Spool

log = logging.getLogger(__name__)

_LOOK_AT_PRICES_EVERY = 3600


class CloudEngine:
    abilities = Abilities(places_work=True, rents=True, shared_paths=())

    def __init__(self, home: Path, pool: Pool) -> None:
        self.home, self.settings, self._name = home, read_settings(pool), pool.name
        self.storage = CloudStorage(home)
        self._folder = home / "pools" / pool.name / self.settings.provider.name
        self._rentals: dict[AttemptId, Rental] = {}
        self._events: asyncio.Queue[Report | Inventory] = asyncio.Queue()
        self._bridges = Bridges()
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        folder = self._folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if not (folder / "owner").exists():
            Spool(str(folder)).swap("owner", secrets.token_hex(4).encode(), sync=True)
        self.skypilot = SkyPilot(self.home, folder / "skypilot", self.settings, (folder / "owner").read_text())
        self.sweeper = Sweeper(folder, self.skypilot, self.settings.regions, self._owns)
        self._prices = PriceList(folder, self.skypilot, self.settings)
        self.key, self.zipapp = self.skypilot.key, zipapp.build(self.home)
        for path in folder.glob("[0-9]*.[0-9]*"):
            try:
                record = Record.read(Spool(str(path)))
            except (OSError, ValueError):  # an earlier server died while it made this, and before any machine
                shutil.rmtree(path, ignore_errors=True)
            else:
                self._track(AttemptId(*map(int, path.name.split("."))), record, None)
        self._spawn(self.sweeper.run())

    async def close(self) -> None:
        await self._bridges.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.skypilot.rest()

    async def vet(self) -> None:
        title, settings = self.settings.provider.title, self.settings
        if not shutil.which("ssh"):
            raise Rejected("The server reaches cloud machines with OpenSSH, and has no ssh on its PATH. Install it.")
        try:
            await self.sweeper.sweep()
            known = {offer.region.lower() for offer in await self._prices.fetch()}
            if unknown := [region for region in settings.regions if region.lower() not in known]:
                raise Rejected(f"{title} has no region {unknown[0]}. Write it like {settings.provider.region}.")
            if not (self._prices.market and (offers := self._prices.market.offers)):
                raise Rejected(f"No machine of {title}'s in {listed(settings.regions)} is of those types.")
            order = order_for(AttemptId(0, 0), offers[0], 1, settings)
            await self.skypilot.call(object, "rehearse", order=order, region=offers[0].region)
        except Unreachable as error:
            raise Rejected(f"Pool {self._name} cannot be used: {error}.") from None

    async def login(self, account: Account) -> Sequence[str]:
        """Everyone's work goes in under the server's credentials, which a sweep tries."""
        await self.sweeper.sweep()
        return ()

    async def drain(self, node: str, reason: str | None) -> None:
        """It lists no node."""

    async def inventory(self) -> Inventory:
        if not self._prices.market:
            await self._prices.fetch()
        return Inventory(market=self._prices.market)

    async def attempts(self) -> Sequence[Report]:
        while not self._events.empty():
            self._events.get_nowait()
        return [rental.report() for rental in self._rentals.values()]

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
        if rental := self._rentals.get(attempt):
            rental.stop()
        else:
            self.tell(Report(attempt, outcome=Outcome(Cause.STOPPED, time.time())))

    async def send(self, attempt: AttemptId, message: Message) -> None:
        if (rental := self._rentals.get(attempt)) and rental.at_work:
            await rental.send(message)

    async def enter(self, attempt: AttemptId) -> socket.socket:
        if not ((rental := self._rentals.get(attempt)) and rental.at_work):
            raise Rejected(NO_ENTRANCE)
        return await rental.enter(self._bridges)

    async def output(self, attempt: AttemptId, offset: int, follow: bool) -> AsyncGenerator[Chunk, None]:
        rental = self._rentals.get(attempt) if follow else None
        changes = rental.changes() if rental else None
        async with aclosing(spooled.read_log(self._logs(attempt), offset, changes)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def output_size(self, attempt: AttemptId) -> int:
        return spooled.output_size(self._logs(attempt))

    async def metrics(self, attempt: AttemptId) -> bytes:
        return await spooled.metrics(self._logs(attempt))

    async def release(self, attempt: AttemptId) -> None:
        if not ((rental := self._rentals.get(attempt)) and rental.record.outcome):
            return
        try:
            spooled.put_away(self._copy(attempt), spooled.archived(self.home, attempt))
        except OSError as error:
            raise Unreachable(f"its log could not be put away: {error.strerror}") from error
        del self._rentals[attempt]
        if not self._rentals:
            await self.skypilot.rest()

    async def checks(self) -> Sequence[Check]:
        return list(self._checks(f"Pool {self._name}"))

    def tell(self, report: Report) -> None:
        self._events.put_nowait(report)

    def _checks(self, name: str) -> Iterator[Check]:
        settings = self.settings
        if trouble := self.sweeper.trouble:
            detail = f"Stray machines cannot be looked for: {trouble}."
            yield Check(name, Health.ERROR, detail, f"`rota pool login {self._name}` tries again.")
        else:
            where = f"{settings.provider.title} in {listed(settings.regions)}"
            yield Check(name, Health.OK, f"It may rent {counted(settings.machines, 'machine')} from {where}.")
        if kept := self.sweeper.kept:
            detail = f"Results are left on the stopped machines whose {ATTEMPT_TAG} tag is {listed(kept)}."
            yield Check(f"{name} results", Health.WARNING, detail, f"Start one, and log in with the key {self.key}.")

    def _owns(self, attempt: str) -> bool:
        return any(each.record.order.attempt == attempt and not each.record.outcome for each in self._rentals.values())

    def _copy(self, attempt: AttemptId) -> Spool:
        return Spool(str(self._folder / str(attempt)))

    def _logs(self, attempt: AttemptId) -> Spool:
        return self._copy(attempt) if attempt in self._rentals else spooled.archived(self.home, attempt)

    def _track(self, attempt: AttemptId, record: Record, launch: Launch | None) -> None:
        rental = self._rentals[attempt] = Rental(self, attempt, self._copy(attempt), record)
        if not record.outcome:
            self._spawn(rental.run(launch))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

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
        f"{attempt.run}-{attempt.number}",
        offer.type,
        {offer.gpus.model: offer.gpus.count} if offer.gpus.model else {},
        offer.spot,
        count,
        settings.disk,
        settings.machine_image,
        list(settings.ssh_from) if settings.provider.virtual else [],
        boot_command(settings),
    )


def _shares(launch: Launch) -> Iterator[Share]:
    shape = launch.grant.shape
    for node in (f"rota-{launch.attempt.run}-{rank}" for rank in range(shape.nodes)):
        slots = tuple(f"{node}-gpu{number}" for number in range(shape.gpus.count))
        yield Share(node, shape.millicpus, shape.memory, slots, Fraction(len(slots)))


make = CloudEngine
