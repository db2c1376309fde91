"""The server's settings from config.toml. A part reads them as `core[Settings]`."""

from collections.abc import Sequence
from dataclasses import dataclass

from rota.model.sizes import MAX_QUEUED
from rota.model.storage.registries import SiteRegistry
from rota.planner.snapshot import DEFAULT_HALF_LIFE
from rota.server.attempts.stage_out import DEFAULT_DEADLINE
from rota.server.features.notifications.channels import NO_CHANNELS, Channels
from rota.server.people.sign_in.model import Provider
from rota.server.pools.enforcement import MakeBarrier
from rota.server.runs.submit.environments import DEFAULT_KEEP


@dataclass(frozen=True)
class Settings:
    shared: bool = False
    groups: Sequence[str] = ()  # Unix groups whose members are enrolled at first use
    grace: float | None = None  # seconds from TERM to KILL; with None, it depends on how the run was submitted
    half_life: float = DEFAULT_HALF_LIFE
    default_pool: str | None = None  # the first built-in pool is the default until this one exists
    drain_deadline: int = DEFAULT_DEADLINE  # seconds that a run waits for its stage-out to buckets
    channels: Channels = NO_CHANNELS
    provider: Provider | None = None
    registry: SiteRegistry | None = None
    keep_logs: float | None = None  # seconds from a run's end; None keeps them for ever
    keep_environments: int = DEFAULT_KEEP  # seconds from a run's end
    make_barrier: MakeBarrier | None = None
    max_queued: int = MAX_QUEUED
