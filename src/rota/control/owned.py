"""What `rota apply` needs of a type whose resources belong to whoever applied them, and run as that person."""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol, TypeVar, runtime_checkable

from rota.model.manifests import Status, Type
from rota.model.people import Person, Principal

B = TypeVar("B")


@runtime_checkable
class OwnedKind(Protocol[B]):
    """`Resources` has settled who may do what before it calls any of these.

    Anyone may take a name that is free. Only its owner changes a resource, and only they and admins see or delete it.
    """

    def existing(self) -> Mapping[str, B]:
        """Everyone's."""

    async def check(self, owner: Person, body: B, coming: Collection[tuple[Type, str]]) -> B:
        """Changes nothing. Returns the body as `existing` would give it once applied."""

    def put(self, owner: Person, body: B) -> None:
        """With no `await`, so that it commits together with the record of whose it is."""

    def status(self, name: str) -> Status: ...

    def needs(self, body: B) -> Iterable[tuple[Type, str]]:
        """The resources that it names, which cannot be deleted while it stays."""

    async def delete(self, principal: Principal, name: str) -> None: ...
