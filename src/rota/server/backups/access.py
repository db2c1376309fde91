"""Keeps what was revoked after a backup revoked, and names the access that a restore brings back."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from rota.model.people import Membership, Person, Project, Token
from rota.model.pools import Pool
from rota.model.storage.buckets import Bucket
from rota.model.storage.registries import SavedLogin
from rota.model.storage.secrets import Secret
from rota.model.storage.workspaces import Workspace
from rota.model.words import counted
from rota.server.backups.replaced import Replaced, by_key
from rota.server.core.store.records import LAYOUTS
from rota.server.core.store.store import Store
from rota.server.features.services.model import Deployment
from rota.server.features.ssh_gateway.model import SshKey
from rota.server.features.workflows.model import AppliedWorkflow
from rota.server.people.sign_in.model import ConsoleSession

_Credential = Token | ConsoleSession | SshKey
_NOUNS = {Token: "token", ConsoleSession: "console session", SshKey: "SSH key"}
# Records that say who may use something, or that hold a key to it.
_RULES = (Bucket, Pool, Project, Secret, SavedLogin, Deployment, Workspace, AppliedWorkflow)


def revoke_again(store: Store, replaced: Replaced) -> list[str]:
    """Leave each person only the access that both sets of records give. Return lines to print."""
    people, later_people = by_key(store, Person), replaced.of(Person)
    changed = {entry.target for entry in replaced.actions if entry.action != "restore"}
    revoked: list[str] = []
    for person in people.values():
        later = later_people.get(person.id)
        if later and not later.damaged and (replaced.diverged_at is None or person.name in changed):
            store.journal.put(narrowed := _narrowed(person, later))
            revoked += _losses(person, narrowed)
    gone = [
        each
        for each in _credentials(store)
        if each.id not in replaced.of(type(each)) and not replaced.lost_track_of(_made_at(each))
    ]
    for credential in gone:
        store.journal.remove(credential)
    for (owner, kind), count in Counter((each.person, type(each)) for each in gone if each.person in people).items():
        revoked.append(f"{people[owner].name} has lost {counted(count, _NOUNS[kind])}")

    newcomers = [person for person in later_people.values() if person.id not in people]
    names = {person.name for person in people.values()}
    for person in newcomers:  # so that their ids, and with those their files, go to nobody else
        kept = _without_access(person)
        if person.name in names:  # the backup keeps secrets and limits by name
            kept = replace(kept, name=person.key, membership=Membership.REMOVED)
        store.journal.put(kept)
    return [
        *_section("Revoked after the backup, and still revoked:", revoked),
        *_section(
            "Added after the backup. Their files stay, and `rota user add` lets each in again:",
            (
                f"{person.name}, as `rota user add {person.key} --restore`, since an earlier user has the name"
                if person.name in names
                else person.name
                for person in newcomers
                if person.active
            ),
        ),
    ]


def forget_passwd(store: Store) -> None:
    """Forget when each account was seen in /etc/passwd. On a rebuilt machine, one that is absent was not deleted."""
    for person in store.settings(Person):
        if person.in_passwd_at is not None:
            store.journal.put(replace(person, in_passwd_at=None))


def describe(store: Store, replaced: Replaced | None) -> list[str]:
    """Return lines that name all the access that the restored records give."""
    held: dict[int, list[_Credential]] = {}
    for credential in _credentials(store):
        if isinstance(credential, SshKey) or credential.expires_at > time.time():
            held.setdefault(credential.person, []).append(credential)
    people = [_access_of(person, held.get(person.id, [])) for person in store.settings(Person) if person.active]
    if not replaced:
        heading = (
            "No later records say what was revoked after the backup, so all of this access works again. Check it, "
            "and use `rota user remove`, `rota user set`, `rota token revoke` and `rota key remove`:"
        )
        return _section(heading, [*people, *(_named(each) for kind in _RULES for each in store.settings(kind))])
    reverted = (
        _named(record)
        for kind in _RULES
        for key, record in by_key(store, kind).items()
        if _rule(replaced.of(kind).get(key)) != _rule(record)
    )
    return [
        *_section("These have access:", people),
        *_section("Changed or removed after the backup, and now back as they were. Check who can use them:", reverted),
    ]


def _narrowed(person: Person, later: Person) -> Person:
    """Return the person with their later account and sign-in, and with no role or team that either version lacks."""
    return replace(
        later,
        name=person.name,
        membership=later.membership if person.active or not later.active else person.membership,
        admin=person.admin and later.admin,
        teams=tuple(team for team in person.teams if team in later.teams),
        weight=person.weight,
        priority=person.priority,
        damaged=person.damaged,
    )


def _without_access(person: Person) -> Person:
    """Return them as one who has left, whom a Unix group or the sign-on provider may still bring back."""
    gone = Membership.LAPSED if person.membership is Membership.VOUCHED else Membership.LEFT
    return replace(person, membership=gone if person.active else person.membership, admin=False, teams=())


def _losses(before: Person, after: Person) -> Iterator[str]:
    if before.active and not after.active:
        yield f"{before.name} is not a user"
        return
    if before.admin and not after.admin:
        yield f"{before.name} is not an admin"
    yield from (f"{before.name} is not in team {team}" for team in before.teams if team not in after.teams)


def _credentials(store: Store) -> list[_Credential]:
    return [*store.settings(Token), *store.settings(ConsoleSession), *store.settings(SshKey)]


def _made_at(credential: _Credential) -> float:
    return credential.added_at if isinstance(credential, SshKey) else credential.created_at


def _access_of(person: Person, credentials: list[_Credential]) -> str:
    parts = ["admin" if person.admin else "user", *(f"team {team}" for team in person.teams)]
    for each in credentials:
        if isinstance(each, Token):
            parts.append(f"token {each.id} ({each.label!r})" if each.label else f"token {each.id}")
        elif isinstance(each, SshKey):
            parts.append(f"SSH key {each.fingerprint}")
    if sessions := sum(isinstance(each, ConsoleSession) for each in credentials):
        parts.append(counted(sessions, _NOUNS[ConsoleSession]))
    return f"{person.name}: {', '.join(parts)}"


def _rule(record: object) -> object:
    """Return a record without the parts that change by themselves."""
    return record.workflow if isinstance(record, AppliedWorkflow) else record


def _named(record: Any) -> str:
    layout = LAYOUTS[type(record)]
    if isinstance(record, Secret):
        return f"secret {record.name} of {record.owner}"
    if isinstance(record, SavedLogin):
        return f"login at {record.host} of {record.owner}"
    if isinstance(record, Bucket):
        return f"bucket {record.name}, open to {', '.join([*record.teams, *record.users]) or 'everyone'}"
    return f"{layout.kind} {layout.key(record)}"


def _section(heading: str, items: Iterable[str]) -> list[str]:
    lines = [f"  {item}" for item in items]
    return [heading, *lines] if lines else []
