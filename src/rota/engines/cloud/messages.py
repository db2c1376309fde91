"""The messages between the server and the SkyPilot worker. SkyPilot's Python imports this too."""

from dataclasses import dataclass
from enum import StrEnum

OWNER_TAG, ATTEMPT_TAG = "rota-owner", "rota-attempt"


@dataclass(frozen=True)
class LaunchRequest:
    """A request for the machines of one attempt."""

    attempt: str  # as in 1000-1, since not every cloud takes a dot
    type: str
    gpus: dict[str, int]
    spot: bool
    count: int
    disk: int
    image: str | None
    ssh_from: list[str]
    boot: str  # a command for root, at each boot


@dataclass(frozen=True)
class Place:
    """A region and zones in which a launch is tried."""

    region: str
    zones: list[str]
    price: float  # of one machine for an hour


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    user: str
    private: str  # as the attempt's other machines call it


@dataclass(frozen=True)
class Reached:
    """The answer to `reach`: where an attempt's machines are now, and whether they had halted."""

    addresses: list[Address]
    had_halted: bool


@dataclass(frozen=True)
class Found:
    """A machine that has the pool's tag, and is not terminated."""

    attempt: str
    region: str
    zone: str | None
    running: bool


class ErrorKind(StrEnum):
    CAPACITY = "capacity"
    QUOTA = "quota"
    CREDENTIALS = "credentials"
    GONE = "gone"  # some of the machines that were to be reached again
    OTHER = "other"


@dataclass(frozen=True)
class Failure:
    trouble: ErrorKind
    words: str
    clean: bool = False  # it has left no machine behind
