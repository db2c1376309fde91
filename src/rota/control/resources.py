"""`rota apply`, `get` and `delete`: one mechanism for every type of manifest."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rota.control.audit import Audit
from rota.control.kinds import AtKey, Coming, Kind
from rota.control.permissions import require_admin
from rota.model.errors import BadInput, NotFound, Refused, RotaError, quoted
from rota.model.manifests import Header, Manifest, Type
from rota.model.people import Principal
from rota.model.words import listed
from rota.store.collection import Collection
from rota.store.store import Store


class Change(NamedTuple):
    before: Manifest | None
    after: Manifest


class Resources:
    def __init__(self, store: Store, kinds: Mapping[Type, Kind[Any]], audit: Audit) -> None:
        self._headers: Collection[tuple[Type, str], Header] = Collection(store, Header)
        self._kinds, self._audit = kinds, audit
        self._one_at_a_time = asyncio.Lock()

    def get(self, principal: Principal, only: Type | None, name: str | None) -> list[Manifest]:
        """Things that were made by command are here too."""
        if only and not self._kinds[only].public:
            require_admin(principal, f"see manifests of type {only}")
        types = [only] if only else [kind for kind in Type if self._kinds[kind].public or principal.admin]
        found = [each for kind in types for each in self._existing(kind).values() if name in (None, each.header.name)]
        if name is not None and not found:
            raise _missing(only, name)
        return found

    async def apply(self, principal: Principal, manifests: Sequence[Manifest], lint: bool) -> list[Change]:
        """Everything is checked before anything is changed. With `lint`, that is all."""
        if not (lint and all(self._kinds[each.header.type].public for each in manifests)):
            require_admin(principal, "apply manifests")
        async with self._one_at_a_time:
            coming, existing = {each.header.key for each in manifests}, {kind: self._existing(kind) for kind in Type}
            changes = [
                Change(existing[each.header.type].get(each.header.name), await self._check(each, coming, not lint))
                for each in sorted(manifests, key=lambda each: list(Type).index(each.header.type))
            ]
            done: list[Header] = []
            for before, after in () if lint else changes:
                try:
                    await self._change(principal, before, after)
                except RotaError as error:  # something changed since the check, such as a cluster's health
                    so_far = f"\nThese were applied before it: {listed(done)}." if done else ""
                    raise type(error)(f"{after.place()}: {error}{so_far}") from None
                done += [after.header] if before != after else []
        return changes

    async def delete(self, principal: Principal, keys: Sequence[tuple[Type, str]]) -> list[tuple[Type, str]]:
        """All are checked first, and those that refer to others go first. Any that are gone are passed over."""
        require_admin(principal, "delete resources")
        async with self._one_at_a_time:
            present = [key for key in dict.fromkeys(keys) if key[1] in self._kinds[key[0]].existing()]
            if keys and not present:
                raise _missing(*keys[0])
            present.sort(key=lambda key: -list(Type).index(key[0]))
            going = set(map(" ".join, present))
            for kind, name in present:
                if users := [user for user in self._kinds[kind].users_of(name) if user not in going]:
                    raise Refused(f"Nothing was deleted, because {kind} {name} is in use by {listed(users)}.")
            for at, (kind, name) in enumerate(present):
                try:
                    await self._kinds[kind].delete(principal, name)
                except RotaError as error:
                    so_far = f"\nThese were deleted before it: {listed(map(' '.join, present[:at]))}." if at else ""
                    raise type(error)(f"{error}{so_far}") from None
                self._headers.discard((kind, name))
        await self._audit.saved()
        return present

    def _existing(self, kind: Type) -> dict[str, Manifest]:
        bodies = sorted(self._kinds[kind].existing().items())
        return {name: Manifest(self._headers.get((kind, name), Header(kind, name)), body) for name, body in bodies}

    async def _check(self, manifest: Manifest, coming: Coming, connect: bool) -> Manifest:
        try:
            return replace(manifest, body=await self._kinds[manifest.header.type].check(manifest.body, coming, connect))
        except AtKey as fault:
            raise _placed(fault.error, manifest.place(fault.key)) from None
        except RotaError as error:
            raise _placed(error, manifest.place()) from None

    async def _change(self, principal: Principal, before: Manifest | None, after: Manifest) -> None:
        if not before or before.body != after.body:
            await self._kinds[after.header.type].apply(principal, after.body)
        if before != after:
            self._headers.put(after.header)
            await self._audit.record(principal, "apply", after.header, {"from": after.place()})


def _placed(error: RotaError, place: str) -> RotaError:
    """A name that does not exist is a fault of the file's."""
    return (BadInput if isinstance(error, NotFound) else type(error))(f"{place}: {error}")


def _missing(kind: Type | None, name: str) -> NotFound:
    return NotFound(f"There is no {kind or 'resource'} named {quoted(name)}. `rota get` lists them.")
