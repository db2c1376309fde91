"""Pool administration: adding, changing and removing pools, and draining nodes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rota.engines.protocol import Engine, LoginNeeded, Rejected, RentsMachines, Unreachable
from rota.model.errors import NotAllowed, Refused
from rota.model.limits import Scope
from rota.model.people import Principal, checked_name
from rota.model.pools import HUB, Pool
from rota.model.words import listed
from rota.server.attempts.listeners import Listeners
from rota.server.core.audit import Audit
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_admin
from rota.server.core.pool_state import ALL_MACHINES, PoolState
from rota.server.people.accounts import own_account
from rota.server.people.directory import Directory
from rota.server.pools.computes import Computes
from rota.server.pools.registry import MakeEngine, Pools, asking, reaching
from rota.server.quotas.credits import unused_models


class ChangedPool(NamedTuple):
    """A pool that was added or changed, and what its admin should know."""

    state: PoolState
    warnings: list[str]


class PoolAdmin:
    def __init__(
        self,
        pools: Pools,
        listeners: Listeners,
        make_engine: MakeEngine,
        computes: Computes,
        live: LiveRuns,
        directory: Directory,
        audit: Audit,
        shared: bool,
        hooks: Hooks,
    ) -> None:
        self._pools, self._listeners, self._make_engine = pools, listeners, make_engine
        self._computes, self._live, self._directory, self._audit = computes, live, directory, audit
        self._shared = shared
        self._one_at_a_time = asyncio.Lock()
        self._hooks = hooks

    async def add(self, principal: Principal, name: str, engine: str, typed: Mapping[str, str]) -> ChangedPool:
        """Add a pool, provided that its engine answers or only needs a login first."""
        require_admin(principal, "add pools")
        async with self._one_at_a_time:
            if name == HUB:
                raise Refused(f"A pool cannot be called {HUB}, which in a compute stands for the default pool.")
            if checked_name(name) in self._pools:
                raise Refused(f"There is already a pool {name}. `rota pool set {name}` changes it.")
            uid = None if self._shared and principal.person.uid == 0 else principal.person.uid
            state = await self._connect(self._with_settings(Pool(name, engine=engine, added_by=uid), typed))
            self._pools.put(state)
            self._listeners.start(state)
        await self._audit.record(principal, "pool add", name, {"engine": engine, **typed})
        caution = state.engine.abilities.caution
        return ChangedPool(state, ([caution] if caution else []) + _price_warnings(state, typed))

    async def change(
        self, principal: Principal, name: str, typed: Mapping[str, str], review: Callable[[Pool], object] | None = None
    ) -> ChangedPool:
        """Change a pool's settings, either all of them or none. Attempts that have started keep their price.

        `review` is given the pool as earlier changes have left it, and may refuse this one.
        """
        require_admin(principal, "change pools")
        async with self._one_at_a_time:
            state = self._pools[name]
            if review:
                review(state.pool)
            pool = self._with_settings(state.pool, typed)
            if _can_stay_open(state, pool):
                _require_images(pool, state.engine)
                if isinstance(state.engine, RentsMachines):
                    state.engine.adjust(pool)
                    self._pools.set_gpu_fault(state, ALL_MACHINES, None)
                state.pool = pool
                self._pools.put(state)
            else:
                state = await self._reconnect(state, pool)
        await self._audit.record(principal, "pool set", name, typed)
        return ChangedPool(state, _price_warnings(state, typed))

    async def dry_run(self, pool: Pool, connect: bool) -> None:
        """Refuse what `add` or `change` would, but change nothing. Only a new pool is connected to."""
        if pool.name in self._pools:
            if not _can_stay_open(self._pools[pool.name], pool):
                self._require_reconnectable(pool)
        elif connect:
            await (await self._connect(pool)).engine.close()
        else:
            self._make_engine(pool)

    async def remove(self, principal: Principal, name: str, force: bool = False) -> None:
        """Remove an unused pool, and keep its runs' history, logs and charges.

        `force` abandons any rented machines that cannot be terminated.
        """
        require_admin(principal, "remove pools")
        async with self._one_at_a_time:
            state = self._pools[name]
            self.require_unused(name)
            if isinstance(state.engine, RentsMachines):
                try:
                    await state.engine.wind_up()
                except Rejected as refusal:
                    if not force:
                        hint = f"`rota pool remove {name} --force` leaves them for you to terminate."
                        raise Refused(f"Pool {name} cannot be removed. {refusal}\n{hint}") from None
                self.require_unused(name)
            self._pools.discard(name)
            await self._listeners.stop(state)
        await self._audit.record(principal, "pool remove --force" if force else "pool remove", name)

    async def login(self, principal: Principal, name: str) -> Sequence[str]:
        """Return the command with which the caller logs in to a pool, or nothing if they are logged in.

        Any user may ask, for their own account.
        """
        state = self._pools[name]
        if not (account := await own_account(principal.person)):
            raise Refused(f"{principal.person.name} has no Unix account to log in from.")
        with asking(name):
            command = await state.engine.login(account)
        with suppress(Unreachable):  # so that a submit may follow at once
            self._pools.heard(state, await state.engine.inventory())
            self._pools.set_error(state, None)
        return command

    def users_of(self, name: str) -> list[str]:
        """Return what keeps a pool from being removed. Raises Refused for a built-in one."""
        if self._pools[name].pool.name in self._pools.built_in:
            raise Refused(f"Pool {name} is built in. To run nothing there, `rota node drain` its node.")
        computes = [f"compute {each.name}" for each in self._computes if each.pool == name]
        others = [user for users_of in self._hooks.blocks_removal for user in users_of(Scope("pool", name))]
        return computes + others + [f"run {run.id}" for run in self._live if run.grant.pool == name]

    async def drain(self, principal: Principal, node: str, reason: str, pool: str | None = None) -> None:
        """Keep new runs off a node. Running work goes on."""
        require_admin(principal, "drain nodes")
        await self._set_drained(
            self._pools.with_node(node, pool),
            node,
            f"drained by {principal.person.name}" + (f" ({reason})" if reason else ""),
        )
        await self._audit.record(principal, "node drain", node, {"reason": reason or None})

    async def resume(self, principal: Principal, node: str, pool: str | None = None) -> list[str]:
        """Undo a drain. Return a warning if something else still keeps runs off the node."""
        require_admin(principal, "resume nodes")
        state = self._pools.with_node(node, pool)
        had_fault = node in state.gpu_faults
        self._pools.set_gpu_fault(state, node, None)
        # Another site's Slurm would refuse to resume a node, and need not be asked if only Rota had closed it.
        if not had_fault or any(each.name == node and each.trouble for each in state.snapshot.nodes):
            await self._set_drained(state, node, None)
        await self._audit.record(principal, "node resume", node)
        troubles = (state.error or each.trouble for each in state.snapshot.nodes if each.name == node)
        return [f"Node {node} still takes no new run: {trouble.rstrip('.')}." for trouble in troubles if trouble]

    async def _set_drained(self, state: PoolState, node: str, why: str | None) -> None:
        """Drain a node, or resume it if `why` is None. An engine that places work itself must do that itself."""
        if state.engine.abilities.places_work:
            try:
                with reaching(state.pool.name):
                    await state.engine.drain(node, why)
                    self._pools.heard(state, await state.engine.inventory())
            except Rejected as refusal:
                raise NotAllowed(str(refusal)) from None
        else:
            drained = {name: text for name, text in {**state.pool.drained, node: why}.items() if text}
            state.pool = replace(state.pool, drained=drained)
            self._pools.put(state)

    def _with_settings(self, pool: Pool, typed: Mapping[str, str]) -> Pool:
        for key, text in typed.items():
            pool = pool.with_setting(key, text)
        for team in pool.checked_teams():
            self._directory.team(team)
        return pool

    async def _connect(self, pool: Pool) -> PoolState:
        state = PoolState(pool, self._make_engine(pool))
        await state.engine.open()
        try:
            with asking(pool.name):
                try:
                    await state.engine.validate()
                    state.inventory, state.error = await state.engine.inventory(), None
                    _require_images(pool, state.engine)
                except LoginNeeded as error:
                    state.error = f"{error}."
        except BaseException:
            await state.engine.close()
            raise
        return state

    def require_unused(self, name: str) -> None:
        """Refuse a pool that cannot be removed."""
        if users := self.users_of(name):
            raise Refused(f"Pool {name} cannot be removed while it is in use by {listed(users)}.")

    def _require_reconnectable(self, pool: Pool) -> None:
        """Refuse new options while a pool has attempts, since an engine with those might not find them."""
        self._make_engine(pool)  # bad options are refused before anything is disturbed
        if runs := [str(run.id) for run in self._live if run.attempt and run.grant.pool == pool.name]:
            raise Refused(f"How pool {pool.name} is reached cannot change while it has work: {listed(runs)}.")

    async def _reconnect(self, state: PoolState, pool: Pool) -> PoolState:
        self._require_reconnectable(pool)
        self._pools.set_error(state, "its settings are being changed.")
        await self._listeners.stop(state)
        try:
            state = await self._connect(pool)
        except BaseException:
            state = PoolState(state.pool, self._make_engine(state.pool), state.inventory)
            await state.engine.open()
            raise
        finally:
            self._pools.put(state)
            self._listeners.start(state)
        return state


def _price_warnings(state: PoolState, typed: Mapping[str, str]) -> list[str]:
    return [
        f"No GPU of pool {state.pool.name} takes the price of {model} at present. `rota nodes` shows their models."
        for model in unused_models(state.pool.prices, state.inventory.nodes)
        if f"price.gpu.{model}" in typed
    ]


def _can_stay_open(state: PoolState, pool: Pool) -> bool:
    """Return whether the open engine can take the new settings. One that rents also checks budget and prices."""
    if isinstance(state.engine, RentsMachines):
        return state.engine.can_adjust(pool)
    return pool.options == state.pool.options


def _require_images(pool: Pool, engine: Engine) -> None:
    if pool.image and not engine.abilities.images:
        raise Refused(f"Pool {pool.name} has no program that runs images, so it cannot have a default one.")
