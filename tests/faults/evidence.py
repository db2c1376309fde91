"""All that a round of the campaign asked for and saw. The checks read nothing else."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

GPU_PRICE, CPU_PRICE = 36, 3.6
CANNOT_SAVE = 75  # what job.sh exits with when a write to its bucket fails
VOLUME_LINES = 3000  # the last number in each file that a job writes to a volume


@dataclass
class Person:
    name: str
    uid: int
    team: str | None = None  # which then pays
    granted: int | None = None  # to whoever pays
    most_gpus: int | None = None  # by a limit, or by what their credits can hold
    time: str | None = None  # that each of their runs states; such a person keeps to the local pool


@dataclass
class Order:
    """One job or array. Its name is its key too."""

    name: str
    user: str
    pool: str
    gpus: int
    seconds: float
    time: str | None = None
    fate: str = "completed"  # the state that it ends in if it is left alone
    retries: int = 0
    tasks: int = 0
    at_once: int = 0
    after: int | None = None
    bucket: bool = False
    volume: bool = False  # it writes a file to its owner's
    straggler: bool = False  # it leaves a process that ignores SIGTERM
    ids: list[int] = field(default_factory=list)  # one for each time that it was acknowledged


@dataclass
class Ask:
    """A cancel or a requeue that may have been carried out. With an answer, it was acknowledged."""

    verb: str
    run: int
    answer: dict[str, Any] | None = None


@dataclass
class Accident:
    """What befell a run of someone who is not among the people."""

    kind: str  # flood, status, record or account
    run: int
    harm: list[str] = field(default_factory=list)  # that was seen at the time
    starts: int = 0  # how often it had started when its status was damaged


@dataclass
class Entry:
    """A line of the jobs' diary."""

    event: str
    run: int
    turn: int  # among the attempts of its run that started, from 1
    uptime: float
    detail: str

    @classmethod
    def parse(cls, line):
        event, run, turn, uptime, detail = line.split()
        return cls(event, int(run), int(turn), float(uptime), detail)

    @property
    def label(self):
        return f"{self.run}.{self.turn}"


@dataclass
class Evidence:
    database: str
    people: list[Person]

    # While the faults strike.
    orders: dict[str, Order] = field(default_factory=dict)
    asks: list[Ask] = field(default_factory=list)
    surprises: list[str] = field(default_factory=list)  # answers that no fault accounts for
    faults: Counter[str] = field(default_factory=Counter)
    accidents: list[Accident] = field(default_factory=list)
    orphaned: set[str] = field(default_factory=set)  # attempts whose supervisors were killed
    reasons: dict[int, set[str]] = field(default_factory=dict)  # given for each run while it was live
    holdings: set[tuple[str, ...]] = field(default_factory=set)  # the slots that were shown as held at one moment
    stored_in_time: dict[str, bool] = field(default_factory=dict)  # by object, when its job was first seen completed

    # Afterwards.
    runs: dict[int, dict[str, Any]] = field(default_factory=dict)
    accident_runs: dict[int, dict[str, Any]] = field(default_factory=dict)
    diary: list[Entry] = field(default_factory=list)
    logs: dict[int, str] = field(default_factory=dict)  # of each completed job's last attempt
    objects: dict[str, str] = field(default_factory=dict)  # the digest of each in the bucket
    volume_files: dict[str, str] = field(default_factory=dict)  # and of each in a volume, by its name
    usage: dict[str, float] = field(default_factory=dict)  # each person's cost
    credits: dict[str, dict[str, Any]] = field(default_factory=dict)  # of whoever pays for each person
    leftovers: list[str] = field(default_factory=list)
    server_log: str = ""

    def save(self, path):
        path.write_bytes(TypeAdapter(Evidence).dump_json(self, indent=1))

    @classmethod
    def load(cls, path):
        return TypeAdapter(cls).validate_json(path.read_bytes())


def object_key(run, turn):
    return f"{run['name']}/{run['id']}.{turn}"
