"""A pool's settings."""

from dataclasses import dataclass
from enum import StrEnum

DEFAULT_POOL = "local"


class Order(StrEnum):
    FIFO = "fifo"
    FAIRSHARE = "fairshare"
    RESPONSIVE = "responsive"


class Backfill(StrEnum):
    CONSERVATIVE = "conservative"
    EASY = "easy"
    NONE = "none"


@dataclass(frozen=True, slots=True)
class Pool:
    name: str
    order: Order = Order.FIFO
    backfill: Backfill = Backfill.CONSERVATIVE
    depth: int = 100  # how many waiting runs conservative backfill promises a start
