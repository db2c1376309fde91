"""The pools, their engines, and what those last said of their nodes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from rota.engines.protocol import Engine, Unreachable
from rota.model.errors import NotFound, Unavailable, quoted
from rota.model.nodes import Inventory
from rota.model.pools import Pool
from rota.policy.snapshot import Site


@dataclass
class PoolState:
    pool: Pool
    engine: Engine
    inventory: Inventory = field(default_factory=Inventory)
    trouble: str | None = "it has not answered yet."

    @property
    def site(self) -> Site:
        return Site(self.pool, self.inventory.nodes, self.engine.abilities.places_work, self.trouble)


class Pools:
    def __init__(self, engines: Mapping[Pool, Engine], changed: Callable[[], None]) -> None:
        self._states = {pool.name: PoolState(pool, engine) for pool, engine in engines.items()}
        self._changed = changed

    def __iter__(self) -> Iterator[PoolState]:
        return iter(self._states.values())

    def __getitem__(self, name: str | None) -> PoolState:
        """None is the default pool."""
        if name is None:
            return next(iter(self))
        if name not in self._states:
            raise NotFound(f"There is no pool {quoted(name)}. The pools are: {', '.join(self._states)}.")
        return self._states[name]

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


@contextmanager
def reaching(pool: str) -> Iterator[None]:
    """For calls that someone is waiting on."""
    try:
        yield
    except Unreachable as error:
        raise Unavailable(f"Pool {pool} is unreachable: {error}") from error
