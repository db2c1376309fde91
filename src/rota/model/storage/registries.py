"""Image registries: their names, and the logins that users, teams and the site have at them."""

import binascii
import re
from dataclasses import dataclass, field
from pathlib import Path

from rota.model.errors import BadInput, quoted
from rota.model.limits import Scope
from rota.model.storage.images import registry_reference

DOCKER_HUB, DOCKER_HUB_API = "docker.io", "registry-1.docker.io"

_DOCKER_HUB_NAMES = ("index.docker.io", "hub.docker.com", "registry.hub.docker.com", DOCKER_HUB_API)
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST = re.compile(rf"{_LABEL}(?:\.{_LABEL}){{0,10}}(?::(?P<port>[1-9][0-9]{{0,4}}))?")


@dataclass(frozen=True, slots=True)
class Login:
    """What a registry is sent."""

    host: str
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class SavedLogin:
    """The record of a login."""

    owner: Scope  # a user or a team
    host: str
    username: str
    sealed: str  # its password, encrypted
    set_by: str
    set_at: float

    @property
    def key(self) -> tuple[str, str, str]:
        return *self.owner, self.host


@dataclass(frozen=True, slots=True)
class GuardedRepository:
    """A repository that a run has had a login for, so that a node's copy of it may be private."""

    name: str  # as `repository_of` writes it


@dataclass(frozen=True, slots=True)
class SiteAccount:
    username: str
    password_file: Path


@dataclass(frozen=True, slots=True)
class SiteRegistry:
    """The registry through which images that were built on the server's machine reach other pools."""

    address: str  # a host, and perhaps a path
    pusher: SiteAccount | None = None
    puller: SiteAccount | None = None  # may only pull, and so can go where a job could read it

    @property
    def host(self) -> str:
        return self.address.partition("/")[0]


def registry_host(text: str) -> str:
    """Return a registry's host and port in their usual form. The address of its API is taken too."""
    host = re.sub(r"^https?://|/(v[12]/?)?$", "", text.strip().lower())
    match = _HOST.fullmatch(host)
    if not (match and re.search("[.:]", host) and int(match["port"] or 0) < 65536):
        shown = re.sub(r"^.*@", "", text)  # a password may come before it
        raise BadInput(
            f"{quoted(shown)} is not a registry's host. Give the host alone, like ghcr.io, docker.io or localhost:5000."
        )
    return DOCKER_HUB if host in _DOCKER_HUB_NAMES else host


def site_address(text: str) -> str:
    """Return a registry's host, with the path under which repositories may be made there."""
    host, slash, path = re.sub(r"^https?://", "", text.strip()).rstrip("/").partition("/")
    address = f"{registry_host(host)}{slash}{path}"
    if repository_of(f"{address}/image") != f"{address}/image":
        raise BadInput(f"{quoted(address)} is not a place in a registry. Write it like registry.example.org/rota.")
    return address


def repository_of(image: str) -> str | None:
    """Return the full name of an image's repository, as in docker.io/library/python, or None if it has none."""
    try:
        repository = registry_reference(image)[0]
    except BadInput:
        return None
    first, slash, path = repository.partition("/")
    host, path = (first.lower(), path) if slash and _is_host(first) else (DOCKER_HUB, repository)
    if host in (DOCKER_HUB, *_DOCKER_HUB_NAMES):
        return f"{DOCKER_HUB}/{path}" if "/" in path else f"{DOCKER_HUB}/library/{path}"
    return f"{host}/{path}"


def docker_config(login: Login) -> dict[str, object]:
    """Return a login as Docker's config.json has it, which kubelets read too."""
    host = "https://index.docker.io/v1/" if login.host == DOCKER_HUB else login.host
    pair = binascii.b2a_base64(f"{login.username}:{login.password}".encode(), newline=False).decode()
    return {"auths": {host: {"auth": pair}}}


def _is_host(word: str) -> bool:
    """Return whether the first part of an image's name is a host, and not a user of Docker Hub."""
    return word == "localhost" or bool(re.search("[.:A-Z]", word))
