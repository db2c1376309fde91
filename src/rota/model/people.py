"""People, their Unix accounts and tokens, and their teams and projects."""

import re
from dataclasses import dataclass, field
from enum import StrEnum

from rota.model.errors import BadInput, quoted

# The team of a project or a pool whose record was damaged. Nobody is in it, and no real team can have the name.
UNKNOWN_TEAM = "(unknown)"


@dataclass(frozen=True, slots=True)
class Account:
    """A Unix identity. It comes from the system or an admin, never from a caller."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str
    suffix: str = ""  # for folders that are named by uid or account name, where someone else had either before
    gone: bool = False  # it was deleted, and stands only for its files: nothing may run as it


class Membership(StrEnum):
    """How a person came to be a user, or stopped being one."""

    ADDED = "added"  # by an admin
    ENROLLED = "enrolled"  # through a Unix group, and only for as long as they are in it
    LEFT = "left"  # they left that group, and are enrolled again if they return
    VOUCHED = "vouched"  # through a group at the sign-on provider
    LAPSED = "lapsed"  # they were in no such group when they last signed in
    REMOVED = "removed"  # by an admin, which no group undoes
    DELETED = "deleted"  # their Unix account was deleted, or its uid given to someone else


@dataclass(frozen=True, slots=True)
class Person:
    """A user of Rota. The record is never deleted, since runs and charges refer to it."""

    id: int
    name: str
    # Their account on the server's machine. Both must match, since either may be given to someone new.
    account: str | None = None
    uid: int | None = None
    admin: bool = False
    teams: tuple[str, ...] = ()  # their runs are the first one's unless they name another
    weight: float = 1
    priority: int = 0
    membership: Membership = Membership.ADDED
    gid: int | None = None  # set where an admin gave the ids, in place of an account
    sign_in: str | None = None  # the address by which the sign-on provider first knows them
    subject: str | None = None  # and its lasting id for them, once it has
    generation: int = 1  # see `identity_key`
    suffix: str = ""  # as an Account's
    former_accounts: tuple[tuple[str | None, int], ...] = ()  # the names and uids that they had before, oldest first
    in_passwd_at: int | None = None  # the mtime, in nanoseconds, of an /etc/passwd that had their account
    damaged: bool = False  # this is a placeholder for a damaged record, and no admin has removed them

    @property
    def key(self) -> str:
        return identity_key(self.name.partition("~")[0], self.generation)

    @property
    def former_uids(self) -> tuple[int, ...]:
        return tuple(uid for _, uid in self.former_accounts)

    @property
    def holds_uid(self) -> bool:
        """Whether the files that Rota keeps under their uid are theirs."""
        return self.uid is not None and self.membership not in (Membership.REMOVED, Membership.DELETED)

    @property
    def active(self) -> bool:
        return self.membership in (Membership.ADDED, Membership.ENROLLED, Membership.VOUCHED)


@dataclass(frozen=True, slots=True)
class Principal:
    """The person behind one call, and the credential that they used."""

    person: Person
    run_id: int | None = None  # set when the call bore an attempt's token
    # What the call's access rests on: the id of a token (for an attempt's, its hash), and of a browser's session.
    token: str | None = field(default=None, compare=False)
    session: str | None = field(default=None, compare=False)

    @property
    def admin(self) -> bool:
        return self.person.admin and self.run_id is None


@dataclass(frozen=True, slots=True)
class Team:
    name: str
    weight: float = 1
    priority: int = 0
    aliases: tuple[str, ...] = ()
    generation: int = field(default=1, compare=False)  # see `identity_key`


@dataclass(frozen=True, slots=True)
class Project:
    name: str
    team: str | None = None  # whose members may use it; with none, anyone may
    generation: int = field(default=1, compare=False)  # see `identity_key`


@dataclass(frozen=True, slots=True)
class Token:
    id: str
    person: int
    label: str
    digest: str
    created_at: float
    expires_at: float
    parent: str | None = None  # the id of the token that made it, with which it ends

    def has_expired(self, now: float) -> bool:
        return self.expires_at <= now


@dataclass(frozen=True, slots=True)
class AuditEntry:
    id: int
    at: float
    actor: str
    action: str
    target: str
    detail: str = ""


def identity_key(name: str, generation: int) -> str:
    """Return what the ledger, and folders that Rota cannot move, call a user, a team or a project.

    A name can be used again, and each holder has the next generation. No name contains a tilde, so keys are unique.
    """
    return name if generation == 1 else f"{name}~{generation}"


def checked_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", text):
        raise BadInput(f"{quoted(text)} cannot be a name. Use up to 64 letters, digits and _, with . - @ inside.")
    return text
