"""The registry of pools, with their settings, their engines and the nodes that those last reported."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import replace

from rota.engines.protocol import Engine, Rejected, RentsMachines, Unreachable
from rota.model.errors import BadInput, NotFound, Refused, Unavailable, quoted
from rota.model.nodes import Inventory
from rota.model.pools import ANY_NAME, Pool, known_as
from rota.model.words import listed
from rota.server.core.pool_state import GpuFault, PoolState
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store

MakeEngine = Callable[[Pool], Engine]

_LONGEST_LISTING = 90  # seconds; an engine calls its driver hung before that


class Pools:
    def __init__(
        self,
        store: Store,
        built_in: Mapping[str, Engine],
        make_engine: MakeEngine,
        changed: Callable[[], None],
        default: str | None = None,
    ) -> None:
        self._saved: Collection[str, Pool] = Collection(store, Pool)
        self._states = {name: PoolState(self._saved.get(name, Pool(name)), engine) for name, engine in built_in.items()}
        added = [pool for pool in self._saved.values() if pool.name not in built_in]
        for pool in added:
            try:
                self._states[pool.name] = PoolState(pool, make_engine(pool))
            except BadInput:  # these options were valid when the pool was added
                store.note_damaged(pool)
        self._changed, self._default = changed, default
        self._news = asyncio.Event()  # some pool has reported its inventory
        self.built_in = frozenset(built_in)

    @property
    def unsettled(self) -> bool:
        """Whether some rented machine may still have to be terminated."""
        return any(isinstance(state.engine, RentsMachines) and state.engine.unsettled for state in self)

    def __iter__(self) -> Iterator[PoolState]:
        return iter(self._states.values())

    def __getitem__(self, name: str | None) -> PoolState:
        """Return a pool by name, or the default pool for None."""
        if name is None:
            return self._states.get(self._default or "") or next(iter(self))
        if name not in self._states:
            raise NotFound(f"There is no pool {quoted(name)}. The pools are: {', '.join(self._states)}.")
        return self._states[name]

    def known_as(self, names: str | None) -> PoolState:
        """Return the first pool that has one of these comma-separated names as its name, an alias or a partition."""
        if names is None:
            return self[None]
        pools = [state.pool for state in self]
        for name in (*map(str.strip, names.split(",")), ANY_NAME):
            having = (state.pool for state in self if name in state.inventory.partitions)
            if pool := known_as(name, pools) or next(having, None):
                return self[pool.name]
        raise NotFound(
            f"There is no pool {quoted(names)}. The pools are: {', '.join(self._states)}.\n"
            f"An admin can give one another site's names, as in `rota pool set {pools[0].name} aliases=gpu,batch`."
        )

    def __contains__(self, name: str) -> bool:
        return name in self._states

    async def wait_until_tried(self, names: Set[str | None], seconds: float) -> None:
        """Wait up to `seconds` for these pools to answer or fail for the first time.

        None is the default pool. An unknown name may be a partition of any pool, so it waits for them all.
        """
        if untried := [state for state in self._named(names) if not state.tried.is_set()]:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    for state in untried:
                        await state.tried.wait()

    async def wait_until_all_tried(self, seconds: float = 30) -> None:
        """Wait until any request can be judged: each pool has answered or failed, and has listed its GPUs."""
        names = {state.pool.name for state in self}
        await self.wait_until_tried(names, seconds)
        await self.wait_until_gpus_listed(names)

    async def wait_until_gpus_listed(self, names: Set[str | None]) -> None:
        """Wait until no driver in these pools is still listing its GPUs, without which a request cannot be judged."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_LISTING):
                while any(state.inventory.listing_gpus for state in self._named(names)):
                    self._news.clear()
                    await self._news.wait()

    def _named(self, names: Set[str | None]) -> list[PoolState]:
        return [self[name] for name in names] if all(name is None or name in self for name in names) else list(self)

    def keeping_logs_of(self, name: str) -> Engine:
        """Return an engine that can read a pool's logs, even if the pool was removed.

        All engines put the logs of ended attempts in one place.
        """
        return self[name if name in self else None].engine

    def put(self, state: PoolState) -> None:
        self._states[state.pool.name] = state
        self._saved.put(state.pool)

    def discard(self, name: str) -> None:
        del self._states[name]
        self._saved.discard(name)

    def heard(self, state: PoolState, inventory: Inventory) -> None:
        """Record the inventory that a pool's engine has reported."""
        inventory = state.with_taken_gpus(inventory)
        before, state.inventory = state.inventory, inventory
        self._news.set()
        if replace(inventory, readings={}) != replace(before, readings={}):
            self._changed()

    def set_error(self, state: PoolState, error: str | None) -> None:
        """Record why a pool is unreachable, or None if it answers."""
        if error != state.error:
            state.error = error
            self._changed()

    def set_gpu_fault(self, state: PoolState, node: str, fault: GpuFault | None) -> None:
        """Record that a node's GPUs cannot be used, or with None forget that."""
        if fault:
            state.gpu_faults[node] = fault
        else:
            state.gpu_faults.pop(node, None)
        self._changed()

    async def refresh(self) -> None:
        """Ask each engine for its inventory. An unreachable pool keeps the nodes that it last had."""
        await asyncio.gather(*(self._refresh(state) for state in self if not state.error))

    async def _refresh(self, state: PoolState) -> None:
        with suppress(Unreachable):
            self.heard(state, await state.engine.inventory())

    def with_node(self, name: str, pool: str | None) -> PoolState:
        """Return the one pool that has a node of this name. With `pool`, look only there."""
        among = [self[pool]] if pool else list(self)
        found = [state for state in among if any(node.name == name for node in state.inventory.nodes)]
        if len(found) > 1:
            raise BadInput(
                f"Several pools have that node. Name one: {listed(f'{each.pool.name}/{name}' for each in found)}."
            )
        if found:
            return found[0]
        names = listed(node.name for state in among for node in state.inventory.nodes)
        raise NotFound(f"There is no node {quoted(name)}. The nodes are: {names}.")


@contextmanager
def reaching(pool: str) -> Iterator[None]:
    """Turn an engine's Unreachable into Unavailable, for a call that a client is waiting on."""
    try:
        yield
    except Unreachable as error:
        raise Unavailable(f"Pool {pool} is unreachable: {error}") from error


@contextmanager
def asking(pool: str) -> Iterator[None]:
    """Do as `reaching` does, and also turn an engine's Rejected into Refused."""
    try:
        with reaching(pool):
            yield
    except Rejected as refusal:
        raise Refused(str(refusal)) from None
