"""The spool: one attempt's folder, which is all that a supervisor and a server share.

    spec        what to run, written by the engine and removed at release
    status      its state, written only by the supervisor, which also touches it at each heartbeat
    log         stdout and stderr, byte for byte
    log.stderr  which ranges of the log were stderr, for an attached run
    reported    the file that the job appends its metrics to
    metrics     the supervisor's copy of those; see supervisor/metrics.py
    control     the supervisor's socket, which speaks lines of JSON
    boot        on the server's own machine, a link to the id of the boot in which it was launched
    entrance    the exec server's socket, for commands and connections; see exec/
    steps       its socket for srun, the only one that the job's owner can reach
    buckets     the plan for them; see buckets/
    steps.json  the latest steps, which are part of the status but have no room set aside
    script/     the copy of the job's script
    token       the attempt's credential
    *.tar.gz    the job's uploaded folder, and its outputs; see supervisor/uploads.py

A job may read its script and token, but cannot write in the folder, so a root server can trust the
status. Servers adopt the supervisors of earlier releases: fields may be added, with defaults, and
anything else takes a new VERSION.
"""

from __future__ import annotations

import json
import os
import socket
import struct
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Iterator, TypeVar

from rota.node.channel import encode
from rota.slurm_syntax import logs

VERSION = 1
STDERR_RANGE = struct.Struct("!QQ")
BUILD_IDS = 1 << 16  # the uids, and the gids, of a build's user namespace

# The status file has its full size from the start and is overwritten in place, so a full disk cannot lose it.
_STATUS_SIZE = 4096
_LEAST_CLOCK_JUMP = 1  # seconds. A smaller jump may be only the time between two readings.

T = TypeVar("T")


@dataclass(frozen=True)
class Identity:
    uid: int
    gid: int
    groups: list[int]


@dataclass(frozen=True)
class Hierarchy:
    """A cgroup under which Rota may make its own, and the controllers to use there."""

    path: str
    version: int
    controllers: list[str]


@dataclass(frozen=True)
class Files:
    """Paths that take the place of the standard streams. With no stderr, it shares stdout's."""

    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    append: bool = False

    def expanded(self, variables: dict[str, str]) -> Files:
        """Return a copy in which the patterns in the names, such as %j, are filled in."""
        names = (self.stdin, self.stdout, self.stderr)
        stdin, stdout, stderr = (name and logs.expand(name, variables) for name in names)
        return Files(stdin, stdout, stderr, self.append)


@dataclass(frozen=True)
class EarlySignal:
    """A signal that warns the job of its time limit, as with sbatch --signal."""

    number: int
    seconds: float  # before the time limit
    target: str


@dataclass(frozen=True)
class Node:
    """The attempt's share of a node, for steps to divide."""

    name: str
    cpus: int
    gpus: list[int]  # as the node numbers them
    address: tuple[str, int] | None = None  # where its supervisor listens for the others' sruns


@dataclass(frozen=True)
class Bind:
    """A folder or file of the node, which the work sees at `target`. It is opened as the work's owner."""

    source: str
    target: str
    read_only: bool = False
    standard: bool = False  # Rota chose the target, and the source is made if it is missing


@dataclass(frozen=True)
class Network:
    """A container's own network. See isolation/network.py."""

    program: str  # the path of slirp4netns
    published: list[int] = field(hash=False)


@dataclass(frozen=True)
class Container:
    """A running container, for the job to join."""

    pid: int  # of its first process
    mounts: int  # the number of its mount namespace
    passwd: str  # the owner's line for /etc/passwd
    groups: str  # the owner's lines for /etc/group
    network: Network | None = None  # None leaves it the machine's


@dataclass(frozen=True)
class BuildPlan:
    """What makes an attempt an image build. Its command is `buildah build`, without the context. See builds/."""

    socket: str  # the daemon's
    tag: str  # for the result
    labels: dict[str, str]
    cache: str  # the folder of its owner's build cache
    first_id: int  # of the range that the cache's files may have
    bases: dict[str, str]  # the ids of the daemon's images, by the names that the Dockerfile has for them
    relatives: list[str]  # the daemon's images with which the result may share layers
    context: str | None = None  # the folder that COPY reads


@dataclass(frozen=True)
class PortFilter:
    """Who may connect to the attempt's ports. See isolation/ports.py."""

    uid: int
    published: list[int]  # the ports that are open to everyone
    uid_offset: int  # of sk_uid in this kernel's struct sock


@dataclass(frozen=True)
class Spec:
    """What a supervisor is to run on one node, and under which limits."""

    name: str
    command: list[str]  # empty on a node that only runs steps
    folder: str
    environment: dict[str, str]
    version: int = VERSION
    umask: int = 0o022
    identity: Identity | None = None  # None stays as the supervisor's own user
    attachment: str = "none"  # or "pipes" or "terminal"
    window: list[int] = field(default_factory=lambda: [24, 80])
    time: float | None = None
    grace: float = 10
    heartbeat: float = 60
    sample_every: float = 10
    memory: int | None = None
    processes: int | None = None
    cores: list[int] = field(default_factory=list)
    cgroups: list[Hierarchy] = field(default_factory=list)
    denied_devices: list[list[int]] = field(default_factory=list)  # major and minor
    denied_files: list[str] = field(default_factory=list)  # device files, for Landlock to close
    sandbox: list[str] = field(default_factory=list)  # a command that runs the job as its only child
    entry: list[str] = field(default_factory=list)  # a prefix for each command that the exec server runs
    limits: list[list[int]] = field(default_factory=list)  # a resource, and its soft limit
    slurm_variables: dict[str, str] = field(default_factory=dict)  # for srun's tasks, where the work gets none itself
    files: Files | None = None
    early_signal: EarlySignal | None = None
    nodes: list[Node] = field(default_factory=list)
    rank: int = 0  # this node's index in `nodes`
    secret: str = ""  # for the step servers' ports; the same on each node
    binds: list[Bind] = field(default_factory=list)
    container: Container | None = None
    build: BuildPlan | None = None
    port_filter: PortFilter | None = None
    shared_memory: int | None = None  # the size of its own /dev/shm. None leaves it the machine's.
    runtime_folder: str = field(default_factory=lambda: f"/tmp/rota-run-{os.urandom(5).hex()}")
    temporary_folder: str = ""  # to make, and name in TMPDIR
    needs_gpu: bool = False  # it fails at once if this node has none that it could use


_PARTS_OF_SPEC = {
    "identity": Identity,
    "files": Files,
    "early_signal": EarlySignal,
    "container": Container,
    "build": BuildPlan,
    "port_filter": PortFilter,
}


@dataclass(frozen=True)
class Step:
    id: int
    name: str
    tasks: int
    cpus: int
    started_at: float
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    out_of_memory: bool = False
    peak_memory: int | None = None  # of its tasks on this node


@dataclass(frozen=True)
class Counters:
    """A sample of the job's activity. The first four fields count from the attempt's start."""

    seconds: float
    cpu_seconds: float
    io_bytes: int
    keystrokes: int
    memory: int
    gpu_open: bool
    partial: bool  # some of its work is out of this supervisor's sight


@dataclass(frozen=True)
class Status:
    """An attempt's state on one node, as its supervisor reports it."""

    version: int = VERSION
    pid: int | None = None  # the supervisor's
    boot: str | None = None
    started_at: float | None = None
    started_uptime: float | None = None  # the same moment, by a clock that nobody can set
    note: str = ""
    cause: str | None = None  # set once every process is gone
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None  # of all its processes together
    oom_kills: int = 0  # how many of them the kernel has killed for memory so far
    held_up: float = 0  # seconds for which a full disk kept its output waiting
    score: float | None = None  # the last value of the metric that its sweep goes by
    no_gpu: bool = False  # it was not started, because it could have used no GPU
    broken_node: str = ""  # this node's name, if that would be so for everyone
    finishing: str | None = None  # the cause, during the stage-out of its buckets
    unsent_in: str = ""  # the folder that may hold writes that are not uploaded yet
    sending: str = ""  # a sentence on the progress of those uploads
    steps: list[Step] = field(default_factory=list)
    mode: str = "running"  # see supervisor/modes.py
    counters: Counters | None = None
    job: int | None = None  # where Slurm started it: its id there
    nodes: str = ""  # and the host list that it was given
    stepped: bool = False  # and whether Slurm's srun has been seen in it

    def started_now(self) -> Status:
        return replace(self, started_at=time.time(), started_uptime=_uptime())

    def ended_now(self) -> Status:
        """Return a copy that ends now.

        If the clock was set meanwhile, the start moves with it, so that the duration stays true.
        """
        now, started_at = time.time(), self.started_at
        if started_at and self.started_uptime:
            by_uptime = now - (_uptime() - self.started_uptime)
            started_at = by_uptime if abs(by_uptime - started_at) > _LEAST_CLOCK_JUMP else started_at
        return replace(self, started_at=started_at, ended_at=now)


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def load(kind: type[T], data: dict[str, Any]) -> T:
    """Build a dataclass from a dict, ignoring the fields that a later release has added."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in data.items() if name in known})


def load_status(data: dict[str, Any]) -> Status:
    counters = data.get("counters") and load(Counters, data["counters"])
    return load(Status, {**data, "counters": counters, "steps": [load(Step, each) for each in data.get("steps", ())]})


def encode_status(status: Status) -> bytes:
    return encode({**vars(status), "steps": []}).ljust(_STATUS_SIZE)


@lru_cache(1)
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def write(self, name: str, data: bytes, owner: Identity | None = None, mode: int = 0o600) -> None:
        with open(os.open(self.file(name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            if owner:
                os.fchown(file.fileno(), owner.uid, owner.gid)
            file.write(data)

    def swap(self, name: str, data: bytes, *, sync: bool) -> None:
        """Replace a file atomically.

        With `sync`, a reader finds the old contents or the new even after a power loss.
        """
        with open(self.file(f"{name}.new"), "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(file.name, self.file(name))

    def size(self, name: str) -> int:
        return os.path.getsize(path) if os.path.exists(path := self.file(name)) else 0

    def prepare(self, spec: Spec) -> None:
        self.write("spec", encode(spec))
        self.write("log", b"")
        self.write("status", encode_status(Status()))

    def spec(self) -> Spec:
        with open(self.file("spec")) as file:
            data = json.load(file)
        if network := (data.get("container") or {}).get("network"):
            data["container"]["network"] = load(Network, network)
        for name, kind in _PARTS_OF_SPEC.items():
            data[name] = data.get(name) and load(kind, data[name])
        data["cgroups"] = [load(Hierarchy, each) for each in data["cgroups"]]
        data["nodes"] = [load(Node, each) for each in data.get("nodes", ())]
        data["binds"] = [load(Bind, each) for each in data.get("binds", ())]
        return load(Spec, data)

    def grace(self) -> float:
        """Return the spec's grace period, or 0 if the spec is damaged or has been removed."""
        try:
            return float(self.spec().grace)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return 0

    def status(self) -> Status:
        """Read the status. One with no pid belongs to work that never started."""
        return load_status({**self._read("status", {}), "steps": self._read("steps.json", [])})

    def _read(self, name: str, otherwise: object) -> Any:
        try:
            with open(self.file(name)) as file:
                return json.load(file)
        except (FileNotFoundError, ValueError):
            return otherwise

    def write_status(self, status: Status, *, sync: bool = False) -> None:
        if status.steps:
            with suppress(OSError):
                self.write("steps.json", encode(status.steps))
        fd = os.open(self.file("status"), os.O_WRONLY)
        try:
            os.write(fd, encode_status(status))
            if sync:
                os.fsync(fd)
        finally:
            os.close(fd)

    def beat(self) -> None:
        os.utime(self.file("status"))

    def last_beat(self) -> float:
        """Return when the supervisor was last known to be alive."""
        return os.stat(self.file("status")).st_mtime

    @contextmanager
    def address(self, name: str = "control") -> Iterator[str]:
        """Yield a short path to a socket in the spool, since its real one may pass the limit of 107 bytes."""
        folder = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{name}"
        finally:
            os.close(folder)

    def listen(self, name: str = "control", owner: Identity | None = None) -> socket.socket:
        """Create a listening socket in the spool.

        Whoever holds the control socket is the attempt's supervisor, so connections are refused once that is dead.
        """
        listener = socket.socket(socket.AF_UNIX)
        with self.address(name) as address:
            listener.bind(address)
            os.chmod(address, 0o600)
            if owner:
                os.chown(address, owner.uid, owner.gid)
        listener.listen(128)
        return listener
