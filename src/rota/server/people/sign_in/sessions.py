"""Sign-ins to the console: one-time links, and the sessions that they open. Only hashes of either are kept.

A link that was made with a token, and the session that it opens, end when that token does.
"""

import hmac
import secrets
import time
from typing import NamedTuple

from rota.model.errors import NotAllowed, NotFound, Unauthenticated
from rota.model.people import Person, Principal
from rota.server.core.audit import Audit
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.people.sign_in.callers import Callers
from rota.server.people.sign_in.model import ConsoleSession
from rota.server.people.sign_in.tokens import Tokens, hashed

LINK_LIFE = 300
SESSION_LIFE = 7 * 86400
_MOST = 20  # of each for one person; the oldest makes way
_SIGNED_OUT = "You are not signed in. Run `rota console`."


class SignInLink(NamedTuple):
    principal: Principal
    method: str  # how they proved who they are, for the audit log
    expires_at: float


class Sessions:
    def __init__(self, store: Store, directory: Directory, tokens: Tokens, callers: Callers, audit: Audit) -> None:
        self._sessions: Collection[str, ConsoleSession] = Collection(store, ConsoleSession)
        self._links: dict[str, SignInLink] = {}  # too short-lived to be worth saving
        self._directory, self._tokens, self._callers, self._audit = directory, tokens, callers, audit
        tokens.on_revoke_all(self._end_all)
        callers.requirements.append(self._require_open)

    def make_link(self, principal: Principal, method: str = "link") -> tuple[str, SignInLink]:
        """Return a new link's code, and the link."""
        if principal.run_id:
            raise NotAllowed("A job cannot sign in to the console, since the session would outlive it.")
        own = [digest for digest, link in self._links.items() if link.principal.person.id == principal.person.id]
        for digest in own[: 1 - _MOST]:
            del self._links[digest]
        code = secrets.token_urlsafe(32)
        link = self._links[hashed(code)] = SignInLink(principal, method, time.time() + LINK_LIFE)
        return code, link

    def spend_link(self, code: str) -> SignInLink:
        link = self._links.pop(hashed(code), None)
        if not link or link.expires_at <= time.time():
            raise Unauthenticated("This link has been used, or has expired. Run `rota console` for another.")
        return link

    async def open(self, principal: Principal, method: str, holder: str) -> str:
        """Open a session for someone who has proved who they are, and return its secret."""
        principal, now = await self._callers.checked(principal), time.time()
        person = principal.person
        kept = [session.id for session in self.listed(principal)][1 - _MOST :]
        for old in self._of(person):
            if old.id not in kept:
                self._sessions.discard(old.id)
        name = secrets.token_hex(6)
        secret = f"{name}_{secrets.token_urlsafe(32)}"
        expires_at = min(now + SESSION_LIFE, self._tokens.expiry(principal.token))
        self._sessions.put(
            ConsoleSession(name, person.id, hashed(secret), method, now, expires_at, principal.token, holder)
        )
        self._callers.revocation.recheck()
        await self._audit.record(principal, "sign in", person.name, {"by": method})
        return secret

    def id_of(self, secret: str) -> str:
        """Return the id of the session that has this secret."""
        session = self._sessions.get(secret.partition("_")[0])
        if not (session and hmac.compare_digest(session.digest, hashed(secret))):
            raise Unauthenticated(_SIGNED_OUT)
        return session.id

    async def resume(self, name: str, holder: str) -> tuple[Principal, ConsoleSession]:
        """Return the caller behind a session, if it is still open and is used by the holder that opened it."""
        session = self._sessions.get(name)
        if not session or session.holder != holder:
            raise Unauthenticated(_SIGNED_OUT)
        principal = Principal(self._directory.people[session.person], token=session.token, session=name)
        return await self._callers.checked(principal), session

    def listed(self, principal: Principal) -> list[ConsoleSession]:
        """Return the caller's open sessions, oldest first."""
        return [session for session in self._of(principal.person) if self._is_open(session)]

    async def end(self, principal: Principal, name: str) -> None:
        if not any(session.id == name for session in self._of(principal.person)):
            raise NotFound("That session has already ended.")
        self._sessions.discard(name)
        self._callers.revocation.recheck()
        await self._audit.saved()

    def _is_open(self, session: ConsoleSession) -> bool:
        return bool(session.holder) and min(session.expires_at, self._tokens.expiry(session.token)) > time.time()

    def _require_open(self, principal: Principal) -> None:
        if principal.session and not ((session := self._sessions.get(principal.session)) and self._is_open(session)):
            raise Unauthenticated(_SIGNED_OUT)

    def _end_all(self, person: Person) -> None:
        self._links = {digest: link for digest, link in self._links.items() if link.principal.person.id != person.id}
        for session in self._of(person):
            self._sessions.discard(session.id)

    def _of(self, person: Person) -> list[ConsoleSession]:
        own = (session for session in self._sessions.values() if session.person == person.id)
        return sorted(own, key=lambda session: session.created_at)
