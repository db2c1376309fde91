"""API tokens: users' own, and the one that each attempt is given. Only their hashes are stored."""

import asyncio
import hashlib
import hmac
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError, Unauthenticated, quoted
from rota.model.people import Membership, Person, Principal, Token
from rota.model.runs import Run
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_self
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory

MAX_LIFE = 366 * 86400
MAX_LIFE_BY_SIGN_ON = 30 * 86400  # the provider says that someone has left only when they next sign in
MAX_TOKENS = 100  # for each person
_NOT_VALID = "The token is not valid: it is wrong, or has been revoked."
_RECHECK_EVERY = 1  # seconds; this is what notices an expiry


@dataclass(eq=False, slots=True)
class _Open:
    check: Callable[[], object]
    timeout: asyncio.Timeout
    refusal: RotaError | None = None


class Revocation:
    """Ends open streams and connections when the access behind them ends."""

    def __init__(self) -> None:
        self._open: set[_Open] = set()
        self._timer: asyncio.Handle | None = None

    @asynccontextmanager
    async def while_allowed(self, check: Callable[[], object]) -> AsyncIterator[None]:
        """Run the block until `check` raises a RotaError. The block is then cancelled, and that error is raised."""
        entry = _Open(check, asyncio.timeout(None))
        try:
            async with entry.timeout:
                self._open.add(entry)
                self._keep_checking()
                yield
        except TimeoutError:
            if entry.refusal:
                raise entry.refusal from None
            raise
        finally:
            self._open.discard(entry)

    def recheck(self) -> None:
        """Check all that is open at the loop's next turn. Call it when access may have been taken away."""
        if self._open:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_soon(self._check_all)

    def _keep_checking(self) -> None:
        if self._open and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_RECHECK_EVERY, self._check_all)

    def _check_all(self) -> None:
        self._timer = None
        self._keep_checking()
        for entry in list(self._open):
            try:
                entry.check()
            except RotaError as refusal:
                self._open.discard(entry)
                entry.refusal = refusal
                entry.timeout.reschedule(0)


def attempt_token(run: Run) -> str:
    return f"run_{run.id}_{secrets.token_urlsafe(32)}"


def hashed(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Tokens:
    def __init__(self, store: Store, directory: Directory, live: LiveRuns, audit: Audit) -> None:
        self._tokens: Collection[str, Token] = Collection(store, Token)
        self._directory, self._live, self._audit = directory, live, audit
        self._on_revoke_all: list[Callable[[Person], None]] = []
        self.revocation = Revocation()

    def bearer(self, secret: str) -> Principal:
        """Return the caller who holds this token, or raise Unauthenticated."""
        kind, name, *_ = (*secret.split("_", 2), "")
        people = self._directory.people
        if kind == "run" and name.isdecimal() and len(name) < 19 and (run := self._live.get(int(name))):
            if run.attempt and hmac.compare_digest(run.attempt.token, hashed(secret)):
                return Principal(people[run.owner], run.id, run.attempt.token)
        elif (token := self._tokens.get(name)) and hmac.compare_digest(token.digest, hashed(secret)):
            self.require_valid(principal := Principal(people[token.person], token=token.id))
            return principal
        raise Unauthenticated(_NOT_VALID)

    def expiry(self, name: str | None) -> float:
        """Return when a token ends: 0 if it has been revoked, and infinity for None, which is no token."""
        if name is None:
            return math.inf
        return token.expires_at if (token := self._tokens.get(name)) else 0

    def require_valid(self, principal: Principal) -> None:
        """Raise if the token that a caller came with has since been revoked, or has expired."""
        if principal.run_id and principal.token:
            run = self._live.get(principal.run_id)
            if not (run and run.attempt and run.attempt.token == principal.token):
                raise Unauthenticated("The token is no longer valid, because its job has ended.")
        elif not (expiry := self.expiry(principal.token)):
            raise Unauthenticated(_NOT_VALID)
        elif expiry <= time.time():
            raise Unauthenticated("The token has expired. Make another with `rota token create` on the server.")

    async def create(self, principal: Principal, user: str | None, label: str, life: int) -> tuple[Token, str]:
        """Return a new token, and its secret, which is never shown again. It ends with any token that made it."""
        if principal.run_id:
            raise NotAllowed("A job cannot make a token, since that would outlive it.")
        require_self(principal, user, "make a token for someone else")
        person, now = self._directory.person(user or principal.person.name), time.time()
        if not 0 < life <= MAX_LIFE:
            raise BadInput("A token must expire, within 366d at most.")
        for old in self._of(person):
            if old.has_expired(now):
                self._tokens.discard(old.id)
        if len(self._of(person)) >= MAX_TOKENS:
            raise Refused(f"{person.name} has the limit of {MAX_TOKENS} tokens. Revoke one with `rota token revoke`.")
        name = secrets.token_hex(6)
        secret = f"rota_{name}_{secrets.token_urlsafe(32)}"
        if principal.session and person.membership is Membership.VOUCHED:
            life = min(life, MAX_LIFE_BY_SIGN_ON)
        expires_at = min(now + life, self.expiry(principal.token))
        token = self._tokens.put(Token(name, person.id, label, hashed(secret), now, expires_at, principal.token))
        await self._audit.record(principal, "token create", person.name, {"id": name, "name": label or None})
        return token, secret

    def listed(self, principal: Principal) -> list[Token]:
        """Return the caller's tokens, oldest first. An admin gets everyone's."""
        tokens = self._tokens.values() if principal.admin else self._of(principal.person)
        return sorted(tokens, key=lambda token: token.created_at)

    async def revoke(self, principal: Principal, name: str) -> None:
        """Revoke a token by its id, or the caller's own tokens by their name."""
        mine = [token for token in self._of(principal.person) if token.label == name]
        if not (tokens := [self._tokens[name]] if name in self._tokens else mine):
            raise NotFound(f"There is no token {quoted(name[:17])}. `rota token list` gives their ids.")
        for token in tokens:
            require_self(principal, self._directory.people[token.person].name, "revoke someone else's token")
        for token in self._discard(tokens):
            self._audit.note(principal, "token revoke", self._directory.people[token.person].name, {"id": token.id})
        await self._audit.saved()

    def on_revoke_all(self, revoke: Callable[[Person], None]) -> None:
        """Have `revoke_all` call a function that ends another kind of credential, such as sessions."""
        self._on_revoke_all.append(revoke)

    def revoke_all(self, person: Person) -> None:
        for revoke in self._on_revoke_all:
            revoke(person)
        self._discard(self._of(person))

    def _discard(self, tokens: Iterable[Token]) -> list[Token]:
        """Remove tokens and all that were made with them, end what they have open, and return them all."""
        children: dict[str | None, list[Token]] = {}
        for token in self._tokens.values():
            children.setdefault(token.parent, []).append(token)
        removed, pending = [], list(tokens)
        while pending:
            if (token := pending.pop()).id in self._tokens:
                self._tokens.discard(token.id)
                removed.append(token)
                pending += children.get(token.id, [])
        self.revocation.recheck()
        return removed

    def _of(self, person: Person) -> list[Token]:
        return [token for token in self._tokens.values() if token.person == person.id]
