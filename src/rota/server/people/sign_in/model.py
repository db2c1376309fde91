"""Console sessions, and the values of single sign-on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rota.server.core.store.records import setting


@setting("session", key="id")
@dataclass(frozen=True, slots=True)
class ConsoleSession:
    """A browser or a program that someone has signed in to the console."""

    id: str
    person: int
    digest: str
    method: str  # how they signed in
    created_at: float
    expires_at: float
    token: str | None = None  # the id of the token that it was opened with
    holder: str = ""  # who may use it: a uid of this machine, or "network". With none, it opens nothing.


@dataclass(frozen=True, slots=True)
class Provider:
    """The OpenID Connect provider that an admin trusts."""

    issuer: str
    client_id: str
    secret_file: Path | None = None
    label: str = "single sign-on"
    scopes: tuple[str, ...] = ("openid", "email", "profile")
    groups_claim: str = "groups"
    teams: Mapping[str, str] = field(default_factory=dict)  # by group
    trust_email: bool = False  # for a provider that checks addresses and does not say so


@dataclass(frozen=True, slots=True)
class Vouched:
    """A person's identity, as the provider has confirmed it."""

    subject: str  # the issuer, and its lasting id for them
    email: str | None  # only one that it has checked
    groups: frozenset[str]
