"""Stores the computes, and chooses the one that a run uses."""

from collections.abc import Iterator

from rota.model.errors import NotFound, Refused, quoted
from rota.model.people import Principal
from rota.model.pools import DEFAULT_COMPUTES, HUB, RUNNABLE_DEFAULT, Compute, Purpose
from rota.model.requests import Request
from rota.model.words import listed
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_admin
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store

_DEFAULTS = {compute.name: compute for compute in DEFAULT_COMPUTES}


class Computes:
    def __init__(self, store: Store, live: LiveRuns, audit: Audit, default_pool: str) -> None:
        self._saved: Collection[str, Compute] = Collection(store, Compute)
        self._live, self._audit, self._default_pool = live, audit, default_pool

    def __iter__(self) -> Iterator[Compute]:
        return iter({**_DEFAULTS, **self._saved}.values())

    def __getitem__(self, name: str) -> Compute:
        if compute := self._saved.get(name) or _DEFAULTS.get(name):
            return compute
        raise NotFound(
            f"There is no compute {quoted(name)}. The computes are: {listed((each.name for each in self), 10)}."
        )

    def pool_of(self, compute: Compute) -> str:
        return self._default_pool if compute.pool == HUB else compute.pool

    def for_job(self, request: Request, pool: str) -> Compute | None:
        """Return the compute that a request names.

        If it names none, return the default compute, provided that is in this pool and the request has no GPU.
        """
        if request.compute is None:
            default = self[RUNNABLE_DEFAULT]
            return default if self.pool_of(default) == pool and not request.gpus.count else None
        compute = self[request.compute]
        if compute.purpose is Purpose.QUERY and not request.queries:
            raise Refused(f"Compute {compute.name} is for queries. Name a runnable or gpu one: `rota get -t compute`.")
        if self.pool_of(compute) != pool:
            raise Refused(
                f"Compute {compute.name} is in pool {self.pool_of(compute)}, not {pool}. Leave out --pool, "
                "or change its dataplane."
            )
        return compute

    def check(self, compute: Compute) -> None:
        """Refuse a change to the purpose of a built-in compute."""
        if (default := _DEFAULTS.get(compute.name)) and default.purpose is not compute.purpose:
            raise Refused(f"The purpose of {compute.name} must stay {default.purpose}.")

    async def put(self, principal: Principal, compute: Compute) -> None:
        """Save a compute. Runs that were already submitted keep the nodes that it selected then."""
        require_admin(principal, "change computes")
        self.check(compute)
        self._saved.put(compute)
        await self._audit.record(principal, "compute set", compute.name, {"pool": compute.pool})

    def users_of(self, name: str) -> list[str]:
        """Return what keeps a compute from being deleted. Raises Refused for a built-in one."""
        if name in _DEFAULTS:
            raise Refused(f"Compute {name} is built in. It can be changed with `rota apply`, but not deleted.")
        return [f"run {run.id}" for run in self._live if run.grant.compute == name and not run.task]

    def require_unused(self, name: str) -> None:
        if users := self.users_of(self[name].name):
            raise Refused(f"Compute {name} cannot be deleted while it is in use by {listed(users)}.")

    async def remove(self, principal: Principal, name: str) -> None:
        require_admin(principal, "delete computes")
        self.require_unused(name)
        self._saved.discard(name)
        await self._audit.record(principal, "compute remove", name)
