"""A service as its manifest describes it, and as the server stores it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from rota.model.errors import BadInput, quoted
from rota.model.requests import Health, Request, Script
from rota.model.runs import AttemptId
from rota.model.storage.mounts import MountKind, of_kind
from rota.server.core.store.records import setting

MAX_REPLICAS = 100
PROXY_TOKEN = "ROTA_PROXY_TOKEN"  # the variable with the token by which a replica recognises the proxy
RUN_LABEL = re.compile(r"run-[0-9]+(-[0-9]+)?")  # the host name of a single run's port


@dataclass(frozen=True, slots=True)
class Template:
    """What each replica runs. A change to it replaces them all."""

    request: Request
    environment: Mapping[str, str] = field(default_factory=dict)
    health: Health | None = field(default_factory=Health)  # None for one that listens nowhere
    port: int | None = None  # where a program that ignores $PORT listens
    script: Script | None = None

    def require_room_for(self, replicas: int) -> None:
        if replicas > 1 and (volumes := written_volumes(self.request)):
            raise BadInput(f"Volume {min(volumes)} has one writer at a time. Keep to one replica, or add :ro to it.")


@dataclass(frozen=True, slots=True)
class Ingress:
    """Where the proxy serves a service, and whether it asks for a token."""

    path: str
    strips_path: bool = True
    public: bool = False

    def overlaps(self, other: "Ingress") -> bool:
        return f"{self.path}/".startswith(f"{other.path}/") or other.path.startswith(f"{self.path}/")


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    template: Template
    replicas: int = 1
    ingress: Ingress | None = None
    drain: int = 300  # seconds that a retiring replica has to finish its requests


@setting("service", key="service.name")
@dataclass(frozen=True, slots=True)
class Deployment:
    """A service, as the server keeps it."""

    service: Service
    owner: int
    sealed: str  # its token
    revision: int = 1


@setting("opened port", key="label")
@dataclass(frozen=True, slots=True)
class OpenedPort:
    """A port or socket of one attempt that has a host name at the proxy, such as a notebook's."""

    label: str
    attempt: AttemptId
    target: int | str
    sealed: str  # the route's token and the program's own, with a space between


def written_volumes(request: Request) -> set[str]:
    """Return the names of the volumes that a request mounts for writing."""
    return {mount.source for mount in of_kind(MountKind.VOLUME, request.mounts) if not mount.read_only}


def ingress_path(text: str) -> str:
    """Return a service's path in its normal form, or raise BadInput."""
    path = "/" + text.strip().strip("/")
    if len(path) > 200 or not re.fullmatch(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)+", path):
        raise BadInput(f"{quoted(text)} cannot be a service's path. Write it like /files or /models/chat.")
    return path
