"""The state of one attempt and its machines. lifecycle.py changes it, and this module stores and publishes it."""

import asyncio
import socket
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from pydantic import TypeAdapter

from rota.engines import spools
from rota.engines.base import Reporter
from rota.engines.cloud.machines import REMOTE, Machine
from rota.engines.cloud.messages import Address, LaunchRequest, Place
from rota.engines.cloud.settings import Settings
from rota.engines.cloud.skypilot import SkyPilot
from rota.engines.cloud.sweeps import Sweeper
from rota.engines.exec_client import Bridges
from rota.engines.protocol import Input, Message, Report, TimeLimit
from rota.engines.remote import mirrors, tunnel
from rota.model.credits import CREDIT
from rota.model.nodes import Share
from rota.model.runs import AttemptId, Cause, Outcome
from rota.node.spool import Spool, Status

_RECORD = "record"

TAKEN = "The cloud took its machine away."


@dataclass(frozen=True, slots=True)
class Record:
    """An attempt's stored record, by which a later server takes it over or cleans up after it."""

    order: LaunchRequest
    regions: tuple[str, ...]  # cheapest first
    shares: tuple[Share, ...]
    uid: int  # its owner's
    attached: bool
    shipped: bool
    drains: bool  # it can write to a bucket
    paid_for: float | None  # the time that it states, whose whole cost is held
    as_root: bool = False  # its job has an image
    place: Place | None = None  # the latest that was tried, where there may be machines
    tried_at: float = 0
    addresses: tuple[Address, ...] = ()
    begun: bool = False  # the job may have been started
    started_at: float | None = None
    leased_until: float = 0  # its machines halt then, unless they hear more
    heard_at: float = 0  # when they were last seen to run, before any halt
    halted_at: float | None = None  # only once the cloud has said that they did
    verdict: Outcome | None = None  # its results are dealt with, and only its machines are left
    keep: bool = False  # its machines are to be kept, since they have results that are nowhere else
    held_until: float | None = None  # for the sake of those results, where they cannot be stopped
    billed: bool = False  # it is known to have had machines
    outcome: Outcome | None = None

    @property
    def rate(self) -> int | None:
        return round(self.place.price * CREDIT) * self.order.count if self.place else None

    def clamped(self, moment: float) -> float:
        """Clamp a time to between the attempt's start and now, since a machine's clock is its owner's to set."""
        return max(self.started_at or self.tried_at, min(moment, time.time()))

    @classmethod
    def read(cls, copy: Spool) -> "Record":
        """Read the record in an attempt's folder. Raises OSError or ValueError."""
        return _RECORDS.validate_json(Path(copy.file(_RECORD)).read_bytes())

    @staticmethod
    def set_aside(copy: Spool) -> None:
        """Move a record that cannot be read out of its folder, for whoever can make sense of it."""
        folder = Path(copy.path)
        (folder / _RECORD).replace(folder.with_name(f"damaged-{folder.name}"))

    def write(self, copy: Spool) -> None:
        copy.swap(_RECORD, _RECORDS.dump_json(self), sync=True)


_RECORDS = TypeAdapter(Record)


class CloudContext(Protocol):
    """What all of a pool's attempts share. The engine provides it."""

    home: Path
    settings: Settings
    skypilot: SkyPilot
    sweeper: Sweeper
    key: Path
    zipapp: Path

    def publish(self, report: Report) -> None: ...


class CloudAttempt:
    def __init__(self, context: CloudContext, attempt: AttemptId, copy: Spool, record: Record) -> None:
        self.context, self.id, self.record = context, attempt, record
        self.mirror = mirrors.Mirror(copy, record.attached)
        self.machines = [self._machine(*each) for each in enumerate(record.addresses)]
        self.status, self.note = Status(), ""  # the first supervisor's status, and the server's own note
        self.stopping = asyncio.Event()
        self.gone = False  # the cloud has taken some of its machines away
        self._reporter = Reporter(context.publish)
        self._exec_address: tunnel.ExecAddress | None = None

    @property
    def head(self) -> Machine:
        return self.machines[0]

    @property
    def running(self) -> bool:
        return bool(self.record.started_at and not self.record.verdict)

    @property
    def stoppable(self) -> bool:
        """Whether its machines can be switched off and keep their disks."""
        return self.context.settings.provider.virtual and not self.record.order.spot

    def report(self) -> Report:
        """Return the attempt's report. It is never finishing, since it pays for its machines until they are gone."""
        record, own = self.record, spools.report_of(self.id, self.status)
        return replace(
            own,
            started_at=record.started_at,
            outcome=record.outcome,
            finishing=None,
            shares=record.shares if record.billed else (),
            note=self.note or own.note[:1000],
            rate=record.rate,
            billed_from=record.tried_at if record.billed else None,
        )

    def changes(self) -> AsyncGenerator[None, None]:
        """Yield now, and whenever the log may have grown, until the attempt is over."""
        return self._reporter.updates(lambda: bool(self.record.outcome))

    async def send(self, message: Message) -> None:
        if isinstance(message, TimeLimit):
            self.save(paid_for=message.seconds)
        posted = await self.head.post(spools.request_for(message))
        # The sender of input must wait until the work can take more.
        while isinstance(message, Input) and self.running:
            if await mirrors.is_taken(await self.head.connection(), posted, 1):
                return

    async def enter(self, bridges: Bridges) -> socket.socket:
        connection = await self.head.connection()
        self._exec_address = self._exec_address or await tunnel.find_exec_address(connection, REMOTE)
        return await tunnel.open_tunnel(connection, replace(self._exec_address, host="127.0.0.1"), bridges)

    def move_to(self, addresses: list[Address]) -> None:
        """Take the machines' addresses.

        One that is started again has a new public address, and keeps its private one.
        """
        if self.machines:
            moved = {each.private: each for each in addresses}
            for machine in self.machines:
                machine.address = moved.get(machine.address.private, machine.address)
        else:
            self.machines = [self._machine(*each) for each in enumerate(addresses)]
        self.save(addresses=tuple(machine.address for machine in self.machines), billed=True)

    def save(self, strict: bool = False, **changes: Any) -> None:
        """Change the record, store it and publish the report.

        A failed write is ignored unless `strict`, since a full disk must not keep a machine from being terminated.
        """
        record = replace(self.record, **changes)
        try:
            record.write(self.mirror.copy)
        except OSError:
            if strict:
                raise
        self.record = record
        self.set_note(self.note)

    def set_note(self, note: str) -> None:
        self.note = note
        self._reporter.update(self.report())

    def _machine(self, rank: int, address: Address) -> Machine:
        record = self.record
        return Machine(record.shares[rank].node, address, self.context.key, self.mirror.copy, record.as_root)


def ending(cause: Cause, detail: str = "") -> Outcome:
    """Return an outcome that is dated now."""
    return Outcome(cause, time.time(), detail=detail)
