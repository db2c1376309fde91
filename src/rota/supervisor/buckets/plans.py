"""What a carrier is to do. It has credentials in it, so it is kept apart from the spec."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from rota.supervisor.spool import Identity, Spool, load

PLAN = "buckets"  # in the spool


@dataclass(frozen=True)
class Order:
    name: str
    path: str  # from the provider's name for the bucket down
    configuration: str = field(repr=False)
    read_only: bool = False
    copied: bool = False


@dataclass(frozen=True)
class Plan:
    folder: str  # never inside the spool, since whatever removed that would remove what is mounted in it
    orders: list[Order]
    programs: list[str]  # the first rclone that is there is used
    owner: Identity | None = None
    kept: bool = False  # in the spool until all is drained, for another carrier to go on from
    spread: bool = False  # other nodes write in the same folder, out of this one's sight
    keep_free: int = 0  # bytes of the folder's disk that copies and caches must leave

    @classmethod
    def read(cls, spool: Spool) -> Plan | None:
        try:
            with open(spool.file(PLAN)) as file:
                return cls.load(json.load(file))
        except FileNotFoundError:
            return None

    @classmethod
    def load(cls, data: dict[str, Any]) -> Plan:
        orders = [load(Order, each) for each in data["orders"]]
        return load(cls, {**data, "orders": orders, "owner": data["owner"] and load(Identity, data["owner"])})

    def place(self, number: int) -> str:
        """Where the job's bind finds that order's bucket."""
        return f"{self.folder}/{number}"

    @property
    def private(self) -> str:
        return f"{self.folder}/cache"

    @property
    def writes(self) -> bool:
        return not all(order.read_only for order in self.orders)
