"""Works out who is calling."""

import hashlib
import hmac
import os
import pwd
import secrets

from rota.control.live import LiveRuns
from rota.model.errors import NotAllowed, NotFound, Unauthenticated, quoted
from rota.model.people import Account, Person, Principal
from rota.model.runs import Run
from rota.store.store import Store


class People:
    def __init__(self, store: Store, live: LiveRuns) -> None:
        self._live = live
        self._people = {person.id: person for person in store.people()}
        if not any(person.uid == os.geteuid() for person in self._people.values()):
            owner = Person(len(self._people) + 1, account_of(os.geteuid()).name, os.geteuid(), admin=True)
            self._people[owner.id] = owner
            store.journal.put(owner)

    def __getitem__(self, person_id: int) -> Person:
        return self._people[person_id]

    def named(self, name: str) -> Person:
        if person := next((each for each in self._people.values() if each.name == name), None):
            return person
        raise NotFound(f"There is no user {quoted(name)}.")

    def by_uid(self, uid: int) -> Principal:
        if uid != os.geteuid():
            raise NotAllowed("This is someone else's personal server. Unset ROTA_HOME to use your own.")
        return Principal(next(person for person in self._people.values() if person.uid == uid))

    def by_token(self, token: str) -> Principal:
        kind, _, rest = token.partition("_")
        run_id = rest.partition("_")[0]
        run = self._live.get(int(run_id)) if kind == "run" and run_id.isdecimal() and len(run_id) < 19 else None
        if run and run.attempt and hmac.compare_digest(run.attempt.token, hashed(token)):
            return Principal(self[run.owner], run.id)
        raise Unauthenticated("The token is not valid: it is wrong, or has ended.")


def attempt_token(run: Run) -> str:
    return f"run_{run.id}_{secrets.token_urlsafe(32)}"


def hashed(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def account_of(uid: int) -> Account:
    """May ask a directory server, and so may be slow."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        if uid != os.geteuid():
            raise
        # A container may run the server under a uid that has no name.
        return Account(str(uid), uid, os.getegid(), (), os.environ.get("HOME", "/"), "/bin/sh")
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)


def require_owner(principal: Principal, run: Run, verb: str) -> None:
    if run.owner != principal.person.id and not principal.admin:
        raise NotAllowed(f"Run {run.label} is {run.user}'s. Only they or an admin may {verb} it.")


def require_admin(principal: Principal, what: str) -> None:
    if not principal.admin:
        why = " A job never acts as one." if principal.run_id else ""
        raise NotAllowed(f"Only an admin may {what}.{why}")
