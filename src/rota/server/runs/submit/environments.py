"""Keeps submit environments, which often hold tokens: encrypted, once for each owner, and only for a while.

A run's record names its environment by a keyed digest. An environment is deleted once no run has used it for
`keep_environments`, or as soon as its owner is removed.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from rota.model.errors import Refused
from rota.model.people import Membership, Person
from rota.model.runs import Run
from rota.model.words import format_duration
from rota.server.core.live import LiveRuns
from rota.server.core.store import environments as table
from rota.server.core.store.records import Environment, dump, load
from rota.server.core.store.store import Store
from rota.server.core.store.vault import Vault
from rota.server.people.directory import Directory

DEFAULT_KEEP = 7 * 86400
_LONGEST_INTERVAL = 1800


class Environments:
    def __init__(self, store: Store, vault: Vault, live: LiveRuns, directory: Directory, keep: float) -> None:
        self._store, self._vault, self._live, self._directory, self._keep = store, vault, live, directory, keep
        self._interval = min(keep / 4, _LONGEST_INTERVAL)  # between sweeps
        self._latest: dict[int, str] = {}  # by owner: the digest that was last stored, since the last sweep
        self._wake = asyncio.Event()
        store.journal.watch((Person,), self._on_person)

    def keep(self, owner: int, variables: Mapping[str, str]) -> str:
        """Store an environment, and return its digest. A loop of submits with the same one stores it once."""
        if not variables:
            return ""
        data = dump(dict(variables)).encode()
        digest = self._vault.fingerprint(b"%d %b" % (owner, data))
        if self._latest.get(owner) != digest or self._store.journal.unsaved(Environment, (owner, digest)) is not None:
            self._store.journal.put(Environment(owner, digest, self._seal(owner, digest, data), time.time()))
            self._latest[owner] = digest
        return digest

    def of(self, run: Run) -> dict[str, str]:
        """Return a run's environment. Refuses if it is gone or cannot be decrypted."""
        if not run.environment:
            return {}
        unsaved = self._store.journal.unsaved(Environment, (run.owner, run.environment))
        sealed = unsaved.data if unsaved else table.read(self._store.database, run.owner, run.environment)
        with suppress(Refused):
            if sealed is not None:
                return load(dict[str, str], self._vault.open(_label(run.owner, run.environment), sealed))
        self._latest.pop(run.owner, None)  # so that submitting it anew stores it anew
        if sealed is None:
            rule = f"Environments are kept for {format_duration(self._keep)} after a run ends (keep_environments)."
            raise Refused(f"The environment that run {run.label} was submitted with is gone. Submit it anew.\n{rule}")
        self._store.note_unreadable("environment-of-run", run.label, sealed)
        raise Refused(
            f"The environment of run {run.label} is damaged, or was stored under another secrets.key. Submit it anew."
        )

    def renew(self, run: Run) -> str:
        """Store an ended run's environment again for a requeue, and return its digest."""
        return self.keep(run.owner, self.of(run))

    async def restore(self) -> None:
        """Encrypt the environments that an earlier release stored in the clear."""
        if table.has_unencrypted(self._store.database):
            now = time.time()
            encrypt = partial(table.encrypt_all, seal=self._seal, now=now, since=now - self._keep)
            await self._store.journal.erase(encrypt)

    async def run(self) -> None:
        """Delete expired environments, at intervals and whenever a user is removed."""
        while True:
            self._wake.clear()
            await self._sweep(time.time())
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await self._wake.wait()

    async def _sweep(self, now: float) -> None:
        """Mark the environments in use, and delete those that have expired or whose owner is removed.

        Expiry allows one more interval, since a run may have ended that long after its environment was last marked.
        """
        self._latest.clear()
        in_use = {(run.owner, run.environment) for run in self._live}
        people = self._directory.people.values()
        removed = [each.id for each in people if each.membership is Membership.REMOVED and not each.damaged]
        before = now - self._keep - self._interval
        await self._store.journal.erase(partial(table.expire, in_use=in_use, now=now, before=before, removed=removed))

    def _on_person(self, person: Person) -> None:
        if person.membership is Membership.REMOVED:
            self._wake.set()

    def _seal(self, owner: int, digest: str, data: bytes) -> bytes:
        return self._vault.seal(_label(owner, digest), data).encode()


def _label(owner: int, digest: str) -> str:
    return f"environment {owner} {digest}"
