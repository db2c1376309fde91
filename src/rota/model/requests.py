"""What someone asks for, `Request`, with its dependencies on other runs, and what they are granted, `Grant`.

Every interface makes the same types.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fractions import Fraction

from rota.model.arrays import Array, Sweep
from rota.model.errors import BadInput, RotaError, TooLarge, quoted
from rota.model.gpus import GpuRequest
from rota.model.limits import DEFAULT, Scope
from rota.model.nodes import Shape, Spill
from rota.model.notifications import Mail
from rota.model.pools import NodeChoice
from rota.model.states import State
from rota.model.storage.images import ImageBuild
from rota.model.storage.mounts import Mount, MountKind
from rota.model.units import parse_count

MAX_CONDITIONS = 1000


@dataclass(frozen=True, slots=True)
class RunRef:
    """A run's id as people type it: `1041`, or `1041_3` for task 3 of array 1041."""

    id: int
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> "RunRef":
        match = re.fullmatch(r"([0-9]{1,18})(?:_([0-9]{1,18}))?", text.strip())
        if not match:
            raise BadInput(f"{quoted(text)} is not a run id. Write it like 1041, or 1041_3 for an array's task.")
        return cls(int(match[1]), int(match[2]) if match[2] else None)

    def __str__(self) -> str:
        return str(self.id) if self.index is None else f"{self.id}_{self.index}"


class When(StrEnum):
    """The kinds of dependency, with Slurm's names as their values."""

    STARTED = "after"
    ENDED = "afterany"
    COMPLETED = "afterok"
    NOT_COMPLETED = "afternotok"
    SAME_TASK_COMPLETED = "aftercorr"

    def verdict(self, state: State, started: bool) -> bool | None:
        """Return whether a run in `state` meets this condition, or None while that is undecided."""
        if self is When.STARTED and started:
            return True
        if not state.ended:
            return None
        if self in (When.STARTED, When.ENDED):
            return True
        completed = state is State.COMPLETED
        return not completed if self is When.NOT_COMPLETED else completed


@dataclass(frozen=True, slots=True)
class Condition:
    when: When
    run: RunRef
    delay: int = 0  # seconds to go on waiting once it is met
    singleton: bool = False  # when that run ends, the condition moves to the previous live run of the same name

    def __str__(self) -> str:
        return f"{self.when}:{self.run}" + (f"+{self.delay // 60}" if self.delay else "")


@dataclass(frozen=True, slots=True)
class Dependencies:
    """The conditions that a run waits for: all of them, or with `any_one`, the first to be met."""

    conditions: tuple[Condition, ...] = ()
    any_one: bool = False
    singleton: bool = False  # also wait for the owner's earlier runs of the same name
    patient: bool = False  # if it can never be met, the run stays pending, as in Slurm, and is not cancelled
    broken_by: int | None = None  # the run because of which it can never be met

    @classmethod
    def parse(cls, text: str, bare: When = When.COMPLETED) -> "Dependencies":
        """Parse Slurm's syntax, in which `,` means all and `?` any. `bare` is what an id alone means."""
        if "?" in text and "," in text:
            raise BadInput("Join dependencies with ',' (all of them) or '?' (any one), not both.")
        too_many = TooLarge(f"A run may depend on at most {MAX_CONDITIONS:,} others.")
        if sum(map(text.count, ",?:")) > 2 * MAX_CONDITIONS:
            raise too_many
        parts = [part.strip() for part in re.split(r"[,?]", text)]
        conditions = [each for part in parts if part != "singleton" for each in _parse_conditions(part, bare)]
        if len(distinct := tuple(dict.fromkeys(conditions))) > MAX_CONDITIONS:
            raise too_many
        singleton = "singleton" in parts
        return cls(distinct, "?" in text and len(distinct) + singleton > 1, singleton)

    def __bool__(self) -> bool:
        return bool(self.conditions)

    def __str__(self) -> str:
        parts = [str(each) for each in self.conditions]
        if self.singleton:
            parts.append("singleton")
        return ("?" if self.any_one else ",").join(parts)

    def given(self, run_id: int, state: State, started: bool) -> "Dependencies | None":
        """Return what is left to wait for now that a run is in `state`, or None if it can never be met."""
        left = []
        for condition in self.conditions:
            verdict = condition.when.verdict(state, started) if condition.run.id == run_id else None
            if verdict is None:
                left.append(condition)
            elif verdict and self.any_one:
                return Dependencies()
            elif not verdict and not self.any_one:
                return None
        return None if self.any_one and self and not left else replace(self, conditions=tuple(left))


def _parse_conditions(part: str, bare: When) -> list[Condition]:
    kind, colon, ids = part.partition(":")
    if not colon:
        return [Condition(bare, RunRef.parse(part))]
    if kind.lower() not in list(When):
        raise BadInput(f"{quoted(kind)} is not a kind of dependency. Use {', '.join(When)} or singleton.")
    return [_parse_condition(When(kind.lower()), each) for each in ids.split(":")]


def _parse_condition(when: When, text: str) -> Condition:
    """Parse one run id with its optional delay: `after:1041+5` is five minutes after the start."""
    run, plus, minutes = text.partition("+") if when is When.STARTED else (text, "", "")
    return Condition(when, RunRef.parse(run.removesuffix("_*")), 60 * parse_count(minutes, 0, 10**6) if plus else 0)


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
    # How it was written, for a real Slurm.
    node_range: bool = False  # most_nodes was given, and not just left open
    gpu_options: tuple[tuple[str, int], ...] = ()  # the name and the count of each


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
    build: ImageBuild | None = None  # set on the build of an image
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
