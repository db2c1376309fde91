"""Sign-ins to the console: one-time links, and the sessions that they open. Only hashes of either are kept."""

import hmac
import secrets
import time
from typing import NamedTuple

from rota.control.audit import Audit
from rota.control.callers import Callers
from rota.control.directory import Directory
from rota.control.tokens import Tokens, hashed
from rota.model.errors import NotAllowed, NotFound, Unauthenticated
from rota.model.people import Person, Principal
from rota.model.sessions import Session
from rota.store.collection import Collection
from rota.store.store import Store

LINK_LIFE = 300
SESSION_LIFE = 7 * 86400
_MOST = 20  # of each for one person; the oldest makes way


class Link(NamedTuple):
    person: int
    expires_at: float


class Sessions:
    def __init__(self, store: Store, directory: Directory, tokens: Tokens, callers: Callers, audit: Audit) -> None:
        self._sessions: Collection[str, Session] = Collection(store, Session)
        self._links: dict[str, Link] = {}  # too short-lived to be worth saving
        self._directory, self._callers, self._audit = directory, callers, audit
        tokens.on_revoke_all(self._end_all)

    def make_link(self, principal: Principal) -> tuple[str, Link]:
        """Its code, and the link."""
        if principal.run_id:
            raise NotAllowed("A job cannot sign in to the console, since the session would outlive it.")
        own = [digest for digest, link in self._links.items() if link.person == principal.person.id]
        for digest in own[: 1 - _MOST]:
            del self._links[digest]
        code = secrets.token_urlsafe(32)
        link = self._links[hashed(code)] = Link(principal.person.id, time.time() + LINK_LIFE)
        return code, link

    def spend_link(self, code: str) -> Person:
        link = self._links.pop(hashed(code), None)
        if not link or link.expires_at <= time.time():
            raise Unauthenticated("This link has been used, or has expired. Run `rota console` for another.")
        return self._directory.people[link.person]

    async def open(self, person: Person, method: str) -> str:
        """For someone who has proved who they are. Gives the session's secret."""
        principal, now = await self._callers.checked(Principal(person)), time.time()
        for old in self._of(person)[: 1 - _MOST]:
            self._sessions.discard(old.id)
        name = secrets.token_hex(6)
        secret = f"{name}_{secrets.token_urlsafe(32)}"
        self._sessions.put(Session(name, person.id, hashed(secret), method, now, now + SESSION_LIFE))
        await self._audit.record(principal, "sign in", person.name, {"by": method})
        return secret

    async def resume(self, secret: str) -> tuple[Principal, Session]:
        session = self._sessions.get(secret.partition("_")[0])
        if not (session and hmac.compare_digest(session.digest, hashed(secret)) and session.expires_at > time.time()):
            raise Unauthenticated("You are not signed in. Run `rota console`.")
        return await self._callers.checked(Principal(self._directory.people[session.person])), session

    def listed(self, principal: Principal) -> list[Session]:
        """Their own, oldest first."""
        return [session for session in self._of(principal.person) if session.expires_at > time.time()]

    async def end(self, principal: Principal, name: str) -> None:
        if not any(session.id == name for session in self._of(principal.person)):
            raise NotFound("That session has already ended.")
        self._sessions.discard(name)
        await self._audit.saved()

    def _end_all(self, person: Person) -> None:
        self._links = {digest: link for digest, link in self._links.items() if link.person != person.id}
        for session in self._of(person):
            self._sessions.discard(session.id)

    def _of(self, person: Person) -> list[Session]:
        own = (session for session in self._sessions.values() if session.person == person.id)
        return sorted(own, key=lambda session: session.created_at)
