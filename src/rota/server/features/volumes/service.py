"""Creates, resizes and removes volumes, and charges for keeping them."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction

from rota.engines.protocol import Rejected, Unreachable
from rota.engines.volumes import local_volumes
from rota.model.checks import Check
from rota.model.errors import NotAllowed, Refused, RotaError
from rota.model.limits import Scope
from rota.model.people import Account, Person, Principal
from rota.model.requests import Kind
from rota.model.runs import Run
from rota.model.storage.mounts import MountKind, has_mount
from rota.model.storage.volumes import Backing, Volume
from rota.model.words import format_credits, format_size
from rota.planner.reasons import name_runs
from rota.server.core.audit import Audit
from rota.server.core.hooks import StoredRequests
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_member
from rota.server.core.pool_state import PoolState
from rota.server.features.volumes.attachments import Attachments
from rota.server.people.accounts import account_for_files, own_account
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools, asking
from rota.server.quotas.credits import HOUR, more_for, storage_rate
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits

_LOCATE_EVERY = 2
_RESERVE_EVERY = 10
_DEFAULT_SHARE = Fraction(3, 4)  # of the disk space that others have left, for one person's volumes


class Volumes:
    def __init__(
        self,
        attachments: Attachments,
        live: LiveRuns,
        directory: Directory,
        pools: Pools,
        limits: Limits,
        ledger: Ledger,
        stored: StoredRequests,
        audit: Audit,
    ) -> None:
        self.attachments, self._saved = attachments, attachments.saved
        self._directory, self._pools, self._limits, self._ledger, self._audit = directory, pools, limits, ledger, audit
        self._stored, self._wake = stored, asyncio.Event()
        self._local = {state.pool.name: local for state in pools if (local := local_volumes(state.engine))}
        for local in self._local.values():
            local.learn_names(self._saved.values())
        live.observe(self._on_change)
        directory.on_user_renamed.append(self._rename_user)

    def listed(self, principal: Principal) -> list[Volume]:
        volumes = (volume for _, volume in sorted(self._saved.items()))
        return [each for each in volumes if principal.admin or _is_visible_to(each, principal.person)]

    async def create(self, principal: Principal, name: str, size: int, pool: str | None, team: str | None) -> Volume:
        """Create a volume. With no `team` it belongs to the caller's usual team, and with "none" to them alone."""
        person, state = principal.person, self._pools[pool]
        account, now = await self._account(person), time.time()
        if name in self._saved:
            raise Refused(f"There is already a volume {name} on this server. Choose another name.")
        team = self._team(person, team, state)
        payer = self._ledger.payer(person, team, None, now)
        volume = Volume(name, os.urandom(8).hex(), state.pool.name, size, person.id, person.name, team, payer, now, now)
        self._require_within_limits(volume, size, now)
        self._require_share(principal, volume, size, now)
        # Saved first, so that it counts against the limit at once and a crash leaves no storage without a record.
        self._saved.put(volume)
        with self._busy(volume, "made"):
            await self._audit.saved()
            try:
                backing = await state.engine.storage.make_volume(volume, account)
            except (Rejected, Unreachable):
                with suppress(Rejected, Unreachable):
                    await state.engine.storage.remove_volume(volume, account)
                self._saved.discard(name)
                raise
        volume = self._charge(replace(volume, backing=backing), time.time())
        await self._audit.record(principal, "volume create", name, {"size": format_size(size), "team": team})
        return volume

    async def resize(self, principal: Principal, name: str, size: int) -> Volume:
        account = await self._account(self._directory.people[self._own(principal, name).owner], account_for_files)
        volume, now = self.resizable(principal, name), time.time()
        if size < volume.size:
            raise Refused(f"Volume {name} has {format_size(volume.size)}, and can only grow. Copy it to a smaller one.")
        self._require_within_limits(volume, size - volume.size, now)
        self._require_share(principal, volume, size - volume.size, now)
        grown = self._saved.put(replace(volume, size=size))
        try:
            with self._busy(volume, "resized"):
                backing = await self._pools[volume.pool].engine.storage.resize_volume(grown, account)
        except RotaError:
            self._saved.put(replace(self._saved[name], size=volume.size))
            raise
        grown = self._charge(replace(self._saved[name], backing=backing or self._saved[name].backing), time.time())
        await self._audit.record(principal, "volume resize", name, {"size": format_size(size)})
        return grown

    async def remove(self, principal: Principal, name: str, force: bool = False, confirmed: bool = False) -> None:
        """Remove a volume and its data. Unless `confirmed`, ask first if a workflow or a service names it.

        With `force`, an admin drops the record even if the data cannot be removed.
        """
        volume = self.removable(principal, name)
        if force and not principal.admin:
            raise NotAllowed("Only an admin may have a volume forgotten by force.")
        if not confirmed:
            self._stored.confirm_removal(
                f"Volume {name}", lambda each: has_mount(each.request.mounts, MountKind.VOLUME, name)
            )
        try:
            with self._busy(volume, "removed"):
                account = await self._account(self._directory.people[volume.owner], account_for_files)
                await self._pools[volume.pool].engine.storage.remove_volume(volume, account)
        except RotaError:
            if not force:
                raise
        self._charge(self._saved[name], time.time())
        self._saved.discard(name)
        await self._audit.record(principal, "volume remove", name, {"owner": volume.user, "force": force or None})

    def resizable(self, principal: Principal, name: str) -> Volume:
        """Return a volume, or refuse if the caller could not resize it now."""
        volume = self._own(principal, name)
        self._require_unused(volume, "resized", [run for run in self.attachments.runs_with(name) if run.attempt])
        return volume

    def removable(self, principal: Principal, name: str) -> Volume:
        """Return a volume, or refuse if the caller could not remove it now."""
        volume = self._own(principal, name)
        self._require_unused(volume, "removed", self.attachments.runs_with(name))
        return volume

    def checks(self, principal: Principal) -> list[Check]:
        """Return what is wrong with the volumes that the caller can see."""
        found = (self._local[each.pool].check(each) for each in self.listed(principal) if each.pool in self._local)
        return [check for check in found if check]

    def note(self, volume: Volume, backing: Backing) -> str:
        """Return what a volume's owner should know. For an image on the server's disk, that is its current state."""
        if not (backing.enforced and (local := self._local.get(volume.pool))):
            return backing.note
        return check.detail if (check := local.check(volume)) else ""

    def wake(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        """Keep the volumes' charges, places and space up to date."""
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._keep_reserved())
            await self._keep_charged()

    async def _keep_reserved(self) -> None:
        """Allocate sparse images, at the start and as space is freed."""
        while self._local:
            for local in self._local.values() if self._saved else ():
                with suppress(OSError):  # a volume was removed meanwhile
                    await local.reserve_missing()
            await asyncio.sleep(_RESERVE_EVERY)

    async def _keep_charged(self) -> None:
        """Charge for volumes each hour and when a price changes, and learn where new ones have been placed."""
        while True:
            self._wake.clear()
            now = time.time()
            for volume in [each for each in self._saved.values() if each.name not in self.attachments.busy]:
                if volume.rate != self._rate(volume) or (volume.rate and now - volume.charged_until >= HOUR):
                    self._charge(volume, now)
            unsettled = [each for each in self._saved.values() if each.backing and not each.backing.settled]
            for volume in unsettled:
                await self._locate(volume)
            wanted = any(self.attachments.runs_with(each.name) for each in unsettled)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOCATE_EVERY if wanted else HOUR):
                    await self._wake.wait()

    def _on_change(self, before: Run | None, run: Run) -> None:
        if run.request.mounts and (not before or before.state is not run.state):
            self.wake()

    def _rename_user(self, old: str, new: str) -> None:
        for volume in [each for each in self._saved.values() if each.user == old]:
            payer = Scope("user", new) if volume.payer == Scope("user", old) else volume.payer
            self._saved.put(replace(volume, user=new, payer=payer))

    async def _locate(self, volume: Volume) -> None:
        with suppress(Rejected, Unreachable, RotaError):
            backing = await self._pools[volume.pool].engine.storage.locate_volume(volume)
            if backing and (latest := self._saved.get(volume.name)) and latest.id == volume.id:
                self._saved.put(replace(latest, backing=backing))
                self._audit.note(None, "volume bound", volume.name)

    def _rate(self, volume: Volume) -> int:
        return storage_rate(self._pools[volume.pool].pool.prices, volume.size) if volume.backing else 0

    def _charge(self, volume: Volume, now: float) -> Volume:
        """Charge for a volume up to now, at its old rate. The record and the ledger's lines commit together."""
        self._ledger.charge_storage(volume, now)
        return self._saved.put(replace(volume, charged_until=max(now, volume.charged_until), rate=self._rate(volume)))

    def _own(self, principal: Principal, name: str) -> Volume:
        volume = self.attachments[name]
        if not principal.admin and not (volume.owner == principal.person.id and volume.open_to(principal.person)):
            who = f"its maker, {volume.user}{f', while in team {volume.team},' if volume.team else ','}"
            raise NotAllowed(f"Only {who} or an admin may change volume {name}.")
        return volume

    def _team(self, person: Person, named: str | None, state: PoolState) -> str | None:
        team = usual = state.pool.first_allowed(person.teams)
        if named is not None:
            team = None if named.lower() == "none" else self._directory.team(named).name
        require_member(person, team)
        state.pool.require_open_to(team or usual)
        return team

    def _require_unused(self, volume: Volume, verb: str, runs: list[Run]) -> None:
        if doing := self.attachments.busy.get(volume.name):
            raise Refused(f"Volume {volume.name} is being {doing}. Try again when that is done.")
        if runs:
            hint = f"Wait, or `rota cancel {runs[0].label}`."
            if runs[0].request.kind is Kind.RESERVATION:
                hint = f"A reservation keeps it, stopped or not, until `rota retire {runs[0].label}`."
                if verb == "resized":
                    hint = f"Use `rota container stop {runs[0].label}` first."
            raise Refused(
                f"Volume {volume.name} cannot be {verb} while it is attached to {name_runs(run.id for run in runs)}.\n"
                f"{hint}"
            )

    def _require_within_limits(self, volume: Volume, more: int, now: float) -> None:
        person = self._directory.people[volume.owner]
        for limit in self._limits.rules(now).on_run(person, volume.team, None, "volume_size"):
            held = sum(each.size for each in self.attachments.within(limit.scope))
            if limit.value is not None and held + more > Fraction(limit.value):
                raise Refused(
                    f"This needs {format_size(more)} more. The volumes of {limit.scope} have {format_size(held)}, "
                    f"and the limit is {limit}.\nAsk for less, remove one, or ask an admin to raise it."
                )
        left = self._ledger.available(volume.payer, now)
        if self._pools[volume.pool].pool.prices.volume and left is not None and left <= 0:
            raise Refused(
                f"Volumes in pool {volume.pool} have a price, and {volume.payer} has {format_credits(left)} available."
                f"\nAsk an admin for {more_for(volume.payer)}."
            )

    def _require_share(self, principal: Principal, volume: Volume, more: int, now: float) -> None:
        """Keep one person from taking the server's whole disk, unless an admin has set their `volume_size`."""
        person, local = self._directory.people[volume.owner], self._local.get(volume.pool)
        if not local or principal.admin or self._limits.rules(now).personal(person, "volume_size").source:
            return
        own = [each for each in self._saved.values() if each.owner == person.id and each.pool == volume.pool]
        held = sum(each.size if each.name in self.attachments.busy else local.allocated(each) for each in own)
        free = local.free()
        most = int((free + sum(map(local.allocated, own))) * _DEFAULT_SHARE)
        if held + more > most:
            raise Refused(
                f"This needs {format_size(more)} of the server's disk, which has {format_size(free)} free. Your "
                f"volumes have {format_size(held)}, and may have {format_size(most)}: three quarters of what others "
                "have left.\nAsk for less, remove one, or ask an admin to set your limit volume_size."
            )

    async def _account(
        self, person: Person, find: Callable[[Person], Awaitable[Account | None]] = own_account
    ) -> Account:
        if not (account := await find(person)):
            raise Refused(f"{person.name} has no Unix account. An admin can `rota user set` --account or --uid.")
        return account

    @contextmanager
    def _busy(self, volume: Volume, what: str) -> Iterator[None]:
        """Mark a volume as being made, resized or removed, while its engine is asked to do that."""
        self.attachments.busy[volume.name] = what
        try:
            with asking(volume.pool):
                yield
        finally:
            del self.attachments.busy[volume.name]


def _is_visible_to(volume: Volume, person: Person) -> bool:
    return volume.owner == person.id or volume.open_to(person)
