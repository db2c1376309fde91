"""All that a later server needs to take an attempt over, or to clear up after it."""

import time
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from rota.engines.cloud.orders import Address, Order, Place
from rota.model.credits import CREDIT
from rota.model.nodes import Share
from rota.model.runs import Outcome
from rota.supervisor.spool import Spool

_RECORD = "record"


@dataclass(frozen=True, slots=True)
class Record:
    order: Order
    regions: tuple[str, ...]  # cheapest first
    shares: tuple[Share, ...]
    uid: int  # its owner's
    attached: bool
    shipped: bool
    drains: bool  # it can write to a bucket
    paid_for: float | None  # the time that it states, whose whole cost is held
    place: Place | None = None  # the latest that was tried, where there may be machines
    tried_at: float = 0
    addresses: tuple[Address, ...] = ()
    begun: bool = False  # the job may have been started
    started_at: float | None = None
    leased_until: float = 0  # its machines halt then, unless they hear more
    heard_at: float = 0  # when they were last seen to run, before any halt
    halted_at: float | None = None  # only once the cloud has said that they did
    verdict: Outcome | None = None  # its results are dealt with, and only its machines are left
    keep: bool = False  # since they have results that are nowhere else
    held_until: float | None = None  # for the sake of those results, where they cannot be stopped
    billed: bool = False  # it is known to have had machines
    outcome: Outcome | None = None

    @property
    def rate(self) -> int | None:
        return round(self.place.price * CREDIT) * self.order.count if self.place else None

    def within_its_life(self, moment: float) -> float:
        """A machine's clock is its owner's to set."""
        return max(self.started_at or self.tried_at, min(moment, time.time()))

    @classmethod
    def read(cls, copy: Spool) -> "Record":
        """Raises OSError or ValueError."""
        return _RECORDS.validate_json(Path(copy.file(_RECORD)).read_bytes())

    @staticmethod
    def set_aside(copy: Spool) -> None:
        """One that cannot be read, for whoever can make sense of it."""
        folder = Path(copy.path)
        (folder / _RECORD).replace(folder.with_name(f"damaged-{folder.name}"))

    def write(self, copy: Spool) -> None:
        copy.swap(_RECORD, _RECORDS.dump_json(self), sync=True)


_RECORDS = TypeAdapter(Record)
