"""The ledger: grants, what live attempts hold, and the one charge for each attempt that ends.

Lines name users, teams and projects by `identity_key`, so that a new holder of a name has none of an old one's.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import count

from rota.model.credits import CREDIT, LedgerLine
from rota.model.errors import BadInput, Refused
from rota.model.limits import Scope
from rota.model.people import Person, Principal, identity_key
from rota.model.runs import Attempt, Run
from rota.model.storage.volumes import Volume
from rota.model.units import CORE
from rota.model.words import format_credits
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_admin
from rota.server.core.store.checkpoints import Heading
from rota.server.core.store.collection import Collection
from rota.server.core.store.records import setting
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import Balance, Books, Holds, by_month, charged_until, month_of
from rota.server.quotas.limits import Limits
from rota.server.quotas.policy import Limit

ALLOWANCE = "monthly_credits"  # the limit's key
_KEEP_KEYS = 30 * 24 * 3600


@setting("grant key", key="key")
@dataclass(frozen=True, slots=True)
class GrantKey:
    """The idempotency key of a recent grant. It is committed together with the grant's line."""

    key: str
    at: float


class Ledger:
    def __init__(
        self, store: Store, live: LiveRuns, directory: Directory, limits: Limits, pools: Pools, audit: Audit
    ) -> None:
        self._store, self._directory, self._limits, self._pools, self._audit = store, directory, limits, pools, audit
        self.last_id = store.last_id(LedgerLine) or 0
        self._books: defaultdict[Scope, Books] = defaultdict(Books)  # by identity key
        self._mentioned: set[tuple[str, str | None]] = set()  # the kinds and identity keys that any line has
        self._holds: defaultdict[Scope, Holds] = defaultdict(Holds)
        self._grant_keys: Collection[str, GrantKey] = Collection(store, GrantKey)
        for line in store.ledger_totals():
            self._add_up(line)
        for heading, _ in store.subtotals(self.last_id):
            self._mention(heading)
        live.observe(self._on_change)

    def payer(self, person: Person, team: str | None, project: str | None, now: float) -> Scope:
        """Return who pays for a run: the first of its scopes that has a budget, or else the person."""
        limits = self._limits.rules(now).on_run(person, team, project, ALLOWANCE)
        return next((each.scope for each in limits if self._allowance(each) is not None), Scope("user", person.name))

    def balance(self, scope: Scope, now: float) -> Balance:
        return self._holds[scope].balance(self._books_of(scope), self.allowance(scope, now), now)

    def available(self, scope: Scope, now: float) -> int | None:
        """Return the credits that a scope can still spend.

        If it has no budget, return None without computing a balance.
        """
        return None if self.allowance(scope, now) is None else self.balance(scope, now).available

    def scopes(self) -> list[Scope]:
        """Return every scope that has been granted or charged anything."""
        used = (key for key, books in self._books.items() if books.granted or any(books.charged.values()))
        return list(map(self._label, used))

    def next_generation(self, kind: str, name: str) -> int:
        """Return the generation for a new team or project: the first of that name with no grant and no use."""
        return next(number for number in count(1) if (kind, identity_key(name, number)) not in self._mentioned)

    def grants_left(self, scope: Scope) -> int:
        return self._books_of(scope).grants_left

    def allowance(self, scope: Scope, now: float) -> int | None:
        """Return a scope's monthly allowance, or None if it has no budget."""
        rules = self._limits.rules(now)
        if scope.kind == "pool":
            return self._pools[scope.name].pool.budget if scope.name in self._pools else None
        if scope.kind == "user":
            return self._allowance(rules.personal(self._directory.person(scope.name, past=True), ALLOWANCE))
        return self._allowance(rules.shared(scope, ALLOWANCE))

    def _allowance(self, limit: Limit) -> int | None:
        """Return the allowance under a limit.

        A grant alone makes a budget, unless all of it was taken back, or the limit is explicitly `none`.
        """
        if limit.value is not None:
            return int(limit.value)
        return 0 if self._books_of(limit.scope).granted > 0 and not limit.source else None

    async def grant(self, principal: Principal, scope: Scope, amount: int, note: str, key: str | None = None) -> None:
        """Grant credits to a scope. A negative amount takes back what is left of earlier grants.

        The same grant with the same key is made only once.
        """
        require_admin(principal, "grant credits")
        now, key = time.time(), key and f"{principal.person.id} {scope.kind} {scope.name} {amount} {key}"
        if key in self._grant_keys:
            await self._audit.saved()
            return
        if not amount:
            raise BadInput("A grant of nothing would change nothing.")
        left, available = self.grants_left(self._directory.require(scope)), self.available(scope, now)
        spare = left if available is None else min(left, available)
        if amount < 0 and -amount > spare:
            raise Refused(f"Only {format_credits(max(spare, 0))} of {scope}'s grants are neither spent nor held.")
        self._write(LedgerLine(0, now, month_of(now), *scope, granted=amount, note=note))
        if key:
            self._remember(key, now)
        detail = {"amount": Decimal(amount) / CREDIT, "note": note or None}
        await self._audit.record(principal, "credits grant", scope, detail)

    def _remember(self, key: str, now: float) -> None:
        for old in [each for each in self._grant_keys.values() if each.at < now - _KEEP_KEYS]:
            self._grant_keys.discard(old.key)
        self._grant_keys.put(GrantKey(key, now))

    def charge_storage(self, volume: Volume, now: float) -> None:
        """Charge for a volume since it was last charged. Nothing is held for it, so this can overdraw."""
        for part in by_month(volume.rate, volume.charged_until, now):
            if part.cost:
                line = LedgerLine(0, part.end, part.month, *volume.payer, from_allowance=part.cost)
                described = replace(
                    line, note=f"volume {volume.name}", user=volume.user, team=volume.team, pool=volume.pool
                )
                self._charge(volume.payer, described, now)

    def repay_overdrafts(self, now: float) -> None:
        """Pay off overdrafts from this month's allowances.

        This cannot wait for the next charge, since whoever owes more than a month's allowance can start nothing.
        """
        month = month_of(now)
        for scope in [self._label(key) for key, books in self._books.items() if books.grants_left < 0]:
            if amount := self._books_of(scope).repayable(self.allowance(scope, now) or 0, month):
                self._write(LedgerLine(0, now, month, *scope, from_allowance=amount, from_grants=-amount))

    def _on_change(self, before: Run | None, run: Run) -> None:
        for scope in run.grant.payers:
            if run.attempt and run.attempt.rate:
                self._holds[scope].put(run.attempt)
            elif run.attempts:
                self._holds[scope].discard(run.id)
        # An attempt gains its outcome once, and that commits together with these lines.
        if attempt := ended_attempt(before, run):
            now = time.time()
            for line in lines_of(run, attempt, now):
                self._charge(run.grant.payer, line, now)
            for line in _waived_rent(run, attempt, now):
                self._write(line)

    def _charge(self, payer: Scope, line: LedgerLine, now: float) -> None:
        split = self._books_of(payer).split(self.allowance(payer, now), line.month, line.charged)
        self._write(replace(line, from_allowance=split[0], from_grants=split[1]))

    def _write(self, line: LedgerLine) -> None:
        self.last_id += 1
        key = self._directory.key
        line = replace(
            line,
            id=self.last_id,
            payer=key(line.payer_kind, line.payer),
            user=line.user and key("user", line.user),
            team=line.team and key("team", line.team),
            project=line.project and key("project", line.project),
        )
        self._add_up(line)
        self._mention(line)
        self._store.journal.put(line)

    def _mention(self, line: LedgerLine | Heading) -> None:
        self._mentioned.update(((line.payer_kind, line.payer), ("team", line.team), ("project", line.project)))

    def _books_of(self, scope: Scope) -> Books:
        return self._books[Scope(scope.kind, self._directory.key(*scope))]

    def _label(self, key: Scope) -> Scope:
        return Scope(key.kind, self._directory.label(*key))

    def _add_up(self, line: LedgerLine) -> None:
        books = self._books[Scope(line.payer_kind, line.payer)]
        books.enter(line.month, line.granted, line.from_allowance, line.from_grants)
        if line.pool:
            self._books[Scope("pool", line.pool)].enter(line.month, 0, line.charged, 0)


def ended_attempt(before: Run | None, run: Run) -> Attempt | None:
    """Return the attempt that this change ended, if it ended one."""
    attempt = run.attempts[len(before.attempts) - 1] if before and before.attempt else None
    return attempt if attempt and attempt.outcome else None


def _waived_rent(run: Run, attempt: Attempt, now: float) -> Iterator[LedgerLine]:
    """Yield lines that take an uncharged attempt's machines from its pool's budget, since the cloud bills for them."""
    if attempt.waived_rate and attempt.billed_from:
        note = f"run {run.id}, which could use no GPU"
        for part in by_month(attempt.waived_rate, attempt.billed_from, charged_until(attempt, now)):
            yield LedgerLine(0, part.end, part.month, "pool", run.grant.pool, from_allowance=part.cost, note=note)


def lines_of(run: Run, attempt: Attempt, now: float) -> Iterator[LedgerLine]:
    """Yield a ledger line for each month of what an attempt has used so far. One that never started owes nothing."""
    if attempt.charged_from is None:
        return
    grant, until = run.grant, charged_until(attempt, now)
    whole = max(until - attempt.charged_from, 1e-9)
    for part in by_month(attempt.rate, attempt.charged_from, until):
        yield LedgerLine(
            0,
            part.end,
            part.month,
            *grant.payer,
            from_allowance=part.cost,
            run=run.id,
            attempt=attempt.id.number,
            user=run.user,
            team=grant.team,
            project=grant.project,
            pool=grant.pool,
            seconds=part.seconds,
            gpueq=float(sum(share.gpueq for share in attempt.shares) or grant.gpueq),
            cpus=grant.shape.millicpus * grant.shape.nodes / CORE,
            idle_seconds=None if attempt.idle is None else min(attempt.idle / whole, 1) * part.seconds,
        )
