"""The planner's input, `Snapshot`, and its output, `Plan`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fractions import Fraction
from typing import NamedTuple

from rota.model.limits import Scope
from rota.model.nodes import Node, Shape, Share
from rota.model.pools import Pool

Amount = int | Fraction

DEFAULT_HALF_LIFE = 7 * 86400.0


@dataclass(frozen=True, slots=True)
class Ask:
    """Everything about a run that the planner weighs, apart from its place in the queue."""

    pool: str
    shape: Shape
    time: int | None
    user: str
    gpueq: Fraction = Fraction(0)
    scopes: tuple[Scope, ...] = ()
    team: str | None = None
    priority: int = 0  # higher goes first, under fair share only
    preemptible: bool = False
    credits: int = 0  # the millionths that starting it would hold
    avoid: frozenset[str] = frozenset()  # node names
    only: frozenset[str] = frozenset()  # node names; empty allows any
    gpu_fault: str | None = None  # why `avoid` has nodes whose GPUs are closed to its owner alone, if it has

    def load(self, key: str) -> Amount:
        """Return how much the run counts against a cap on `key`."""
        shape = self.shape
        loads: dict[str, Amount] = {
            "runs": 1,
            "machines": shape.nodes,
            "gpueq": 0 if self.preemptible else self.gpueq,  # preemptible work does not count against the limit
            "cpus": shape.millicpus * shape.nodes,
            "memory": shape.memory * shape.nodes,
            "credits": self.credits,
        }
        return loads[key]


class Entry(NamedTuple):
    """A place in the queue. An array has one entry for all the tasks that it has yet to make."""

    rank: tuple[int, int]  # arrival order
    run_id: int
    since: float
    copies: int = 1


class Group(NamedTuple):
    """Waiting runs with equal asks, in arrival order. Once one cannot start, the rest need not be examined."""

    ask: Ask
    entries: Sequence[Entry]


@dataclass(frozen=True, slots=True)
class Holder:
    """A run that holds resources."""

    run_id: int
    ask: Ask
    shares: tuple[Share, ...]
    since: float
    until: float | None  # None if it has no time limit
    leaving: bool = False  # it has been told to stop, so what it holds will be freed without preemption


@dataclass(frozen=True, slots=True)
class Cap:
    """An upper bound on what the runs of one scope hold together.

    For credits, `limit` is what is available now, with the holders' part already taken off.
    """

    scope: Scope
    key: str
    limit: Amount


@dataclass(frozen=True, slots=True)
class PoolSnapshot:
    """A pool as it is now."""

    pool: Pool
    nodes: Sequence[Node]
    places_work: bool = False  # its engine has a queue of its own, so Rota only admits
    error: str | None = None  # why nothing can start there
    gpu_error: str | None = None  # why no run with GPUs can, in a pool that rents its nodes


@dataclass(frozen=True, slots=True)
class FairShareInputs:
    """The usage and weights that the fair-share and responsive orders go by. A weight that is not given is 1."""

    used: Mapping[tuple[str | None, str], float] = field(default_factory=dict)  # by (team, user): ended work, decayed
    team_weights: Mapping[str, float] = field(default_factory=dict)
    user_weights: Mapping[str, float] = field(default_factory=dict)
    half_life: float = DEFAULT_HALF_LIFE
    recent: Mapping[str, Sequence[float]] = field(default_factory=dict)  # each user's latest run times, newest last
    scale: float = 1  # what a gpueq-second that is used now counts for in `used`


@dataclass(frozen=True, slots=True)
class Snapshot:
    pools: Sequence[PoolSnapshot]
    holders: Sequence[Holder]
    queue: Sequence[Group]
    caps: Mapping[Scope, Sequence[Cap]] = field(default_factory=dict)
    fair_share: FairShareInputs = field(default_factory=FairShareInputs)


class Obstacle(Enum):
    """What keeps a run from starting."""

    BUSY = auto()  # running work has what it needs
    PROMISED = auto()  # it fits now, but starting it would delay an earlier run
    CAPPED = auto()  # starting it would exceed a cap
    UNUSABLE = auto()  # it would not fit the pool's present nodes even if they were empty
    PREEMPTING = auto()  # it starts when the preemptible work that holds its resources has left


class Wait(NamedTuple):
    """Why a run does not start in this pass, and when it is expected to."""

    obstacle: Obstacle
    start: float | None = None
    planned: bool = False  # its start is promised; `start` is still None behind runs with no time limit
    cap: Cap | None = None
    behind: int | None = None  # the earliest run that is promised what this one needs


class Start(NamedTuple):
    run_id: int
    ask: Ask
    shares: tuple[Share, ...]


class Preemption(NamedTuple):
    run_id: int
    for_run: int


@dataclass(slots=True)
class Plan:
    starts: list[Start] = field(default_factory=list)
    preemptions: list[Preemption] = field(default_factory=list)
    waits: dict[int, Wait] = field(default_factory=dict)  # by run id
    rest: list[tuple[Ask, Wait]] = field(default_factory=list)  # for a group's runs that `waits` lacks
