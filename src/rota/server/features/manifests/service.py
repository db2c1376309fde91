"""`rota apply`, `get` and `delete`: one mechanism for every type of manifest."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError, quoted
from rota.model.people import Principal
from rota.model.pools import Pool
from rota.model.words import listed
from rota.server.core.audit import Audit
from rota.server.core.permissions import require_admin
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.features.manifests.kinds import AtKey, Coming, Kind, OwnedKind
from rota.server.features.manifests.model import Header, Manifest, Status, Type

MAX_OWNED = 200  # workflows, services, clusters and depots of one person who is no admin


class Change(NamedTuple):
    before: Manifest | None
    after: Manifest

    @property
    def outcome(self) -> Literal["created", "changed", "unchanged"]:
        if not self.before:
            return "created"
        return "unchanged" if self.before == self.after else "changed"


Review = Callable[[list[Change]], Awaitable[None]]


class Resources:
    """Lists, applies and deletes resources of every type, and decides who may do so."""

    def __init__(self, store: Store, audit: Audit) -> None:
        self._headers: Collection[tuple[Type, str], Header] = Collection(store, Header)
        self._audit = audit
        self._kinds: dict[Type, Kind[Any] | OwnedKind[Any]] = {}
        self._owned: dict[Type, OwnedKind[Any]] = {}
        self._admin_managed: dict[Type, Kind[Any]] = {}
        self._one_at_a_time = asyncio.Lock()

    def add_kind(self, name: Type, kind: Kind[Any] | OwnedKind[Any]) -> None:
        """Say how manifests of one type are looked up, checked, applied and deleted."""
        self._kinds[name] = kind
        if isinstance(kind, OwnedKind):
            self._owned[name] = kind
        else:
            self._admin_managed[name] = kind

    def get(self, principal: Principal, only: Type | None, name: str | None) -> list[Manifest]:
        """Return the manifests that someone may see, including those of resources that a command made."""
        if only and not self._open_to_all(only):
            require_admin(principal, f"see manifests of type {only}")
        types = [only] if only else [kind for kind in Type if self._open_to_all(kind) or principal.admin]
        found = [each for kind in types for each in self._existing(kind).values() if name in (None, each.header.name)]
        found = [each for each in found if principal.admin or each.header.user in (None, principal.person.name)]
        if name is not None and not found:
            raise _missing(only, name)
        return found

    def status(self, header: Header) -> Status | None:
        """Return the status of a resource that `get` returned, or None if its type has none."""
        return self._owned[header.type].status(header.name) if header.type in self._owned else None

    def may_change(self, principal: Principal, header: Header) -> bool:
        """Return whether someone may apply a changed manifest of a resource. Not even an admin changes another's."""
        return header.user == principal.person.name if header.type in self._owned else principal.admin

    async def apply(
        self, principal: Principal, manifests: Sequence[Manifest], lint: bool, review: Review | None = None
    ) -> list[Change]:
        """Check all the manifests, and then apply them. With `lint`, only check them.

        `review` is given the changes just before they are made, and may refuse them all.
        """
        for kind in (each.header.type for each in manifests):
            if not (kind in self._owned or (lint and self._open_to_all(kind))):
                require_admin(principal, f"apply manifests of type {kind}")
        async with self._one_at_a_time:
            self._require_room(principal, manifests)
            coming, existing = {each.header.key for each in manifests}, {kind: self._existing(kind) for kind in Type}
            changes = [
                await self._check(principal, existing[each.header.type].get(each.header.name), each, coming, not lint)
                for each in sorted(manifests, key=lambda each: list(Type).index(each.header.type))
            ]
            if lint:
                return changes
            if review:
                await review(changes)
            done: list[Header] = []
            for before, after in changes:
                try:
                    await self._change(principal, before, after)
                except RotaError as error:  # something changed since the check, such as a cluster's health
                    so_far = f"\nThese were applied before it: {listed(done)}." if done else ""
                    raise type(error)(f"{after.place()}: {error}{so_far}") from None
                if before != after:
                    done.append(after.header)
        return changes

    async def delete(self, principal: Principal, keys: Sequence[tuple[Type, str]]) -> list[tuple[Type, str]]:
        """Check that all the resources may be deleted, then delete them, and return those that existed.

        Those that refer to others are deleted first.
        """
        async with self._one_at_a_time:
            for key in keys:
                self._require_may_delete(principal, key)
            present = [key for key in dict.fromkeys(keys) if key[1] in self._kinds[key[0]].existing()]
            if keys and not present:
                raise _missing(*keys[0])
            present.sort(key=lambda key: -list(Type).index(key[0]))
            deleting = set(map(" ".join, present))
            for kind, name in present:
                if users := [user for user in self._users_of(kind, name) if user not in deleting]:
                    raise Refused(f"Nothing was deleted, because {kind} {name} is in use by {listed(users)}.")
            for at, (kind, name) in enumerate(present):
                try:
                    await self._kinds[kind].delete(principal, name)
                except RotaError as error:
                    so_far = f"\nThese were deleted before it: {listed(map(' '.join, present[:at]))}." if at else ""
                    raise type(error)(f"{error}{so_far}") from None
                if kind in self._owned and (user := self._headers[kind, name].user) != principal.person.name:
                    self._audit.note(principal, "delete", f"{kind} {name}", {"owner": user})
                self._headers.discard((kind, name))
        await self._audit.saved()
        return present

    def rename_user(self, old: str, new: str) -> None:
        for header in [each for each in self._headers.values() if each.user == old]:
            self._headers.put(replace(header, user=new))

    def _require_room(self, principal: Principal, manifests: Sequence[Manifest]) -> None:
        new = sum(each.header.type in self._owned and each.header.key not in self._headers for each in manifests)
        owned = sum(header.user == principal.person.name for header in self._headers.values())
        if new and owned + new > MAX_OWNED and not principal.admin:
            raise Refused(
                f"You would have {owned + new:,} workflows, services, clusters and depots, and the limit is "
                f"{MAX_OWNED}. Nothing was applied.\nRemove some with `rota delete`."
            )

    def _existing(self, kind: Type) -> dict[str, Manifest]:
        bodies = sorted(self._kinds[kind].existing().items())
        return {name: Manifest(self._headers.get((kind, name), Header(kind, name)), body) for name, body in bodies}

    def _open_to_all(self, kind: Type) -> bool:
        return kind in self._owned or self._admin_managed[kind].public

    def _require_may_delete(self, principal: Principal, key: tuple[Type, str]) -> None:
        if key[0] not in self._owned:
            require_admin(principal, f"delete resources of type {key[0]}")
        elif (header := self._headers.get(key)) and header.user != principal.person.name and not principal.admin:
            raise NotAllowed(f"The {header} is {header.user}'s. Only they or an admin may delete it.")

    def _users_of(self, kind: Type, name: str) -> list[str]:
        users = self._admin_managed[kind].users_of(name) if kind in self._admin_managed else []
        return users + [
            f"{other} {each}"
            for other, owned in self._owned.items()
            for each, body in owned.existing().items()
            if (kind, name) in owned.needs(body)
        ]

    async def _check(
        self, principal: Principal, before: Manifest | None, manifest: Manifest, coming: Coming, connect: bool
    ) -> Change:
        await asyncio.sleep(0)  # most checks wait for nothing, and there may be thousands
        header, person = manifest.header, principal.person
        if before and isinstance(before.body, Pool) and isinstance(manifest.body, Pool):
            manifest = replace(manifest, body=manifest.body.keeping_restrictions(before.body, manifest.places))
        try:
            if header.type in self._admin_managed:
                body = await self._admin_managed[header.type].check(manifest.body, coming, connect)
            elif before and not self.may_change(principal, before.header):
                if not principal.admin or before != replace(manifest, header=replace(header, user=before.header.user)):
                    raise NotAllowed(f"The {header} is {before.header.user}'s, and runs as them. Choose another name.")
                # An admin may apply it unchanged, since their export of all resources holds everyone's.
                return Change(before, replace(before, warnings=manifest.warnings))
            else:
                header = replace(header, user=person.name)
                body = await self._owned[header.type].check(person, manifest.body, coming)
        except AtKey as located:
            raise _placed(located.error, manifest.place(located.key)) from None
        except RotaError as error:
            raise _placed(error, manifest.place()) from None
        return Change(before, replace(manifest, header=header, body=body))

    async def _change(self, principal: Principal, before: Manifest | None, after: Manifest) -> None:
        kind = after.header.type
        if not before or before.body != after.body:
            if kind in self._owned:
                self._owned[kind].put(principal.person, after.body)
            else:
                await self._admin_managed[kind].apply(principal, after.body)
        if before != after:
            self._headers.put(after.header)
            await self._audit.record(principal, "apply", after.header, {"from": after.place()})


def _placed(error: RotaError, place: str) -> RotaError:
    """Return the error with its file and line. A name that does not exist is a mistake in the file, so bad input."""
    return (BadInput if isinstance(error, NotFound) else type(error))(f"{place}: {error}")


def _missing(kind: Type | None, name: str) -> NotFound:
    return NotFound(f"There is no {kind or 'resource'} named {quoted(name)}. `rota get` lists them.")
