"""Money. A credit is one US dollar, and is counted in whole millionths."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from rota.model.errors import BadInput, quoted

CREDIT = 1_000_000

_MAX_PRICE = 1_000_000  # charges must fit the database's 64 bits


def parse_credits(text: str) -> int:
    """Parse an amount of credits into millionths."""
    match = re.fullmatch(
        r"\$?((?:[0-9]{1,9}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,2})(?:\.[0-9]{1,6})?|\.[0-9]{1,6})", text.strip()
    )
    if not match:
        raise BadInput(f"{quoted(text)} is not an amount of credits. Write it like 100 or 0.75, to six places at most.")
    return int(Fraction(match[1].replace(",", "")) * CREDIT)


def write_credits(millionths: int) -> str:
    """Write millionths as an exact decimal, which `parse_credits` reads back."""
    return f"{millionths // CREDIT}.{millionths % CREDIT:06}".rstrip("0").rstrip(".")


def parse_price(text: str) -> int:
    if (price := parse_credits(text)) > _MAX_PRICE * CREDIT:
        raise BadInput(f"{quoted(text)} is more than the highest price, {_MAX_PRICE:,} credits an hour.")
    return price


@dataclass(frozen=True, slots=True)
class Prices:
    """A pool's prices, in millionths of a credit for an hour of each gpueq, core and GiB."""

    gpu: int = 0
    cpu: int = 0
    memory: int = 0
    models: Mapping[str, int] = field(default_factory=dict)  # in place of `gpu`, by model or MIG profile
    volume: int = 0  # for a month of each GiB, and no part of a run's price

    def __bool__(self) -> bool:
        return any((self.gpu, self.cpu, self.memory, *self.models.values()))


class Price(NamedTuple):
    """An attempt's hourly rate, and the credits that it holds when it starts."""

    rate: int = 0  # for an hour
    held: int = 0


@dataclass(frozen=True, slots=True)
class LedgerLine:
    """A grant, a repayment, or the part of an attempt's one charge that falls in one month. It never changes."""

    id: int
    at: float
    month: str
    payer_kind: str
    payer: str
    granted: int = 0
    from_allowance: int = 0
    from_grants: int = 0  # negative where the allowance pays off an overdraft
    note: str = ""
    # The rest is a charge's.
    run: int | None = None
    attempt: int | None = None
    user: str | None = None
    team: str | None = None
    project: str | None = None
    pool: str | None = None
    seconds: float = 0  # up to `at`
    gpueq: float = 0
    cpus: float = 0
    idle_seconds: float | None = None  # None where its GPUs gave no reading

    @property
    def charged(self) -> int:
        return self.from_allowance + self.from_grants


@dataclass(frozen=True, slots=True)
class Usage:
    """Resource time and its cost, added up. GPU time is weighted by gpueq."""

    gpu_seconds: float = 0
    idle_gpu_seconds: float | None = None
    cpu_seconds: float = 0
    cost: int = 0

    @classmethod
    def of(cls, line: LedgerLine) -> "Usage":
        idle = None if line.idle_seconds is None else line.idle_seconds * line.gpueq
        return cls(line.seconds * line.gpueq, idle, line.seconds * line.cpus, line.charged)

    @classmethod
    def total(cls, parts: Sequence["Usage"]) -> "Usage":
        gpu, cpu, cost, idle = 0.0, 0.0, 0, None
        for part in parts:
            gpu, cpu, cost = gpu + part.gpu_seconds, cpu + part.cpu_seconds, cost + part.cost
            if part.idle_gpu_seconds is not None:
                idle = (idle or 0) + part.idle_gpu_seconds
        return cls(gpu, idle, cpu, cost)

    def __add__(self, other: "Usage") -> "Usage":
        return self.total((self, other))
