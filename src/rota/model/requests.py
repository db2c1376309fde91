"""What someone asks for, `Request`, and what they are granted, `Grant`. Every interface makes the same types."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from fractions import Fraction

from rota.model.arrays import Array, Sweep
from rota.model.computes import NodeChoice
from rota.model.dependencies import Dependencies
from rota.model.errors import RotaError
from rota.model.gpus import GpuRequest
from rota.model.limits import DEFAULT, Scope
from rota.model.nodes import Shape, Spill
from rota.model.notifications import Mail
from rota.model.storage.mounts import Mount, MountKind

LOGIN = ("/bin/bash", "-lc", 'exec "$@"', "bash")  # before a script's interpreter, gives it a login's environment


class Kind(StrEnum):
    JOB = "job"
    RESERVATION = "reservation"
    SERVICE = "service"


class Attachment(StrEnum):
    """How a run is tied to the client that asked for it. An attached run ends when its client goes."""

    NONE = "none"
    PIPES = "pipes"
    TERMINAL = "terminal"


@dataclass(frozen=True, slots=True)
class Script:
    name: str
    text: str
    interpreter: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Tasks:
    """How `srun` divides the instance unless it is told otherwise. A field is None if it was not asked for."""

    count: int | None = None
    per_node: int | None = None
    cpus: int | None = None  # for each task
    gpus: int | None = None  # for each task


@dataclass(frozen=True, slots=True)
class Sizing:
    """Slurm's indirect ways of asking, which come to amounts for each node once the pool's nodes are known."""

    most_nodes: int = 1  # it takes the fewest that hold it
    gpus_in_all: bool = False  # the request's GPUs are for all its nodes together
    tasks_per_gpu: int | None = None
    least_millicpus: int = 0
    cpus_per_gpu: int | None = None
    overcommit: bool = False  # a node's tasks share the CPUs of one
    memory_per_cpu: int | None = None
    memory_per_gpu: int | None = None
    all_memory: bool = False
    whole_nodes: bool = False


@dataclass(frozen=True, slots=True)
class Redirects:
    """The files for a job's standard streams, as Slurm's name patterns. A relative one is in the job's folder."""

    stdout: str
    stderr: str | None = None  # None shares stdout's file
    stdin: str | None = None
    append: bool = False


@dataclass(frozen=True, slots=True)
class EarlySignal:
    """A signal that warns a job that its time limit is near."""

    number: int
    seconds: int = 60  # before the limit
    batch: bool = False  # for the script's own process; otherwise for its steps


@dataclass(frozen=True, slots=True)
class Upload:
    """The submit folder of a job that runs in a copy of it."""

    folder: str  # as its own machine names it
    host: str | None  # None is the server's
    parcel: str | None  # the copy's digest; None until its client has packed it


@dataclass(frozen=True, slots=True)
class Health:
    """How a replica is checked. Times are in seconds."""

    path: str | None = None  # with none, it is enough that it takes a connection
    period: int = 5
    timeout: int = 5
    failures: int = 3  # in a row, after which it is replaced
    startup: int = 1800  # to pass its first check; a model can take long to load


@dataclass(frozen=True, slots=True)
class Role:
    """What marks a run as a replica: one of several that are kept up together.

    It is stored with the run, so that a new server finds its replicas from their own records.
    """

    group: str
    revision: str
    ports: tuple[int, ...]  # where it may be listening; with none, it is ready once it runs
    health: Health
    token: str = field(repr=False)  # by which the replica can recognise Rota's requests


@dataclass(frozen=True, slots=True)
class Request:
    """A run as it was asked for. None leaves the choice to Rota. CPUs, memory and GPUs are for each node."""

    name: str
    command: tuple[str, ...]  # with a script, its arguments
    folder: str  # empty for the owner's home
    script_path: str | None = None  # where the original is
    kind: Kind = Kind.JOB
    pool: str | None = None
    team: str | None = None
    project: str | None = None
    gpus: GpuRequest = field(default_factory=GpuRequest)
    millicpus: int | None = None
    memory: int | None = None
    nodes: int = 1
    time: int | None = None
    unlimited_time: bool = False  # it asked for no time limit, and did not just leave that out
    array: Array | None = None
    after: Dependencies = field(default_factory=Dependencies)
    retries: int = 0
    preemptible: bool = False
    spill: Spill | None = None
    hold: bool = False
    start: bool = True  # False creates a reservation in the stopped state
    attachment: Attachment = Attachment.NONE
    window: tuple[int, int] = (24, 80)  # a terminal's rows and columns at the start
    umask: int = 0o022
    ulimits: tuple[tuple[str, int], ...] = ()  # the submitter's soft limits, by name; -1 is unlimited
    begin: float | None = None
    requeue: bool = True  # when its node is lost
    tasks: Tasks = field(default_factory=Tasks)
    sizing: Sizing | None = None
    only_nodes: tuple[str, ...] = ()  # with none, any
    avoid_nodes: tuple[str, ...] = ()
    compute: str | None = None
    image: str | None = None
    passed_on: tuple[str, ...] = ()  # sbatch's options that only a real Slurm can obey, each as one word
    account: str | None = None  # a team or its alias; on a server with no teams, only a label
    submitted_in: str = ""  # the folder that it was submitted from
    shipment: Upload | None = None
    redirects: Redirects | None = None
    early_signal: EarlySignal | None = None
    comment: str | None = None
    qos: str | None = None  # only a label, unless the engine is Slurm
    as_slurm: bool = False  # it came through sbatch, srun or salloc
    sweep: Sweep | None = None  # what the tasks of its array try
    mounts: tuple[Mount, ...] = ()
    secrets: tuple[str, ...] = ()  # their names
    publish: tuple[int, ...] = ()  # its ports that everyone may connect to; sorted, with no repeats
    mail: Mail | None = None
    role: Role | None = None  # set on a replica
    queries: bool = False  # it is a query engine, and so may have a compute that is for those

    @property
    def is_slurm_job(self) -> bool:
        """Whether it came through sbatch, srun or salloc, or is a script with #SBATCH lines."""
        return self.as_slurm or self.sizing is not None

    @property
    def movable(self) -> bool:
        """Whether Rota may choose its pool: it names none, and nothing that belongs to one."""
        of_a_pool = any(mount.kind is not MountKind.BUCKET for mount in self.mounts)
        return not (
            of_a_pool or self.pool or self.compute or self.only_nodes or self.passed_on or self.qos or self.account
        )


@dataclass(frozen=True, slots=True)
class Payload:
    """The bulky and private part of a request, which stays on disk until the run starts."""

    environment: Mapping[str, str] = field(default_factory=dict)
    script: Script | None = None
    named: Mapping[str, str] = field(default_factory=dict)  # the part of the environment that was not just inherited


@dataclass(frozen=True, slots=True)
class IgnoredOptions:
    """The warnings, or the refusal, for options that only a real Slurm could obey."""

    warnings: tuple[str, ...] = ()
    refusal: RotaError | None = None


@dataclass(frozen=True, slots=True)
class Grant:
    """A request with every choice made."""

    pool: str
    shape: Shape
    time: int | None  # for one attempt; for a reservation, what its earlier attempts have left
    gpueq: Fraction  # over all nodes; where slots of several weights would do, the most
    team: str | None = None
    project: str | None = None
    payer: Scope = DEFAULT
    nodes: tuple[str, ...] = ()  # the nodes that it may have; with none, any
    image: str | None = None
    compute: str | None = None
    choice: NodeChoice = field(default_factory=NodeChoice)  # the compute's, as it was at submit

    @property
    def payers(self) -> tuple[Scope, Scope]:
        """The run's payer, and its pool, whose own budget it draws on too."""
        return self.payer, Scope("pool", self.pool)
