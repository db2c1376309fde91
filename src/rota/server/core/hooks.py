"""The points at which a feature takes part in what the rest of the server does.

A feature's `install` adds functions to these hooks, and the code that owns each step calls them all. They are called
by phase, and within a phase in the order of the list of features. None can be added once the server has started.
"""

from bisect import insort
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

from rota.engines.protocol import Launch
from rota.model.checks import Check
from rota.model.errors import Unconfirmed
from rota.model.limits import Scope
from rota.model.nodes import Node
from rota.model.notifications import Event
from rota.model.people import Person, Principal
from rota.model.requests import Grant, Request
from rota.model.runs import Run
from rota.model.storage.mounts import Mount
from rota.model.words import listed
from rota.server.core.pool_state import PoolState

T = TypeVar("T")


class Phase(IntEnum):
    """When a function is called, among those of its hook."""

    EARLY = 0
    NORMAL = 1
    LATE = 2


class Hook(Generic[T]):
    """An ordered list of functions, which is filled while the server is built and frozen when it starts."""

    def __init__(self) -> None:
        self._entries: list[tuple[Phase, T]] = []
        self._frozen = False

    def add(self, entry: T, phase: Phase = Phase.NORMAL) -> None:
        if self._frozen:
            raise RuntimeError("a hook cannot be added to once the server has started")
        insort(self._entries, (phase, entry), key=lambda each: each[0])

    def freeze(self) -> None:
        self._frozen = True

    def __iter__(self) -> Iterator[T]:
        return (entry for _, entry in self._entries)


class Candidate(NamedTuple):
    """A request, with the pool, team and image that it would have."""

    person: Person
    request: Request
    team: str | None
    pool: PoolState
    image: str | None


class Link(NamedTuple):
    """A link from a run's page to the page of what it is part of."""

    label: str  # as in "Workflow"
    text: str
    address: str


class StoredRequest(NamedTuple):
    """A request that will be submitted again and again, as a workflow's step or a service's replica is."""

    holder: str  # as in "workflow nightly"
    person: Person
    request: Request


class StoredRequests(Hook[Callable[[], Iterable[StoredRequest]]]):
    """The hook that lists all stored requests, so that what they name is not taken from them unawares."""

    def named_by(self, names: Callable[[StoredRequest], bool]) -> str:
        """List the holders of the requests that match, with their owners. It is empty if there are none."""
        found = (each for stored in self for each in stored() if names(each))
        return listed(dict.fromkeys(f"{each.person.name}'s {each.holder}" for each in found))

    def confirm_removal(self, thing: str, names: Callable[[StoredRequest], bool]) -> None:
        """Raise Unconfirmed if any stored request names the thing, which is as in "Volume data"."""
        if holders := self.named_by(names):
            raise Unconfirmed(f"{thing} is named by {holders}, which cannot start without it.", verb="Remove it")


class Hooks:
    """All the hooks. A function of a `validate_` hook refuses by raising a RotaError."""

    def __init__(self) -> None:
        # Submitting, in the order of the calls.
        self.before_submit = Hook[Callable[[Person], Awaitable[None]]]()
        self.choose_pool = Hook[Callable[[Request], str | None]]()  # for a request that names none
        self.validate_grant = Hook[Callable[[Candidate], None]]()  # for each pool that is considered
        self.validate_start = Hook[Callable[[Candidate], None]]()  # for each pool too, and again just before a start
        self.validate_submit = Hook[Callable[[Person, Request, Grant], object]]()
        self.validate_batch = Hook[Callable[[Person, Mapping[int, tuple[Request, Grant]]], None]]()  # by position
        self.validate_requeue = Hook[Callable[[Run], None]]()  # of a run that has ended

        # Scheduling and starting.
        self.unreachable_nodes = Hook[Callable[[Sequence[Scope], Sequence[Node]], Iterable[str]]]()
        self.claims_server_gpus = Hook[Callable[[], Iterable[str]]]()  # names pools that are to have this machine's
        self.launch_variables = Hook[Callable[[Run], Mapping[str, str]]]()  # they override the submitter's
        self.extend_launch = Hook[Callable[[Run, Launch], Launch]]()

        # Running.
        self.on_run_changed = Hook[Callable[[Run | None, Run], None]]()  # given the run before and after
        self.on_warning = Hook[Callable[[Run, Event, str], None]]()  # that the run will soon be stopped
        self.explain_running = Hook[Callable[[Run], str | None]]()  # a sentence to add to its reason
        self.run_links = Hook[Callable[[Principal, Run], Link | None]]()  # None too if the caller may not open it
        self.find_run_by_name = Hook[Callable[[Principal, str], Awaitable[Run]]]()  # raises NotFound

        # Administration.
        self.on_rules_changed = Hook[Callable[[], None]]()  # people, teams, limits, grants, pools or their nodes
        self.blocks_removal = Hook[Callable[[Scope], Iterable[str]]]()  # names what still needs a team or a pool
        self.stored_requests = StoredRequests()
        self.explain_lost_mount = Hook[Callable[[Person, Mount], str | None]]()  # why they may no longer use it
        self.on_team_removed = Hook[Callable[[Scope], None]]()
        self.image_bytes = Hook[Callable[[Person], int]]()  # count as storage, though no survey of files sees them
        self.limit_in_use = Hook[Callable[[str, Scope], Fraction | None]]()  # None for a key that is not its own
        self.checks = Hook[Callable[[Principal], Iterable[Check] | Awaitable[Iterable[Check]]]]()  # for `rota doctor`

        # Start-up and the main loops, in order. A function of the three start-up hooks may be a coroutine function.
        self.before_runs_restored = Hook[Callable[[], Awaitable[None] | None]]()
        self.after_runs_restored = Hook[Callable[[], Awaitable[None] | None]]()
        self.after_pools_heard = Hook[Callable[[], Awaitable[None] | None]]()  # an error here is only logged
        self.loops = Hook[Callable[[], Awaitable[None]]]()  # each starts again if it fails
        self.keeps_server_up = Hook[Callable[[], bool]]()  # a personal server exits only if all return False

    def freeze(self) -> None:
        for hook in vars(self).values():
            hook.freeze()
