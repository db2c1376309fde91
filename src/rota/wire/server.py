"""Replies about the server itself: its status, health checks and audit log."""

from typing import NotRequired

from rota.model.checks import Health
from rota.wire.common import Timestamp, TypedDict


class ServerView(TypedDict):
    host: str
    pid: int
    url: str
    home: str
    version: str
    shared: bool
    user: str
    admin: bool
    live_runs: int
    config_changed: bool  # since the server read it


class AuditView(TypedDict):
    id: int
    at: Timestamp
    actor: str
    action: str
    target: str
    detail: str


class HealthView(TypedDict):
    status: str


class CheckView(TypedDict):
    """One line of `rota doctor`."""

    name: str
    status: Health
    detail: str
    mend: NotRequired[str | None]  # how to fix it
