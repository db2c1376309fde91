"""Replies about limits, credits and usage."""

from rota.wire.common import Timestamp, TypedDict


class LimitView(TypedDict):
    """Sizes are in bytes, durations in seconds and money in credits. A null limit is no limit."""

    key: str
    limit: float | None
    used: float | None
    limit_text: str
    used_text: str | None
    applies_to: str
    source: str | None
    until: Timestamp | None


class CreditsView(TypedDict):
    """With no budget, `available` is null. `spent` is this month's."""

    payer: str
    available: float | None
    held: float
    spent: float
    monthly: float | None
    grants: float
    instead: str | None  # for a user, the team that pays for their runs in their place
    warnings: list[str]


class GrantView(CreditsView):
    summary: str  # what the grant did, in words


class UsageView(TypedDict, total=False):
    """One row of a usage report. Of the first five fields, it has those that the report is grouped by."""

    user: str | None
    team: str | None
    project: str | None
    month: str | None
    pool: str | None
    gpu_hours: float
    idle_gpu_hours: float | None
    cpu_hours: float
    cost: float
