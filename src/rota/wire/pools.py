"""Replies about pools, their nodes and GPUs, cloud offers, and the Slurm clusters that Rota provisions."""

from enum import StrEnum
from typing import Annotated, NotRequired

from rota.model.pools import Backfill, QueueOrder
from rota.wire.common import Schema, TypedDict


class PoolView(TypedDict):
    name: str
    engine: str
    trouble: str | None  # why it cannot be reached
    caution: str | None  # a risk of using this pool
    rents: bool  # it rents cloud machines, at the prices of /offers
    image: str | None
    settings: dict[str, str] | None  # `setup` and the engine's own keys; only admins see them
    order: QueueOrder
    backfill: Backfill
    depth: int
    teams: list[str]
    aliases: list[str]
    budget: float | None
    prices: dict[str, float]
    unused_prices: list[str]  # the models that have a price, and no slot in the pool


class ChangedPoolView(PoolView):
    warnings: list[str]


class GpuProcessView(TypedDict):
    pid: int
    memory: int | None
    name: NotRequired[str | None]
    user: NotRequired[str | None]
    run_id: NotRequired[int | None]


class SlotView(TypedDict):
    """A GPU or a MIG instance, with the run that holds it."""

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
    processes: list[GpuProcessView]


class NodeView(TypedDict):
    name: str
    pool: str
    state: str
    trouble: str | None  # why it takes no new run
    notes: list[str]
    labels: dict[str, str]
    taints: list[str]
    cpus: float
    cpus_held: float
    memory: int
    memory_held: int
    slots: list[SlotView]


class OfferView(TypedDict):
    pool: str
    type: str
    region: str
    gpus: int
    gpu_model: str | None
    cpus: float
    memory: int
    spot: bool
    price: float  # credits an hour


class Role(StrEnum):
    LOGIN = "login"
    SCHEDULER = "scheduler"
    COMPUTE = "compute"


class OperationView(TypedDict):
    """A change to a provisioned cluster, with its progress so far."""

    title: str
    lines: NotRequired[list[str]]
    done: NotRequired[Annotated[bool, Schema(default=False)]]
    error: NotRequired[str | None]
    draining: NotRequired[Annotated[bool, Schema(default=False)]]  # it only waits for jobs, so another may replace it


class HostView(TypedDict):
    name: str
    target: str
    address: str
    roles: list[Role]
    hardware: str
    state: str
    notes: list[str]


class ClusterView(TypedDict):
    name: str
    state: str
    trouble: str | None  # why its people, limits or jobs are not being synchronized
    slurm_version: str
    shared: str
    hosts: list[HostView]
    operation: OperationView | None  # the latest, since the server started
