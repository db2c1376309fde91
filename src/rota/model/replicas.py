"""What marks a run as one of several that are kept up together."""

from dataclasses import dataclass, field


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
    """Kept with the run, so that a new server knows its replicas from their own records."""

    group: str
    revision: str
    ports: tuple[int, ...]  # where it may be listening; with none, it is ready once it runs
    health: Health
    token: str = field(repr=False)  # what it can know Rota's requests by
    closed: bool = False  # its ports are for Rota alone, where its engine can see to that
