"""Replies about manifests, and about the services and workflows that they create."""

from enum import StrEnum
from typing import Any, Literal

from rota.model.states import State
from rota.wire.common import Timestamp, TypedDict


class Type(StrEnum):
    """The types of manifest, in the order in which they are applied: each may refer to those above it."""

    TEAM = "team"
    POOL = "pool"
    COMPUTE = "compute"
    LIMITS = "limits"
    DEPOT = "depot"
    CLUSTER = "cluster"
    SERVICE = "service"
    WORKFLOW = "workflow"


class DeletedView(TypedDict):
    type: Type
    name: str


class PartView(TypedDict):
    """One part of a resource, such as a service's replica or a workflow's step."""

    name: str
    state: str
    run: int | None
    reason: str


class StatusView(TypedDict):
    user: str | None
    state: str
    summary: str
    parts: list[PartView]
    warning: str


class AppliedView(TypedDict):
    type: Type
    name: str
    change: Literal["created", "changed", "unchanged"]
    diff: str
    warnings: list[str]
    status: StatusView | None


class ResourceView(TypedDict):
    manifest: dict[str, Any]
    yaml: str
    status: StatusView | None


class ServiceView(TypedDict):
    name: str
    user: str
    state: str
    summary: str
    url: str | None
    public: bool
    revision: int
    wanted: int
    ready: int
    failures: int
    replicas: list[PartView]


class AccessView(TypedDict):
    """The token that opens one service, and a link for a browser."""

    token: str
    link: str


class ExecutionView(TypedDict):
    workflow: str
    number: int
    cause: str
    state: State
    started_at: Timestamp
    ended_at: Timestamp | None
    steps: list[PartView]
