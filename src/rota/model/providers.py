"""Single sign-on: the provider that an admin trusts, and what it says of someone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Provider:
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
    subject: str  # the issuer, and its lasting id for them
    email: str | None  # only one that it has checked
    groups: frozenset[str]
