"""Ledger checkpoints: the ledger added up as far as one of its lines, so that nobody has to read all of history."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from rota.model.credits import Usage
from rota.planner.history import PastUse

K = TypeVar("K")


class Heading(NamedTuple):
    """The columns by which ledger lines are grouped into subtotals."""

    month: str
    payer_kind: str
    payer: str
    user: str | None
    team: str | None
    project: str | None
    pool: str | None
    gift: bool  # whether they grant credits, so that grants are not netted against what was taken back


class Sums(NamedTuple):
    """The amounts of a group of ledger lines, added up."""

    granted: int
    from_allowance: int
    from_grants: int
    gpu_seconds: float
    cpu_seconds: float
    idle_gpu_seconds: float | None

    @classmethod
    def total(cls, parts: Iterable["Sums"]) -> "Sums":
        granted, allowance, grants, gpu, cpu, idle = zip(*parts, strict=True)
        read = [each for each in idle if each is not None]
        return cls(sum(granted), sum(allowance), sum(grants), sum(gpu), sum(cpu), sum(read) if read else None)

    @property
    def usage(self) -> Usage:
        return Usage(self.gpu_seconds, self.idle_gpu_seconds, self.cpu_seconds, self.from_allowance + self.from_grants)


Subtotal = tuple[Heading, Sums]


def added_up(subtotals: Iterable[Subtotal], by: Callable[[Heading], K]) -> dict[K, Sums]:
    """Total the subtotals under the key that `by` gives for each heading."""
    parts: defaultdict[K, list[Sums]] = defaultdict(list)
    for heading, sums in subtotals:
        parts[by(heading)].append(sums)
    return {key: Sums.total(each) for key, each in parts.items()}


@dataclass(frozen=True, slots=True)
class LedgerCheckpoint:
    """The subtotals and fair-share usage up to `last_line`.

    It is derived from the lines, so losing it costs only time.
    """

    key: ClassVar[str] = "ledger"

    last_line: int = 0
    subtotals: tuple[Subtotal, ...] = ()
    past_use: PastUse | None = None
