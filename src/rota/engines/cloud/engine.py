"""The cloud engine: its attempts, its storage, its price list, and the sweep for stray machines.

pools/POOL/PROVIDER/owner       tags the pool's machines, so that several pools and servers can share an account
pools/POOL/PROVIDER/ATTEMPT/    the attempt's record and log
pools/POOL/PROVIDER/skypilot/   SkyPilot's home, with its catalog and the pool's SSH key
"""

import asyncio
import logging
import re
import shutil
import socket
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from pydantic import TypeAdapter

from rota.engines import spools, zipapp
from rota.engines.artifacts import CopiedArtifacts
from rota.engines.base import BaseEngine, owner_tag
from rota.engines.cloud.attempts import CloudAttempt, Record
from rota.engines.cloud.lifecycle import run_attempt
from rota.engines.cloud.machines import for_cloud_machine
from rota.engines.cloud.messages import ATTEMPT_TAG, OWNER_TAG, LaunchRequest
from rota.engines.cloud.settings import Settings, read_settings
from rota.engines.cloud.skypilot import SkyPilot
from rota.engines.cloud.sweeps import KEPT_DAYS, Sweeper, require_original
from rota.engines.cloud.watchdog import boot_command
from rota.engines.exec_client import NO_EXEC_ENDPOINT, Bridges
from rota.engines.protocol import Abilities, Launch, Message, Rejected, Report, Unreachable
from rota.model.checks import Check, Health
from rota.model.errors import Refused
from rota.model.nodes import Inventory, Market, Offer, Share
from rota.model.people import Account
from rota.model.pools import Pool
from rota.model.requests import Attachment, Request
from rota.model.runs import AttemptId, Cause, Outcome
from rota.model.storage.mounts import MountKind, of_kind
from rota.model.storage.volumes import Backing, Volume
from rota.model.words import counted, listed
from rota.node.spool import Spool
from rota.storage import quarantine

log = logging.getLogger(__name__)


_FILE = "offers.json"
_KEPT_FOR = 86400
_SAVED = TypeAdapter(tuple[tuple[str, ...], float, list[Offer]])  # the regions that were asked about, and when

_CHECK_PRICES_EVERY = 3600


class CloudEngine(BaseEngine):
    def __init__(self, home: Path, pool: Pool) -> None:
        self.settings, self._name = read_settings(pool), pool.name
        self._folder = home / "pools" / pool.name / self.settings.provider.name
        super().__init__(home, self._folder)
        self.abilities = Abilities(
            places_work=True,
            rents=True,
            images=self.settings.provider.virtual,
            sets_login_variables=True,
            shared_paths=(),
            caution=self.settings.provider.caution,
        )
        self.storage = CloudStorage(home)
        self._damaged: dict[AttemptId, Report] = {}  # on those whose records were set aside
        self._attempts: dict[AttemptId, CloudAttempt] = {}
        self._bridges = Bridges()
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
        await self.skypilot.stop_spare()

    async def validate(self) -> None:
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
            await self.skypilot.call(object, "dry_run", order=order, region=offers[0].region)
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
        if leaving := [each.record.order.attempt for each in self._attempts.values() if not each.record.outcome]:
            raise Rejected(f"The machines of {listed(leaving)} are still being given back. Try again soon.")
        if kept := self.sweeper.kept:
            raise Rejected(f"{_left_on('stopped', kept)} Take what is wanted, and terminate them.")

    async def login(self, account: Account) -> Sequence[str]:
        """Try the server's credentials with a sweep. Everyone's work goes in under those, so there is no command."""
        self._take_charge()
        await self.sweeper.sweep()
        return ()

    async def inventory(self) -> Inventory:
        self._take_charge()
        if not self._prices.market:
            await self._prices.fetch()
        return Inventory(market=self._prices.market)

    async def attempts(self) -> Sequence[Report]:
        self._take_charge()
        self._discard_events()
        return [*(tracked.report() for tracked in self._attempts.values()), *self._damaged.values()]

    async def start(self, launch: Launch) -> None:
        market, shape = (await self.inventory()).market, launch.grant.shape
        if launch.attempt in self._attempts:
            return
        if not (market and (offers := market.candidates(shape))):
            raise Rejected(f"Pool {self._name} no longer has a machine with {shape}. See `rota offers`.")
        launch = for_cloud_machine(replace(launch, shares=tuple(_shares(launch))), market.buckets)
        record = Record(
            order_for(launch.attempt, offers[0], shape.nodes, self.settings),
            tuple(offer.region for offer in offers),
            launch.shares,
            launch.account.uid,
            attached=launch.request.attachment is not Attachment.NONE,
            shipped=bool(launch.upload),
            drains=not all(each.read_only for each in launch.buckets),
            paid_for=launch.request.time and launch.grant.time,
            as_root=bool(launch.grant.image),
        )
        copy = self._spool(launch.attempt)
        try:
            spools.make_empty(copy)
            copy.write("log", b"")
            record.write(copy)
        except OSError as error:
            raise Unreachable(f"its record could not be saved: {error.strerror}") from error
        self._track(launch.attempt, record, launch)

    async def stop(self, attempt: AttemptId) -> None:
        self._take_charge()
        if tracked := self._attempts.get(attempt):
            tracked.stopping.set()
        else:
            self._report_stopped(attempt)

    async def send(self, attempt: AttemptId, message: Message) -> None:
        if (tracked := self._attempts.get(attempt)) and tracked.running:
            await tracked.send(message)

    async def enter(self, attempt: AttemptId) -> socket.socket:
        if not ((tracked := self._attempts.get(attempt)) and tracked.running):
            raise Rejected(NO_EXEC_ENDPOINT)
        return await tracked.enter(self._bridges)

    async def release(self, attempt: AttemptId) -> None:
        self._damaged.pop(attempt, None)
        if not ((tracked := self._attempts.get(attempt)) and tracked.record.outcome):
            return
        spools.release(self.home, attempt, self._spool(attempt))
        del self._attempts[attempt]
        if not self._attempts:
            await self.skypilot.stop_spare()

    async def checks(self) -> Sequence[Check]:
        return list(self._checks(f"Pool {self._name}"))

    def _checks(self, name: str) -> Iterator[Check]:
        settings, how_to_log_in = self.settings, f"log in with the key {self.key}"
        self._take_charge()
        if error := self.sweeper.error:
            detail = f"Stray machines cannot be looked for: {error}."
            yield Check(name, Health.ERROR, detail, f"`rota pool login {self._name}` tries again.")
        else:
            where = f"{settings.provider.title} in {listed(settings.regions)}"
            yield Check(name, Health.OK, f"It may rent {counted(settings.machines, 'machine')} from {where}.")
        for region, why in self.sweeper.unseen.items():
            detail = f"Stray machines cannot be looked for in its former region: {why}."
            hint = f"Look in {region} for any that are tagged {OWNER_TAG}={self._owner}."
            yield Check(f"{name} {region}", Health.WARNING, detail, hint)
        if kept := self.sweeper.kept:
            yield Check(
                f"{name} results", Health.WARNING, _left_on("stopped", kept), f"Start one, and {how_to_log_in}."
            )
        for record in (each.record for each in self._attempts.values() if each.record.held_until and each.record.keep):
            head, detail = record.addresses[0], _left_on("running", [record.order.attempt])
            hint = f"They will soon be terminated, so {how_to_log_in}, as {head.user}@{head.host}, port {head.port}."
            yield Check(f"{name} results", Health.ERROR, detail, hint)

    def _take_charge(self) -> None:
        """Take over the machines that earlier servers left. Raises Unreachable while they may be another server's."""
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
                self._track(attempt, Record.read(self._spool(attempt)), None)
            except FileNotFoundError:  # an earlier server died while it made this, and before any machine
                shutil.rmtree(path, ignore_errors=True)
            except (OSError, ValueError) as error:
                log.error("The record of attempt %s is damaged, so its machines are kept, stopped: %s", attempt, error)
                self.sweeper.stop_later(_tag_of(attempt))
                detail = f"Its record on the server was damaged. Its machine's disk is kept for {KEPT_DAYS} days."
                self._damaged[attempt] = Report(attempt, outcome=Outcome(Cause.UNKNOWN, time.time(), detail=detail))
                with suppress(OSError):
                    Record.set_aside(self._spool(attempt))
                    spools.put_away(self._spool(attempt), spools.archived(self.home, attempt))
        self._background.start(self.sweeper.run())

    def _owns(self, attempt: str) -> bool:
        return any(each.record.order.attempt == attempt and not each.record.outcome for each in self._attempts.values())

    def _is_tracked(self, attempt: AttemptId) -> bool:
        return attempt in self._attempts

    def _log_wakeups(self, attempt: AttemptId) -> AsyncGenerator[None, None] | None:
        return tracked.changes() if (tracked := self._attempts.get(attempt)) else None

    def _track(self, attempt: AttemptId, record: Record, launch: Launch | None) -> None:
        tracked = self._attempts[attempt] = CloudAttempt(self, attempt, self._spool(attempt), record)
        if not record.outcome:
            self._background.start(run_attempt(tracked, launch))

    async def _watch_inventory(self) -> None:
        while True:
            try:
                if self._prices.is_stale:
                    await self._prices.fetch()
                    self._events.put_nowait(await self.inventory())
            except Unreachable as error:
                log.warning("Pool %s keeps its old prices: %s", self._name, error)
            await asyncio.sleep(_CHECK_PRICES_EVERY)


class CloudStorage(CopiedArtifacts):
    """A cloud machine has no storage that outlasts it. What is to be kept goes to the server, or to a bucket."""

    def validate(self, request: Request, image: str | None) -> None:
        if folders := of_kind(MountKind.PATH, request.mounts):
            raise Rejected(f"A cloud machine cannot see {folders[0].source}. Put it in a bucket, and use --bucket.")

    async def make_volume(self, volume: Volume, account: Account) -> Backing:
        raise Rejected("A cloud pool has no volumes. Keep data in a bucket, and use --bucket.")

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        """Do nothing: a cloud pool never makes a volume."""


class PriceList:
    """The pool's copy of its provider's prices, so that nothing but a launch need load SkyPilot."""

    def __init__(self, folder: Path, skypilot: SkyPilot, settings: Settings) -> None:
        self._folder, self._skypilot, self._settings = folder, skypilot, settings
        self.market: Market | None = None
        self._fetched_at = 0.0
        with suppress(OSError, ValueError):
            regions, at, offers = _SAVED.validate_json((folder / _FILE).read_bytes())
            if regions == settings.regions:
                self._take(offers, at)

    @property
    def is_stale(self) -> bool:
        return time.time() - self._fetched_at > _KEPT_FOR

    async def fetch(self) -> list[Offer]:
        """Fetch the prices, and return the offers of every type, allowed or not. Raises Unreachable."""
        regions = self._settings.regions
        offers: list[Offer] = await self._skypilot.call(list[Offer], "offers", regions=regions)
        self._take(offers, time.time())
        with suppress(OSError):
            Spool(str(self._folder)).swap(_FILE, _SAVED.dump_json((regions, self._fetched_at, offers)), sync=False)
        return offers

    def _take(self, offers: list[Offer], at: float) -> None:
        settings, virtual = self._settings, self._settings.provider.virtual
        allowed = sorted((each for each in offers if settings.allows(each.type)), key=lambda each: each.price)
        self.market = Market(tuple(allowed), settings.machines, gangs=virtual, buckets=virtual)
        self._fetched_at = at


def order_for(attempt: AttemptId, offer: Offer, count: int, settings: Settings) -> LaunchRequest:
    """Return the request that launches `count` machines of an offer for an attempt."""
    return LaunchRequest(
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
