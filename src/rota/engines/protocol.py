"""What an engine must do, and the values that pass between it and the server.

tests/engines/test_contract.py holds every engine to this.
"""

import socket
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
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
from rota.model.storage.mounts import Mount, MountKind
from rota.model.storage.registries import Login, repository_of
from rota.model.storage.volumes import Backing, Volume
from rota.model.storage.workspaces import Artifact, Sharing
from rota.node.buckets.plans import BucketSpec
from rota.storage.guard.client import DiskGuard

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"  # the PATH of a job whose submitter sent none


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
    """What an engine can do, by which the server validates requests and drives attempts."""

    places_work: bool = False  # it has its own queue and chooses nodes; otherwise it takes Rota's placement
    rents: bool = False  # it starts machines for each attempt, at the prices of its inventory's market
    attaches: bool = True  # it can pass on input and give a terminal
    images: bool = False
    needs_image: bool = False
    private_ports: bool = False  # each attempt has a network of its own
    takes_sbatch_options: bool = False  # including accounts, and options that Rota does not know
    shared_paths: tuple[str, ...] = ("/",)  # the folders that its nodes see as the server does
    guards_keys: bool = False  # a run's owner cannot get at the credentials of its buckets
    guards_logins: bool = False  # nor at the login with which its image is pulled
    closes_ports: bool = False  # it can close the ports of a replica whose role asks for that
    sets_login_variables: bool = False  # its nodes have their own HOME, USER and LOGNAME
    caution: str = ""  # a risk that whoever adds the pool must be told of

    def sees(self, folder: str) -> bool:
        """Return whether the engine's nodes see the folder as the server does."""
        if "/" in self.shared_paths and folder.startswith("/"):
            return True
        return any(PurePosixPath(folder).is_relative_to(path) for path in self.shared_paths)


@dataclass(frozen=True, slots=True)
class Build:
    """What an engine needs to build an image, beside the request."""

    person: int  # whose cache it uses
    bases: Mapping[str, str]  # how the engine knows each image that the Dockerfile names
    previous: str | None  # and the build that this one replaces


@dataclass(frozen=True, slots=True)
class Launch:
    """Everything that an engine needs to start one attempt."""

    attempt: AttemptId
    account: Account
    request: Request
    grant: Grant
    shares: tuple[Share, ...]  # empty where the engine places work
    environment: Mapping[str, str]  # all but the variables that depend on the node
    script: Script | None
    token: str
    grace: float
    array: Indices | None = None  # all the indices of the array that it is a task of
    setup: str | None = None  # the pool's setup script
    upload: Path | None = None  # the packed submit folder. The engine picks the job's folder, one for all attempts.
    mounts: tuple[Mount, ...] = ()  # those that it asked for, and the standard ones
    built_image: str | None = None  # where the grant's image is one that Rota built: how its engine knows it
    build: Build | None = None
    buckets: tuple[BucketSpec, ...] = ()
    in_buckets: Mapping[str, str] = field(default_factory=dict)  # by a mount's target: its bucket's INDEX[/FOLDER]
    rclone: str | None = None  # the path of the server's rclone
    volumes: Mapping[str, Volume] = field(default_factory=dict)  # those that its mounts name
    sharing: Sharing = field(default_factory=Sharing)  # how its team's and project's files are told apart
    # Its owner's login for each repository that it names. None is for one that only others have used a login for.
    logins: Mapping[str, Login | None] = field(default_factory=dict)

    @property
    def image_login(self) -> Login | None:
        """The login with which the grant's image is pulled."""
        return self.logins.get(repository_of(self.grant.image or "") or "")

    def source_of(self, mount: Mount) -> str:
        """Return where a mount's files come from. For a volume, that is the backing that its engine made."""
        backing = self.volumes[mount.source].backing if mount.kind is MountKind.VOLUME else None
        return backing.source if backing else mount.source

    def moved_to(self, folder: str) -> "Launch":
        """Return the launch as if it had been submitted from that folder."""
        request = replace(self.request, folder=folder, submitted_in=folder)
        return replace(self, request=request, environment={**self.environment, "PWD": folder})


@dataclass(frozen=True, slots=True)
class Report:
    """The state of an attempt: queued until it has a start, and over once it has an outcome.

    A report is the whole state and not a change, so one may be repeated or overtaken. An outcome means that every
    process is gone. An engine that cannot be sure of that gives none.
    """

    attempt: AttemptId
    started_at: float | None = None
    outcome: Outcome | None = None
    shares: tuple[Share, ...] = ()  # where the engine placed it
    note: str = ""  # the engine's own words, on why it waits or what is wrong
    estimated_start: float | None = None
    steps: tuple[Step, ...] = ()
    finishing: Outcome | None = None  # the coming outcome: every process is gone, and stage-out is under way
    mode: Mode = Mode.RUNNING
    counters: Counters | None = None  # as last sampled
    rate: int | None = None  # where it rents: what the instance really costs for an hour
    billed_from: float | None = None  # where it rents: when charging began. It ends at the outcome.
    job: int | None = None  # its number in the engine's own queue
    cpu_ids: tuple[int, ...] = ()  # which of its node's CPUs it holds
    oom_kills: int = 0  # how many of its processes the kernel has killed for memory so far


class Chunk(NamedTuple):
    """A piece of a job's output."""

    data: bytes
    stderr: bool = False


class Input(NamedTuple):
    """A piece of a job's stdin, with its position in the stream."""

    offset: int
    data: bytes
    end: bool = False


class Resize(NamedTuple):
    rows: int
    columns: int


class Signal(NamedTuple):
    """A signal for the work. The target `batch` is its first process alone, and `steps` is all that srun started."""

    number: int
    target: Literal["all", "batch", "steps"] = "all"


class TimeLimit(NamedTuple):
    """A new time limit, counted from the attempt's start. None lifts the limit."""

    seconds: float | None


class Notice(NamedTuple):
    """A line from Rota, to go in the work's stderr."""

    text: str


class Switch(NamedTuple):
    """A request to change the work's mode. A report follows once it is in that mode."""

    mode: Mode


class Pace(NamedTuple):
    """A request to sample the work at least this often. None goes back to the engine's own rate."""

    seconds: float | None


Message = Input | Resize | Signal | TimeLimit | Notice | Switch | Pace


class Storage(Protocol):
    """What an engine keeps beyond an attempt: volumes and artifacts.

    Any call may raise Unreachable or Rejected. An account is that of the volume's maker, or of the run's owner.
    """

    def validate(self, request: Request, image: str | None) -> None:
        """Raise Rejected for a request whose folders and volumes the engine could never mount."""

    async def make_volume(self, volume: Volume, account: Account) -> Backing: ...

    async def locate_volume(self, volume: Volume) -> Backing | None:
        """Return the volume's backing, or None if there is no news. It is called until the backing is settled."""

    async def resize_volume(self, volume: Volume, account: Account) -> Backing | None:
        """Grow a detached volume to the size that its record now has. None leaves its backing as it was."""

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        """Remove the volume with its data. It may be gone already, or only partly made."""

    def artifact_pages(self, run: int, account: Account, parts: list[str]) -> AsyncGenerator[list[Artifact], None]:
        """List the file or the folder at a path in a run's outputs, in pages that are never empty."""

    def read_artifact(self, run: int, account: Account, name: str) -> AsyncGenerator[bytes, None]:
        """Yield the contents of a file in a run's outputs. Raises OSError if there is no such file."""

    async def write_artifact(
        self, run: int, account: Account, name: str, size: int, chunks: AsyncIterator[bytes]
    ) -> None:
        """Write a file atomically in a run's outputs, and make its folders. Raises OSError."""

    async def remove_artifacts(self, run: int, account: Account) -> str:
        """Remove an ended run's outputs folder, which may be gone already. Return a sentence on any part that stays."""


@runtime_checkable
class Guarded(Protocol):
    """Storage on the server's own disk, which runs are kept from filling."""

    guard: DiskGuard


class Engine(Protocol):
    """Runs one pool's attempts.

    Any call may raise Unreachable. Work goes on when the engine is closed or the server dies.
    """

    @property
    def abilities(self) -> Abilities: ...

    @property
    def storage(self) -> Storage: ...

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def validate(self) -> None:
        """Raise Rejected, with a hint at the fix, if no work could run as the pool is set up."""

    async def login(self, account: Account) -> Sequence[str]:
        """Try once more to log in for the account. Return the command that asks its prompts, or none if it is in."""

    async def drain(self, node: str, reason: str | None) -> None:
        """Close a node to new work, or with no reason open it. Only an engine that places work is asked."""

    async def inventory(self) -> Inventory:
        """Return the nodes, as fresh as the engine can afford."""

    async def attempts(self) -> Sequence[Report]:
        """Return a report for every attempt that is started and not released, by this server or an earlier one."""

    def events(self) -> AsyncGenerator[Report | Inventory, None]:
        """Yield every change since the latest call of `attempts`. To resume after a break, call both again."""

    async def start(self, launch: Launch) -> None:
        """Start the attempt, unless that has been done. A report follows, unless this raises Rejected."""

    async def stop(self, attempt: AttemptId) -> None:
        """Send TERM, and KILL after the grace period. An outcome follows, even for an attempt that never started."""

    async def send(self, attempt: AttemptId, message: Message) -> None:
        """Pass a message to the running work. If there is none, it is dropped."""

    async def enter(self, attempt: AttemptId) -> socket.socket:
        """Open a tunnel to the exec endpoint of the attempt's first supervisor, for exec_client.py.

        Raises Rejected if there is none.
        """

    def output(self, attempt: AttemptId, offset: int, follow: bool) -> AsyncGenerator[Chunk, None]:
        """Yield the log from `offset`, also after release. With `follow`, go on until the processes are gone."""

    async def output_size(self, attempt: AttemptId) -> int: ...

    async def metrics(self, attempt: AttemptId) -> bytes:
        """Return the metrics that the work has reported, also after release.

        node/supervisor/metrics.py has their format.
        """

    async def release(self, attempt: AttemptId) -> None:
        """Forget an attempt whose outcome is safely stored, all but its log. Any other is left alone."""

    async def checks(self) -> Sequence[Check]:
        """Return checks for `rota doctor`: which guarantees are in force, and how to get the rest."""


@runtime_checkable
class RentsMachines(Protocol):
    """An engine whose machines can outlast their attempts, and cost money until they are gone."""

    @property
    def unsettled(self) -> bool:
        """Whether there may still be machines to terminate, for which the server should keep running."""

    def can_adjust(self, pool: Pool) -> bool:
        """Return whether these settings can be taken while open. Raises RotaError for any that never could be."""

    def adjust(self, pool: Pool) -> None:
        """Take the settings that `can_adjust` has accepted."""

    async def wind_up(self) -> None:
        """Terminate what machines it can before the pool is removed. Raises Rejected if any is left."""


@runtime_checkable
class RunsContainers(Protocol):
    """An engine whose containers outlast an attempt, and which builds their images."""

    @property
    def abilities(self) -> Abilities: ...

    async def kept(self) -> Sequence[int]:
        """Return the ids of runs that still have a container on this engine."""

    async def push_image(self, name: str, repository: str, login: Login | None) -> None:
        """Push an image that Rota built to a repository, as `latest`. Raises Rejected with the registry's words."""

    async def discard(self, run: int) -> None:
        """Remove the container of a run that has ended, with its files."""

    def require_builder(self) -> None:
        """Raise Rejected, with the fix, if no image can be built."""

    async def prune(self, busy: Collection[int], cleared: Collection[int]) -> None:
        """Remove old build caches, and those of the people in `cleared`. The people in `busy` keep theirs."""

    async def image_size(self, name: str) -> int | None:
        """Return the size of an image that Rota built, or None if it is gone."""

    async def remove_image(self, name: str) -> None: ...
