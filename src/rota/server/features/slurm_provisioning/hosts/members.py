"""Rota's people, teams and limits as a cluster is to have them, and the sacctmgr commands that set them.

A team is a Slurm account, which has the team's totals. A person's limits span their teams, so those go in a QOS of
their own.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from rota.model.people import Account
from rota.model.units import CORE, MIB
from rota.slurm_syntax.values import NO_TEAM, account_for

Caps = Mapping[str, Fraction | None]  # by the key of a limit

# Root on the server's machine has this account on the cluster, so that no key of Rota's opens root's.
STAND_IN, STAND_IN_ID = "rota", 64990
LISTING = ("sacctmgr", "--noheader", "--parsable2", "list", "associations", "format=account,user")
Association = tuple[str, str]  # an account, and a user or nothing


@dataclass(frozen=True)
class Member:
    """A person who has an account on a cluster."""

    local: Account  # on the server's machine
    group: str  # the name of that account's primary group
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
    def ineligible(self) -> str | None:
        """Why they can have no account on a cluster, or None if they can."""
        if not all(re.fullmatch(r"[a-z_][a-z0-9_.-]{0,31}", name) for name in (self.name, self.own_group[0])):
            return "Slurm needs names of small letters, digits and _ . -"
        return "that is a system account" if self.uid < 1000 or not self.own_group[1] else None


@dataclass(frozen=True)
class Group:
    """A team, with its fair-share weight and its limits."""

    name: str
    weight: float = 1
    caps: Caps = field(default_factory=dict)


@dataclass(frozen=True)
class ClusterMembers:
    members: tuple[Member, ...]
    teams: tuple[Group, ...] = ()
    left_out: tuple[str, ...] = ()  # each with the reason


def read_associations(listing: str) -> set[Association]:
    return {(account, user) for account, _, user in (line.partition("|") for line in listing.splitlines())}


def orders(given: ClusterMembers, existing: Collection[Association]) -> Iterator[str]:
    """Yield the arguments of the sacctmgr calls that give Slurm these members. Each call is idempotent.

    An association that is no longer wanted is closed and not deleted, since running jobs may have it.
    """
    yield f"add account {NO_TEAM}"
    for team in given.teams:
        account, caps = account_for(team.name), team.caps
        yield f"add account {account}"
        totals = f"GrpJobs={_whole(caps.get('runs'))} GrpTRES={_tres(caps)}"
        yield f"modify account where name={account} set Fairshare={_shares(team.weight)} {totals}"
    wanted = {(account_for(team), member.name) for member in given.members for team in member.teams or [None]}
    for member in given.members:
        yield from _for_member(member)
    for account, user in sorted(set(existing) - wanted):
        if user not in ("", "root"):
            yield f"modify user where name={user} account={account} set MaxSubmitJobs=0"
    for user in sorted({user for _, user in existing} - {user for _, user in wanted} - {"", "root"}):
        yield f"modify user where name={user} set AdminLevel=None"


def _for_member(member: Member) -> Iterator[str]:
    name, caps, qos = member.name, member.caps, f"user-{member.name}"
    teams: tuple[str | None, ...] = member.teams or (None,)
    runtime = caps.get("max_runtime")
    yield f"add qos {qos}"
    yield (
        f"modify qos where name={qos} set Flags=DenyOnLimit MaxJobsPerUser={_whole(caps.get('runs'))} "
        f"MaxTRESPerUser={_tres(caps)} MaxTRESPerJob=gres/gpu={_whole(caps.get('slots_per_run'))} "
        f"MaxWall={-1 if runtime is None else math.ceil(runtime / 60)}"
    )
    for team in teams:
        yield f"add user {name} account={account_for(team)}"
        yield (
            f"modify user where name={name} account={account_for(team)} set QOS={qos} DefaultQOS={qos} "
            f"Fairshare={_shares(member.weight)} MaxSubmitJobs={0 if team in member.barred else -1} "
            f"MaxJobs={0 if team in member.barred else -1}"
        )
    level = "Admin" if member.admin else "None"
    yield f"modify user where name={name} set DefaultAccount={account_for(teams[0])} AdminLevel={level}"


def _tres(caps: Caps) -> str:
    cpus, memory = _whole(caps.get("cpus"), CORE, math.ceil), _whole(caps.get("memory"), MIB, math.ceil)
    return f"cpu={cpus},mem={memory},gres/gpu={_whole(caps.get('gpueq'))}"


def _whole(value: Fraction | None, unit: int = 1, rounded: Callable[[Fraction], int] = math.floor) -> int:
    """Return a limit as a whole number of `unit`. To sacctmgr, -1 is no limit."""
    return -1 if value is None else rounded(value / unit)


def _shares(weight: float) -> int:
    return max(round(weight * 100), 1)
