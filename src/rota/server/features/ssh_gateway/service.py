"""Stores people's SSH keys, which let them through the gateway."""

import asyncio
import time
from base64 import b64encode

from rota.model.errors import NotAllowed, NotFound, Refused, quoted
from rota.model.people import Person, Principal
from rota.server.core.audit import Audit
from rota.server.core.permissions import require_self
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.features.ssh_gateway.model import SshKey, parse_keys
from rota.server.people.directory import Directory

MAX_KEYS = 50  # for each person


class Keys:
    def __init__(self, store: Store, directory: Directory, audit: Audit) -> None:
        self._keys: Collection[str, SshKey] = Collection(store, SshKey)
        self._directory, self._audit = directory, audit
        self._removal = asyncio.Event()

    def opens(self, person: Person, key: bytes) -> bool:
        """Return whether a key, in SSH's wire format, is one of the person's."""
        return any(each.content == b64encode(key).decode() for each in self._of(person))

    async def until_removed(self, person: Person, key: bytes) -> None:
        """Return once the key is no longer the person's."""
        while self.opens(person, key):
            await self._removal.wait()

    async def add(self, principal: Principal, text: str) -> list[SshKey]:
        """Add all the keys in a text, or none. A key that the caller already has stays as it is."""
        if principal.run_id:
            raise NotAllowed("A job cannot add a key, since that would outlive it.")
        person = principal.person
        given = {key.id: self._keys.get(key.id, key) for key in parse_keys(text, person.id, time.time())}
        new = [key for key in given.values() if key.id not in self._keys]
        if len(self._of(person)) + len(new) > MAX_KEYS:
            raise Refused(f"That would pass the limit of {MAX_KEYS} keys. Remove some with `rota key remove`.")
        for key in new:
            self._keys.put(key)
            self._audit.note(principal, "key add", person.name, {"fingerprint": key.fingerprint})
        await self._audit.saved()
        return list(given.values())

    def listed(self, principal: Principal, user: str | None) -> list[SshKey]:
        require_self(principal, user, "list someone else's keys")
        return sorted(self._of(self._directory.person(user or principal.person.name)), key=lambda key: key.added_at)

    async def remove(self, principal: Principal, name: str, user: str | None) -> None:
        """Remove the keys with that fingerprint or label."""
        require_self(principal, user, "remove someone else's key")
        person, name = self._directory.person(user or principal.person.name), name.strip()
        keys = [key for key in self._of(person) if name in (key.fingerprint, key.fingerprint[7:], key.label or None)]
        if not keys:
            raise NotFound(f"{person.name} has no key {quoted(name)}. `rota key list` gives their fingerprints.")
        for key in keys:
            self._keys.discard(key.id)
            self._audit.note(principal, "key remove", person.name, {"fingerprint": key.fingerprint})
        self._removal.set()
        self._removal = asyncio.Event()
        await self._audit.saved()

    def _of(self, person: Person) -> list[SshKey]:
        return [key for key in self._keys.values() if key.person == person.id]
