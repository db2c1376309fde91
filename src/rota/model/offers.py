"""Machines that are rented by the hour."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rota.model.errors import BadInput, quoted
from rota.model.gpus import GpuRequest, SlotKind
from rota.model.units import parse_span

if TYPE_CHECKING:
    from rota.model.nodes import Shape


@dataclass(frozen=True, slots=True)
class Offer:
    """One type of machine, in one region, on one kind of terms."""

    type: str
    region: str
    millicpus: int
    memory: int
    gpus: GpuRequest
    spot: bool
    price: int  # millionths of a credit for an hour

    def has(self, gpus: GpuRequest) -> bool:
        """Exactly so many, since a machine is paid for whole."""
        return gpus.count == self.gpus.count and (not gpus.count or gpus.accepts(SlotKind(self.gpus.model or "")))

    def holds(self, shape: "Shape") -> bool:
        fits = shape.millicpus <= self.millicpus and shape.memory <= self.memory
        return fits and shape.spot == self.spot and self.has(shape.gpus)


@dataclass(frozen=True, slots=True)
class Market:
    """What a pool may rent."""

    offers: tuple[Offer, ...]  # cheapest first
    machines: int  # at once
    gangs: bool = True  # a run may have several
    buckets: bool = True

    def candidates(self, shape: "Shape") -> list[Offer]:
        """The cheapest type that holds it, in each region that has that."""
        if not (best := next((offer for offer in self.offers if offer.holds(shape)), None)):
            return []
        return [each for each in self.offers if (each.type, each.gpus, each.spot) == (best.type, best.gpus, best.spot)]

    def highest_rate(self, shape: "Shape") -> int:
        return max((offer.price for offer in self.candidates(shape)), default=0) * shape.nodes


@dataclass(frozen=True, slots=True)
class Spill:
    """Its owner's leave to move a run that has waited so long for room."""

    pool: str
    after: int

    @classmethod
    def parse(cls, text: str) -> "Spill":
        pool, _, wait = (part.strip() for part in text.partition(":"))
        if not (pool and wait):
            raise BadInput(f"{quoted(text)} is not a pool and a wait. Write it like aws:30m.")
        return cls(pool, parse_span(wait))
