"""The pools: their settings, their engines, and what those last said of their nodes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from rota.control.audit import Audit
from rota.control.directory import Directory
from rota.control.permissions import require_admin
from rota.engines.protocol import Engine, Unreachable
from rota.model.aliases import ANY_NAME, known_as
from rota.model.errors import NotFound, Unavailable, quoted
from rota.model.nodes import Inventory
from rota.model.people import Principal
from rota.model.pools import Pool
from rota.model.words import listed
from rota.policy.snapshot import Site
from rota.store.collection import Collection
from rota.store.store import Store


@dataclass
class PoolState:
    pool: Pool
    engine: Engine
    inventory: Inventory = field(default_factory=Inventory)
    trouble: str | None = "it has not answered yet."

    @property
    def site(self) -> Site:
        drained = self.pool.drained
        nodes = [
            replace(node, trouble=drained[node.name]) if node.name in drained else node for node in self.inventory.nodes
        ]
        return Site(self.pool, nodes, self.engine.abilities.places_work, self.trouble)


class Pools:
    def __init__(
        self,
        store: Store,
        engines: Mapping[str, Engine],
        directory: Directory,
        audit: Audit,
        changed: Callable[[], None],
    ) -> None:
        self._saved: Collection[str, Pool] = Collection(store, Pool)
        self._states = {name: PoolState(self._saved.get(name, Pool(name)), engine) for name, engine in engines.items()}
        self._directory, self._audit, self._changed = directory, audit, changed

    def __iter__(self) -> Iterator[PoolState]:
        return iter(self._states.values())

    def __getitem__(self, name: str | None) -> PoolState:
        """None is the default pool."""
        if name is None:
            return next(iter(self))
        if name not in self._states:
            raise NotFound(f"There is no pool {quoted(name)}. The pools are: {', '.join(self._states)}.")
        return self._states[name]

    def known_as(self, names: str | None) -> PoolState:
        """The first pool that has one of these names, as its own or as an alias."""
        if names is None:
            return self[None]
        pools = [state.pool for state in self]
        if pool := next(filter(None, (known_as(name.strip(), pools) for name in [*names.split(","), ANY_NAME])), None):
            return self[pool.name]
        raise NotFound(
            f"There is no pool {quoted(names)}. The pools are: {', '.join(self._states)}.\n"
            f"An admin can give one another site's names, as in `rota pool set {pools[0].name} aliases=gpu,batch`."
        )

    async def change(self, principal: Principal, name: str, typed: Mapping[str, str]) -> PoolState:
        """All of the settings or none. Attempts that have started keep their price."""
        require_admin(principal, "change pools")
        state = self[name]
        pool = state.pool
        for key, text in typed.items():
            pool = pool.with_setting(key, text)
        for team in pool.teams:
            self._directory.team(team)
        state.pool = self._saved.put(pool)
        await self._audit.record(principal, "pool set", name, typed)
        return state

    async def drain(self, principal: Principal, node: str, reason: str) -> None:
        """Running work goes on, and nothing new starts there."""
        require_admin(principal, "drain nodes")
        why = f"drained by {principal.person.name}" + (f" ({reason})" if reason else "")
        for state in self._with_node(node):
            state.pool = self._saved.put(replace(state.pool, drained={**state.pool.drained, node: why}))
        await self._audit.record(principal, "node drain", node, {"reason": reason or None})

    async def resume(self, principal: Principal, node: str) -> None:
        require_admin(principal, "resume nodes")
        for state in self._with_node(node):
            drained = {name: why for name, why in state.pool.drained.items() if name != node}
            state.pool = self._saved.put(replace(state.pool, drained=drained))
        await self._audit.record(principal, "node resume", node)

    def heard(self, state: PoolState, inventory: Inventory) -> None:
        if inventory.nodes != state.inventory.nodes:
            self._changed()
        state.inventory = inventory

    def set_trouble(self, state: PoolState, trouble: str | None) -> None:
        if trouble != state.trouble:
            self._changed()
        state.trouble = trouble

    async def refresh(self) -> None:
        """An unreachable pool keeps the nodes that it last had."""
        for state in self:
            try:
                self.heard(state, await state.engine.inventory())
            except Unreachable:
                continue

    def _with_node(self, name: str) -> list[PoolState]:
        if found := [state for state in self if any(node.name == name for node in state.inventory.nodes)]:
            return found
        names = listed(node.name for state in self for node in state.inventory.nodes)
        raise NotFound(f"There is no node {quoted(name)}. The nodes are: {names}.")


@contextmanager
def reaching(pool: str) -> Iterator[None]:
    """For calls that someone is waiting on."""
    try:
        yield
    except Unreachable as error:
        raise Unavailable(f"Pool {pool} is unreachable: {error}") from error
