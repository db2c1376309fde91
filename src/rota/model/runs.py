"""Runs and their attempts."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from rota.model.arrays import Indices
from rota.model.names import UNNAMED
from rota.model.nodes import Share
from rota.model.requests import Dependencies, Grant, Kind, Request, RunRef
from rota.model.samples import GpuUse
from rota.model.states import State

FIRST_ID = 1000  # scripts make port numbers from an id's last four digits
ATTEMPTS_A_PAGE = 8


class AttemptId(NamedTuple):
    run: int
    number: int

    def __str__(self) -> str:
        return f"{self.run}.{self.number}"


class Cause(StrEnum):
    """Why an attempt's processes are gone, as its engine saw it."""

    EXITED = "exited"
    STOPPED = "stopped"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"  # the disk guard killed it
    LAUNCH_FAILED = "launch_failed"
    LOST = "lost"
    REQUEUED = "requeued"  # by the job itself, or by an engine that cannot go on with this attempt
    UNKNOWN = "unknown"  # the work may have finished, so it is not run again unasked


class Mode(StrEnum):
    """What a reservation's processes are to do while its attempt holds its instance."""

    RUNNING = "running"
    PAUSED = "paused"
    VACANT = "vacant"  # it has no processes


@dataclass(frozen=True, slots=True)
class Outcome:
    """How an attempt's processes ended, as its engine reports it."""

    cause: Cause
    at: float
    exit_code: int | None = None  # 128 plus the signal, where one killed it
    signal: int | None = None
    detail: str = ""
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    remark: str = ""  # a note about its outputs, however it ended
    outputs_safe: bool = False  # its outputs have been moved out of an uploaded job's folder
    drained: bool = False  # stage-out is done: its buckets, if any, have all that it wrote
    unsent: str = ""  # why stage-out failed, which fails the run
    held_up: float = 0  # seconds for which a full disk kept its output waiting, which are not charged
    score: float | None = None  # the last value that a sweep's trial reported for its metric
    no_gpu: bool = False  # it was not started, because it could have used no GPU
    broken_node: str = ""  # the node at fault for that, unless only its owner is kept from the GPUs


@dataclass(frozen=True, slots=True)
class Ending:
    """What becomes of a run when its attempt is over. PENDING requeues it, and STOPPED keeps it for a later start."""

    state: State
    reason: str
    backoff: bool = False  # another attempt at once would probably end the same way; see attempts/backoff.py


@dataclass(frozen=True, slots=True)
class Step:
    """The tasks that one srun started. Its exit code is the highest of theirs."""

    id: int
    name: str
    tasks: int
    cpus: int
    started_at: float
    ended_at: float | None = None
    exit_code: int | None = None  # 128 plus the signal, where one killed it
    signal: int | None = None
    out_of_memory: bool = False
    peak_memory: int | None = None  # of all its tasks on the first node


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try of a run. A requeue makes a new one."""

    id: AttemptId
    admitted_at: float
    shares: tuple[Share, ...] = ()  # empty until an engine that places work itself has done so
    token: str = ""  # hashed
    rate: int = 0  # millionths of a credit for an hour, fixed when it is admitted
    held: int = 0  # the millionths of its payer's credits that it holds
    idle: float | None = None  # seconds for which its GPUs did nothing; None if they gave no reading
    accepted: bool = False  # the engine has reported on it
    started_at: float | None = None
    stop: Ending | None = None  # Rota has asked for it to end, and this is why
    outcome: Outcome | None = None
    ending: Ending | None = None  # how the attempt itself ended, even where the run went on
    retimed: bool = False  # its run's time limit has changed since it was admitted
    steps: tuple[Step, ...] = ()  # the latest, where it had very many
    gpu_use: GpuUse | None = None
    mode: Mode | None = None  # the mode that was last asked of it
    held_until: float | None = None  # when a vacant attempt gives up its instance
    kept_until: float | None = None  # it is not stopped for idleness before this
    billed_from: float | None = None  # when its rented machines were launched
    job: int | None = None  # its number in its engine's own queue
    oom_kills: int = 0  # how many of its processes the kernel has killed for memory
    cpu_ids: tuple[int, ...] = ()  # which of its node's CPUs it holds, where its engine knows
    vacated_at: float | None = None  # since when it has been vacant
    vacant_seconds: float = 0  # for which it was vacant before that
    boot: str = ""  # on the server's own machine: the id of the boot in which it was admitted
    waived_rate: int = 0  # what `rate` was, if it is not charged because it could have used no GPU

    @property
    def charged_from(self) -> float | None:
        return self.billed_from or self.started_at

    def run_seconds(self, now: float) -> float | None:
        """Return for how long it has had processes, or None if it never started."""
        if self.started_at is None:
            return None
        end = self.vacated_at or (self.outcome.at if self.outcome else now)
        return max(end - self.started_at - self.vacant_seconds, 0)


@dataclass(frozen=True, slots=True)
class Search:
    """A filter on runs. A run must match every field that is given, by any one of its values."""

    runs: Sequence[RunRef] = ()  # an array brings its tasks, and a task its array
    users: Sequence[str] = ()
    names: Sequence[str] = ()
    pools: Sequence[str] = ()
    teams: Sequence[str] = ()
    since: float | None = None  # it had not ended before this
    until: float | None = None  # it had been submitted by this


class Hold(StrEnum):
    """Who or what keeps a pending run out of the queue."""

    OWNER = "owner"
    ADMIN = "admin"
    RULES = "rules"  # the limits or permissions no longer allow it, and its reason says why
    RESTORED = "restored"  # it was live in a backup, and may have run since


@dataclass(frozen=True, slots=True)
class Progress:
    """How far an array has come. A task becomes a run only when it starts or someone names it."""

    unmade: Indices
    ended: Mapping[State, int] = field(default_factory=dict)
    exit_code: int | None = None  # the highest so far
    started_at: float | None = None
    cancelled: str | None = None  # the reason, once the rest will never be made
    cancelled_at: float | None = None
    scores: Mapping[int, float] = field(default_factory=dict)  # of a sweep's trials that completed, by index

    @property
    def failed(self) -> int:
        """How many of its tasks have ended without completing."""
        return sum(count for state, count in self.ended.items() if state is not State.COMPLETED)


class Rejoining(NamedTuple):
    """The place at the back of the queue of a run that asked for another attempt.

    One that lost its attempt keeps its old place.
    """

    behind: int  # the newest run's id
    at: float


@dataclass(frozen=True, slots=True)
class Run:
    """A job, reservation or service: anything that holds resources or waits for them."""

    id: int
    owner: int
    user: str
    request: Request
    grant: Grant
    submitted_at: float
    environment: str  # the digests of its payload
    script: str | None = None
    key: str | None = None  # makes a retried submit find this run
    state: State = State.PENDING
    reason: str = ""  # empty while the reason is the planner's to give
    hold: Hold | None = None
    awaiting: Dependencies = field(default_factory=Dependencies)
    not_before: float | None = None  # it joins the queue at this time, which clears it
    attempts: tuple[Attempt, ...] = ()
    attempt_pages: tuple[str, ...] = ()  # digests of the pages of earlier attempts, which are stored apart
    retries_used: int = 0
    rejoined: Rejoining | None = None
    cancelled_by: str | None = None  # where a person asked for that
    ended_at: float | None = None
    progress: Progress | None = None  # set on an array, which has tasks in place of attempts
    task: RunRef | None = None  # set on a task: its array and index
    slurm_job: int | None = None  # set on one that was given to Slurm and not to Rota, which only follows it

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that is not over yet."""
        return self.attempts[-1] if self.attempts and not self.attempts[-1].outcome else None

    @property
    def unpaged_attempts(self) -> tuple[Attempt, ...]:
        return self.attempts[ATTEMPTS_A_PAGE * len(self.attempt_pages) :]

    def with_attempt(self, attempt: Attempt) -> "Run":
        """Return the run with a newer version of its latest attempt."""
        return replace(self, attempts=(*self.attempts[:-1], attempt))

    @property
    def unadmitted(self) -> int:
        """How many attempts it is waiting to start: 0 or 1, or for an array the number of tasks not yet made."""
        if self.progress:
            return 0 if self.progress.cancelled else len(self.progress.unmade)
        return int(self.state is State.PENDING and not self.attempt)

    @property
    def latest(self) -> Attempt | None:
        """The latest attempt, or None while the run waits for another."""
        return self.attempts[-1] if self.attempts and not self.unadmitted else None

    @property
    def started_at(self) -> float | None:
        if self.progress:
            return self.progress.started_at
        return self.latest.started_at if self.latest else None

    @property
    def waiting_since(self) -> float | None:
        """When it last joined the queue, or None if it is not waiting."""
        if self.state is not State.PENDING:
            return None
        left_at = [each.outcome.at for each in self.attempts[-2:] if each.outcome]
        return max([self.submitted_at, self.rejoined.at if self.rejoined else 0, *left_at])

    def run_seconds(self, now: float) -> float | None:
        """Return for how long it has run, or None if it has not.

        That is a job's latest attempt, all the attempts of a reservation, or the time since an array's first start.
        """
        if self.progress:
            return self.started_at and max((self.ended_at or now) - self.started_at, 0)
        attempts = self.attempts if self.request.kind is Kind.RESERVATION else [self.latest] if self.latest else []
        lengths = [length for each in attempts if (length := each.run_seconds(now)) is not None]
        return sum(lengths) if lengths else None

    @property
    def exit_code(self) -> int | None:
        if not self.state.ended:
            return None
        if self.progress:
            return self.progress.exit_code
        return self.latest.outcome.exit_code if self.latest and self.latest.outcome else None

    @property
    def score(self) -> float | None:
        """The score of a sweep's trial, if it completed."""
        if self.state is State.COMPLETED and self.latest and self.latest.outcome:
            return self.latest.outcome.score
        return None

    @property
    def remark(self) -> str:
        return self.latest.outcome.remark if self.latest and self.latest.outcome else ""

    @property
    def restarts(self) -> int:
        """How often it went back to the queue after it had started."""
        earlier = self.attempts[:-1] if self.latest else self.attempts
        return sum(attempt.started_at is not None for attempt in earlier)

    @property
    def dormant(self) -> bool:
        """Whether it is stopped and holds nothing, so that nothing happens to it until someone asks."""
        return self.state is State.STOPPED and not self.attempt

    @property
    def spent(self) -> int:
        """The seconds of its time limit that earlier attempts used. Each attempt of a job has the whole limit."""
        attempts = self.attempts if self.request.kind is Kind.RESERVATION else ()
        return round(sum(each.outcome.at - each.started_at for each in attempts if each.outcome and each.started_at))

    @property
    def total_time(self) -> int | None:
        """Its time limit, with what a reservation used of it before it last stopped."""
        if not self.grant.time or self.request.kind is not Kind.RESERVATION:
            return self.grant.time
        ending = self.attempts[-1].ending if self.attempts else None
        ended_it = self.state is State.TIMEOUT or (ending and ending.state.ended)  # and so was not taken off the grant
        return self.grant.time + (replace(self, attempts=self.attempts[:-1]) if ended_it else self).spent

    @property
    def label(self) -> str:
        return str(self.task or self.id)

    @property
    def handle(self) -> str:
        """What its owner types to refer to it: a reservation's name, or else its id."""
        named = self.request.kind is Kind.RESERVATION and self.request.name != UNNAMED
        return self.request.name if named else self.label

    @property
    def anew(self) -> str:
        """The command that makes a reservation with the same name, GPUs, image and pool."""
        request, gpus = self.request, self.request.gpus
        words = ["rota", "reserve"] if self.handle == self.label else ["rota", "deploy", self.handle]
        if gpus.count:
            words += ["--gpus", f"{gpus.model}:{gpus.count}" if gpus.model else str(gpus.count)]
        if request.image:
            words += ["--image", request.image]
        if request.pool:
            words += ["--pool", request.pool]
        return shlex.join(words)

    @property
    def title(self) -> str:
        """Return its name and id, in a form that can begin a sentence."""
        return f"Run {self.label}" if self.handle == self.label else f"{self.handle} (run {self.id})"


_SHARED_RUN_FIELDS = ("user", "grant", "environment", "script", "awaiting")
_SHARED_REQUEST_FIELDS = (
    *("name", "folder", "submitted_in", "script_path", "shipment", "redirects", "image", "mounts"),
    *("gpus", "tasks", "sizing", "after", "window", "ulimits"),
)


def share_parts(run: Run) -> Run:
    """Replace a run's fields with equal objects that other runs already use, and return the run.

    This halves the memory that a long queue takes. Changing the frozen run in place is safe, since no value changes.
    """
    for whole, names in ((run, _SHARED_RUN_FIELDS), (run.request, _SHARED_REQUEST_FIELDS)):
        for name in names:
            if (part := getattr(whole, name)) is not None:
                object.__setattr__(whole, name, _interned(part))
    return run


@lru_cache(maxsize=4096, typed=True)
def _interned(part: object) -> object:
    return part
