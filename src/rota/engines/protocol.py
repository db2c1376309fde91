"""What an engine must do. tests/engines/test_contract.py holds every engine to it.

What an engine keeps beyond an attempt.
"""

import socket
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from rota.model.arrays import Indices
from rota.model.checks import Check
from rota.model.nodes import Inventory, Share
from rota.model.people import Account
from rota.model.pools import Pool
from rota.model.requests import Grant, Request, Script
from rota.model.runs import AttemptId, Mode, Outcome, Step
from rota.model.samples import Counters
from rota.model.storage.images import Recipe
from rota.model.storage.mounts import Mount, MountKind
from rota.model.storage.volumes import Backing, Volume
from rota.model.storage.workspaces import Artifact, Sharing
from rota.node.buckets.plans import BucketSpec
from rota.storage.guard.client import DiskGuard


class Storage(Protocol):
    """Any call may raise Unreachable or Rejected. An account is that of the volume's maker, or the run's owner."""

    def validate(self, request: Request, image: str | None) -> None:
        """Rejects a request whose folders and volumes it could never mount."""

    async def make_volume(self, volume: Volume, account: Account) -> Backing: ...

    async def locate_volume(self, volume: Volume) -> Backing | None:
        """Asked for as long as its backing is not settled. None is no news."""

    async def resize_volume(self, volume: Volume, account: Account) -> Backing | None:
        """To the larger size that it now has, while it is not attached. None leaves its backing as it was."""

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        """With its data. It may be gone already, or only partly made."""

    def artifact_pages(self, run: int, account: Account, parts: list[str]) -> AsyncGenerator[list[Artifact], None]:
        """List the file or the folder at a path in a run's outputs, in pages that are never empty."""

    def read_artifact(self, run: int, account: Account, name: str) -> AsyncGenerator[bytes, None]:
        """Raises OSError if there is no such file."""

    async def remove_artifacts(self, run: int, account: Account) -> str:
        """An ended run's whole outputs folder, which may be gone already. Gives a sentence on any part that stays."""


@runtime_checkable
class Guarded(Protocol):
    """Storage on the server's own disk, which runs are kept from filling."""

    guard: DiskGuard


DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"  # for a submitter that sent none


class Unreachable(Exception):
    """The engine could not be asked. That says nothing about its work, and the call may be made again."""


class LoginNeeded(Unreachable):
    """Someone must answer a prompt first. The engine tries no login by itself."""


class Postponed(Unreachable):
    """The attempt cannot start now, and nothing of it has started. It gives back what it holds, and is tried later."""


class Rejected(Exception):
    """The engine will never do this. It says why in whole sentences."""


@dataclass(frozen=True, slots=True)
class Abilities:
    places_work: bool = False  # it has its own queue and chooses nodes; otherwise it takes Rota's placement
    rents: bool = False  # it starts machines for each attempt, at the prices of its inventory's market
    attaches: bool = True  # it can pass on input and give a terminal
    images: bool = False
    needs_image: bool = False
    private_ports: bool = False  # each attempt has a network of its own
    takes_sbatch_options: bool = False  # accounts included, and those that Rota does not know
    shared_paths: tuple[str, ...] = ("/",)  # the folders that its nodes see as the server does
    guards_keys: bool = False  # a run's owner cannot get at the credentials of its buckets
    closes_ports: bool = False  # of a replica whose role asks for that
    caution: str = ""  # a risk that whoever adds the pool must be told of

    def sees(self, folder: str) -> bool:
        if "/" in self.shared_paths and folder.startswith("/"):
            return True
        return any(PurePosixPath(folder).is_relative_to(path) for path in self.shared_paths)


@dataclass(frozen=True, slots=True)
class Launch:
    attempt: AttemptId
    account: Account
    request: Request
    grant: Grant
    shares: tuple[Share, ...]  # empty where the engine places work
    environment: Mapping[str, str]  # all but what depends on the node
    script: Script | None
    token: str
    grace: float
    array: Indices | None = None  # all the indices of the array that it is a task of
    setup: str | None = None  # the pool's
    upload: Path | None = None  # to go in the spool. The engine then picks the job's folder, the same for each attempt.
    mounts: tuple[Mount, ...] = ()  # those that it asked for, and the standard ones
    built_image: str | None = None  # where the grant's image is one that Rota built: how its engine knows it
    buckets: tuple[BucketSpec, ...] = ()
    in_buckets: Mapping[str, str] = field(default_factory=dict)  # by a mount's target: its order's number[/FOLDER]
    rclone: str | None = None  # the server's
    volumes: Mapping[str, Volume] = field(default_factory=dict)  # those that its mounts name
    sharing: Sharing = field(default_factory=Sharing)  # how its team's and project's files are told apart

    def source_of(self, mount: Mount) -> str:
        """A volume's is what its engine made for it."""
        backing = self.volumes[mount.source].backing if mount.kind is MountKind.VOLUME else None
        return backing.source if backing else mount.source

    def moved_to(self, folder: str) -> "Launch":
        """As if it had been submitted from there."""
        request = replace(self.request, folder=folder, submitted_in=folder)
        return replace(self, request=request, environment={**self.environment, "PWD": folder})


@dataclass(frozen=True, slots=True)
class Report:
    """How an attempt stands: queued until it has a start, and over once it has an outcome.

    A report is the whole truth and not a change, so one may be repeated or overtaken. An outcome
    means that every process is gone. An engine that cannot be sure of that gives none.
    """

    attempt: AttemptId
    started_at: float | None = None
    outcome: Outcome | None = None
    shares: tuple[Share, ...] = ()  # where the engine placed it
    note: str = ""  # the engine's own words, on why it waits or what is wrong
    estimated_start: float | None = None
    steps: tuple[Step, ...] = ()
    finishing: Outcome | None = None  # the outcome to be: every process is gone, and its buckets are being drained
    mode: Mode = Mode.RUNNING
    counters: Counters | None = None  # as last sampled
    rate: int | None = None  # where it rents: what the instance really costs for an hour
    billed_from: float | None = None  # and since when, until its outcome
    job: int | None = None  # its number in the engine's own queue
    cpu_ids: tuple[int, ...] = ()  # which of its node's CPUs it holds
    oom_kills: int = 0  # how many of its processes the kernel has killed for memory so far


@dataclass(frozen=True, slots=True)
class Build:
    name: str  # as `Launch.built_image` will have it
    recipe: Recipe
    afresh: bool  # no step is taken from an earlier build
    memory: int | None
    millicpus: int | None
    trusted: bool = False  # it is an admin's, who may do as root does


class Chunk(NamedTuple):
    data: bytes
    stderr: bool = False


class Input(NamedTuple):
    offset: int
    data: bytes
    end: bool = False


class Resize(NamedTuple):
    rows: int
    columns: int


class Signal(NamedTuple):
    """`batch` is the work's first process alone, and `steps` is all that srun has started."""

    number: int
    target: Literal["all", "batch", "steps"] = "all"


class TimeLimit(NamedTuple):
    """A new limit, counted from the attempt's start. None lifts it."""

    seconds: float | None


class Notice(NamedTuple):
    """A line from Rota, to go in the work's stderr."""

    text: str


class Switch(NamedTuple):
    """A report follows once the work is in that mode."""

    mode: Mode


class Pace(NamedTuple):
    """Sample at least this often. None goes back to the engine's own rate."""

    seconds: float | None


Message = Input | Resize | Signal | TimeLimit | Notice | Switch | Pace


class Engine(Protocol):
    """Any call may raise Unreachable. Work goes on when the engine is closed or the server dies."""

    @property
    def abilities(self) -> Abilities: ...

    @property
    def storage(self) -> Storage: ...

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def validate(self) -> None:
        """Raises Rejected, with the mend, if no work could run as the pool is set up."""

    async def login(self, account: Account) -> Sequence[str]:
        """Try once more to get in for them. Gives the command that asks them its prompts, or none if they are in."""

    async def drain(self, node: str, reason: str | None) -> None:
        """Close a node to new work, or with no reason open it. Only an engine that places work is asked."""

    async def inventory(self) -> Inventory:
        """The nodes, as freshly as the engine can afford."""

    async def attempts(self) -> Sequence[Report]:
        """Every attempt that it has started and not released, under this server or an earlier one."""

    def events(self) -> AsyncGenerator[Report | Inventory, None]:
        """Every change since the latest call of `attempts`. To resume after a break, call both again."""

    async def start(self, launch: Launch) -> None:
        """Idempotent on the attempt's id. A report follows, unless it raises Rejected."""

    async def stop(self, attempt: AttemptId) -> None:
        """TERM, the grace period, then KILL. An outcome follows, even for an attempt that it never had."""

    async def send(self, attempt: AttemptId, message: Message) -> None:
        """Pass a message to the running work. If there is none, it is dropped."""

    async def enter(self, attempt: AttemptId) -> socket.socket:
        """A passage to the entrance of its first supervisor, for passages.py. Raises Rejected if there is none."""

    def output(self, attempt: AttemptId, offset: int, follow: bool) -> AsyncGenerator[Chunk, None]:
        """The log from `offset`, also after release. `follow` goes on until the processes are gone."""

    async def output_size(self, attempt: AttemptId) -> int: ...

    async def metrics(self, attempt: AttemptId) -> bytes:
        """What the work has reported so far, as supervisor/metrics.py wrote it. Also after release."""

    async def release(self, attempt: AttemptId) -> None:
        """Forget an attempt whose outcome is safely stored, all but its log. Any other is left alone."""

    async def checks(self) -> Sequence[Check]:
        """Which guarantees are in force, and how to get the rest."""


@runtime_checkable
class RentsMachines(Protocol):
    """An engine whose machines can outlast their attempts, and cost money until they are gone."""

    @property
    def unsettled(self) -> bool:
        """It may yet have some to terminate, so its server should stay."""

    def can_adjust(self, pool: Pool) -> bool:
        """Whether it can take these settings while it is open. Raises RotaError for any that it never could."""

    def adjust(self, pool: Pool) -> None: ...

    async def wind_up(self) -> None:
        """Terminates what it can before its pool is removed. Raises Rejected unless none is left."""


@runtime_checkable
class RunsContainers(Protocol):
    """An engine whose containers outlast an attempt, and which builds their images."""

    @property
    def abilities(self) -> Abilities: ...

    async def kept(self) -> Sequence[int]:
        """The runs for which it has one."""

    async def discard(self, run: int) -> None:
        """Remove that of a run that has ended, with its files."""

    def build(self, request: Build) -> AsyncGenerator[str | int, None]:
        """Its output as it comes, and last the image's size. Raises Rejected if a step fails."""

    async def has_image(self, name: str) -> bool: ...

    async def remove_image(self, name: str) -> None: ...
