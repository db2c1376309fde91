"""The values that the SDK returns: the API's replies as frozen dataclasses, with datetimes and enums.

`rota.wire` describes their fields. A field that a newer server adds is ignored.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from enum import Enum
from functools import cache, partial
from typing import Any, Self

from rota.model.checks import Health
from rota.model.requests import Kind
from rota.model.runs import Cause
from rota.model.states import Awaited, State


@dataclass(frozen=True)
class _Value:
    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        kind: type = cls
        values = {name: data.get(name) for name in _names(kind)}
        for name, read in _readers(kind):
            if values[name] is not None:
                values[name] = read(values[name])
        return cls(**values)


@cache
def _names(kind: type) -> list[str]:
    return [each.name for each in fields(kind)]


@cache
def _readers(kind: type) -> list[tuple[str, Callable[[Any], Any]]]:
    """Return a converter for each field whose type JSON does not have."""
    return [(each.name, read) for each in fields(kind) if (read := _reader(each.type))]


def _reader(kind: Any) -> Callable[[Any], Any] | None:
    if inner := getattr(kind, "__args__", None):  # of a list or an optional
        read = _reader(inner[0])
        return partial(_read_each, read) if read and getattr(kind, "__origin__", None) is list else read
    if kind is datetime:
        return datetime.fromisoformat
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind
    return kind.from_json if isinstance(kind, type) and issubclass(kind, _Value) else None


def _read_each(read: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return [None if value is None else read(value) for value in values]


# The rest is generated from rota.wire by `python -m tests.client.generate_values`. Do not edit it.


@dataclass(frozen=True)
class Tasks(_Value):
    count: int | None
    per_node: int | None
    cpus: int | None
    gpus: int | None


@dataclass(frozen=True)
class Upload(_Value):
    folder: str
    host: str | None
    kept: bool
    remark: str


@dataclass(frozen=True)
class Redirects(_Value):
    stdout: str
    stderr: str | None
    stdin: str | None


@dataclass(frozen=True)
class Step(_Value):
    id: int
    name: str
    tasks: int
    cpus: int
    started_at: datetime
    ended_at: datetime | None
    exit_code: int | None
    signal: int | None
    out_of_memory: bool
    peak_memory: int | None


@dataclass(frozen=True)
class Attempt(_Value):
    number: int
    nodes: list[str]
    started_at: datetime | None
    ended_at: datetime | None
    run_seconds: float | None
    state: State | None
    cause: Cause | None
    exit_code: int | None
    signal: int | None
    reason: str | None
    held_up_seconds: float
    cpu_seconds: float | None
    peak_memory: int | None
    cpu_ids: list[int]
    steps: list[Step]


@dataclass(frozen=True)
class Run(_Value):
    id: int
    name: str
    kind: Kind
    user: str
    team: str | None
    project: str | None
    compute: str | None
    image: str | None
    pool: str
    state: State
    reason: str
    waiting_for: Awaited | None
    waiting_for_limit: str | None
    cancelled_by: str | None
    exit_code: int | None
    restarts: int
    nodes: list[str]
    slots: list[str]
    gpueq: float
    cost: float
    tasks_cost: float | None
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    run_seconds: float | None
    waiting_since: datetime | None
    estimated_start: datetime | None
    node_count: int
    gpus: int
    gpu_model: str | None
    cpus: float
    memory: int
    time: int | None
    total_time: int | None
    tasks: Tasks
    slurm: dict[str, Any] | None
    after: str | None
    begin: datetime | None
    held: bool
    foreground: bool
    requeue: bool
    comment: str | None
    qos: str | None
    account: str | None
    only_nodes: list[str]
    avoid_nodes: list[str]
    preemptible: bool
    publish: list[int]
    array: str | None
    array_left: str | None
    array_at_once: int | None
    array_id: int | None
    array_index: int | None
    script: str | None
    command: list[str] | None
    folder: str | None
    shipment: Upload | None
    redirects: Redirects | None
    gpu_utilization: float | None
    gpu_peak_memory: int | None
    idle_since: datetime | None
    kept_until: datetime | None
    attempts: list[Attempt]


@dataclass(frozen=True)
class Artifact(_Value):
    name: str
    size: int
    modified_at: datetime | None


@dataclass(frozen=True)
class Sample(_Value):
    run: int
    at: datetime
    seconds: float
    cpus: float
    memory: int
    io_rate: int
    gpu_utilization: float | None
    gpu_memory: int | None


@dataclass(frozen=True)
class GpuProcess(_Value):
    pid: int
    memory: int | None
    name: str | None
    user: str | None
    run_id: int | None


@dataclass(frozen=True)
class Slot(_Value):
    uuid: str
    index: int
    model: str
    profile: str | None
    gpueq: float
    simulated: bool
    run: int | None
    user: str | None
    trouble: str | None
    utilization: int | None
    memory_used: int | None
    memory_total: int | None
    processes: list[GpuProcess]


@dataclass(frozen=True)
class Node(_Value):
    name: str
    pool: str
    state: str
    trouble: str | None
    notes: list[str]
    labels: dict[str, str]
    taints: list[str]
    cpus: float
    cpus_held: float
    memory: int
    memory_held: int
    slots: list[Slot]


@dataclass(frozen=True)
class Limit(_Value):
    key: str
    limit: float | None
    used: float | None
    limit_text: str
    used_text: str | None
    applies_to: str
    source: str | None
    until: datetime | None


@dataclass(frozen=True)
class Credits(_Value):
    payer: str
    available: float | None
    held: float
    spent: float
    monthly: float | None
    grants: float
    instead: str | None
    warnings: list[str]


@dataclass(frozen=True)
class Usage(_Value):
    user: str | None
    team: str | None
    project: str | None
    month: str | None
    pool: str | None
    gpu_hours: float
    idle_gpu_hours: float | None
    cpu_hours: float
    cost: float


@dataclass(frozen=True)
class Check(_Value):
    name: str
    status: Health
    detail: str
    mend: str | None


@dataclass(frozen=True)
class Volume(_Value):
    name: str
    pool: str
    size: int
    enforced: bool
    user: str
    team: str | None
    source: str | None
    runs: list[int]
    monthly_cost: float
    note: str
    created_at: datetime | None


@dataclass(frozen=True)
class Amount(_Value):
    bytes: int
    files: int


@dataclass(frozen=True)
class RunStorage(_Value):
    run: int
    logs: int
    outputs: int


@dataclass(frozen=True)
class Storage(_Value):
    user: str | None
    bytes: int
    files: int
    logs: Amount
    outputs: Amount
    scratch: Amount
    workspace: Amount
    images: Amount
    volumes: Amount
    limit: int | None
    largest_runs: list[RunStorage]
    complete: bool
    measured_at: datetime


@dataclass(frozen=True)
class Bucket(_Value):
    name: str
    url: str
    endpoint: str | None
    region: str | None
    teams: list[str]
    users: list[str]
    read_only: bool
    copied: bool
    key_exposed: bool


@dataclass(frozen=True)
class Entry(_Value):
    path: str
    size: int | None
    modified_at: datetime | None


@dataclass(frozen=True)
class RegistryLogin(_Value):
    host: str
    username: str
    user: str | None
    team: str | None
    set_by: str
    set_at: datetime
    warnings: list[str]


@dataclass(frozen=True)
class Secret(_Value):
    name: str
    user: str | None
    team: str | None
    set_by: str
    set_at: datetime


@dataclass(frozen=True)
class Image(_Value):
    name: str
    user: str | None
    team: str | None
    size: int
    built_by: str
    built_at: datetime
