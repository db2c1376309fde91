"""Rota's people and teams, as a cluster is to have them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from rota.model.people import Account

Caps = Mapping[str, Fraction | None]  # by the key of a limit

# Root on the server's machine has this account on the cluster, so that no key of Rota's opens root's.
STAND_IN, STAND_IN_ID = "rota", 64990


@dataclass(frozen=True)
class Member:
    local: Account  # on the server's machine
    group: str  # the name of that account's own
    admin: bool = False
    keys: tuple[str, ...] = ()
    teams: tuple[str, ...] = ()
    barred: frozenset[str | None] = frozenset()  # the teams for which they may start nothing; None is no team
    weight: float = 1
    caps: Caps = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.local.name if self.local.uid else STAND_IN

    @property
    def uid(self) -> int:
        return self.local.uid or STAND_IN_ID

    @property
    def own_group(self) -> tuple[str, int]:
        return (self.group, self.local.gid) if self.local.uid else (STAND_IN, STAND_IN_ID)

    @property
    def unfit(self) -> str | None:
        """Why they can have no account on a cluster."""
        if not all(re.fullmatch(r"[a-z_][a-z0-9_.-]{0,31}", name) for name in (self.name, self.own_group[0])):
            return "Slurm needs names of small letters, digits and _ . -"
        return "that is a system account" if self.uid < 1000 or not self.own_group[1] else None


@dataclass(frozen=True)
class Group:
    name: str
    weight: float = 1
    caps: Caps = field(default_factory=dict)


@dataclass(frozen=True)
class Roster:
    members: tuple[Member, ...]
    teams: tuple[Group, ...] = ()
    left_out: tuple[str, ...] = ()  # each with the reason
