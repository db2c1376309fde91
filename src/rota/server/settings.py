"""What config.toml says of the server, as its parts read it by `core[Settings]`."""

from collections.abc import Sequence
from dataclasses import dataclass

from rota.model.sizes import MAX_QUEUED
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
    grace: float | None = None  # None goes by how the run was submitted
    half_life: float = DEFAULT_HALF_LIFE
    default_pool: str | None = None  # until there is one of this name, the first built-in one
    drain_deadline: int = DEFAULT_DEADLINE
    channels: Channels = NO_CHANNELS
    provider: Provider | None = None
    keep_logs: float | None = None  # from a run's end; None is for ever
    keep_environments: int = DEFAULT_KEEP  # likewise
    make_barrier: MakeBarrier | None = None
    max_queued: int = MAX_QUEUED
