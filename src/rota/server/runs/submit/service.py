"""Validates requests and puts them in the queue.

While the disk is nearly full, each person has an allowance, so that their submits cannot fill it through the database.
"""

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rota.model.errors import BadInput, Refused, RotaError, Unavailable
from rota.model.names import UNNAMED, same_name
from rota.model.people import Principal
from rota.model.requests import Dependencies, Grant, IgnoredOptions, Kind, Payload, Request
from rota.model.runs import Hold, Progress, Run
from rota.model.sizes import MAX_QUEUED, RESERVE
from rota.model.states import State
from rota.model.words import format_size
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.pools.registry import Pools
from rota.server.runs.arrays import Arrays
from rota.server.runs.dependencies import Dependents
from rota.server.runs.stopping import cancel
from rota.server.runs.submit.admission import Admission
from rota.server.runs.submit.environments import Environments
from rota.storage.space import Resource, margin, space

_RECORD = 2048  # about the bytes of a run's row, less its command


class SubmitAllowance:
    """Limits each person's submits to a third of the free space, once that is under the disk's margin."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._stored = Counter[int]()  # bytes by person, since the disk last had room
        self._latest: dict[int, Payload] = {}  # by person: the database stores equal ones once

    def spend(self, owner: int, submits: Sequence[tuple[Request, Payload]]) -> None:
        """Count what these would store, or refuse them all."""
        total, free = space(self._home, Resource.BYTES)
        if free >= margin(total, Resource.BYTES):
            self._stored.clear()
            self._latest.clear()
            return
        stored, latest = self._stored[owner], self._latest.get(owner, Payload())
        for request, payload in submits:
            stored += _RECORD + sum(map(len, request.command)) + _new_bytes(payload, latest)
            latest = payload
        if stored > free // 3:
            raise Refused(
                f"The server's disk is nearly full ({format_size(free)} free), and your submits would have taken "
                f"{format_size(stored)} of its last space, so nothing was submitted.\n"
                "Ask an admin to free some. An --array stores its script and environment only once."
            )
        self._stored[owner], self._latest[owner] = stored, latest


def _new_bytes(payload: Payload, before: Payload) -> int:
    script = len(payload.script.text) if payload.script and payload.script != before.script else 0
    if payload.environment == before.environment:
        return script
    return script + sum(len(name) + len(value) for name, value in payload.environment.items())


_POOL_WAIT = 30  # seconds that a submit waits for its pool's first answer


class Backlogs:
    """Limits how many unfinished runs each person has, so that one person cannot fill the server's memory."""

    def __init__(self, live: LiveRuns) -> None:
        self.most = MAX_QUEUED
        self._counts = Counter[int]()
        live.observe(self._on_change)

    def require_room(self, owner: int, more: int) -> None:
        if self._counts[owner] + more > self.most:
            raise Refused(
                f"You have {self._counts[owner]:,} runs that have not ended, and the limit is {self.most:,}, "
                "so nothing was submitted.\nWait or cancel some, use --array, or ask an admin to raise max_queued."
            )

    def _on_change(self, before: Run | None, run: Run) -> None:
        if before and not before.state.ended:
            self._counts[run.owner] -= 1
        if not run.state.ended:
            self._counts[run.owner] += 1


class Submit(NamedTuple):
    """A request to queue, with its payload and its idempotency key."""

    request: Request
    payload: Payload
    key: str | None = None
    ignored_options: IgnoredOptions = IgnoredOptions()


class Submissions:
    def __init__(
        self,
        home: Path,
        store: Store,
        live: LiveRuns,
        pools: Pools,
        admission: Admission,
        arrays: Arrays,
        dependents: Dependents,
        environments: Environments,
        hooks: Hooks,
    ) -> None:
        self._environments = environments
        self._home, self._store, self._live, self._admission = home, store, live, admission
        self._pools, self._arrays, self._dependents = pools, arrays, dependents
        self._hooks, self.backlogs = hooks, Backlogs(live)
        self._allowance = SubmitAllowance(home)
        self._unsaved_keys: dict[tuple[int, str | None], int] = {}

    async def submit(self, principal: Principal, batch: Sequence[Submit]) -> list[Run]:
        """Queue all the requests of a batch, or none, and return their runs once they are on disk.

        A request whose key an earlier run has gets that run, and queues nothing.
        """
        owner = principal.person.id
        # A personal server that this very command started has yet to hear from its clusters.
        await self._pools.wait_until_tried({each.request.pool for each in batch}, _POOL_WAIT)
        with_gpus = {each.request.pool for each in batch if each.request.gpus.count or each.request.tasks.gpus}
        await self._pools.wait_until_gpus_listed(with_gpus)
        for prepare in self._hooks.before_submit:
            await prepare(principal.person)
        try:
            earlier = [self._run_with_key(owner, each.key) for each in batch]
        except Unavailable as error:
            raise Unavailable(f"{error} Nothing was submitted.") from None
        if not all(earlier):
            self.require_room()
            self.backlogs.require_room(owner, earlier.count(None))
        _require_distinct_keys(batch)
        validated = {at: self._validate(principal, batch, at) for at, run in enumerate(earlier) if not run}
        granted = {at: (batch[at].request, grant) for at, (grant, _) in validated.items()}
        for validate in self._hooks.validate_batch:
            validate(principal.person, granted)
        if validated:
            self._allowance.spend(owner, [(batch[at].request, batch[at].payload) for at in validated])

        added: dict[int, Run] = {}
        try:
            for at, (grant, awaiting) in validated.items():
                added[at] = self._add(principal, batch[at], grant, awaiting)
                self._dependents.begin(added[at])  # it may need the database
            await self._store.journal.commit()
        except Unavailable as error:
            for run in added.values():
                self._withdraw(run)
            raise Unavailable(f"{error} Nothing was submitted.") from None
        finally:
            for run in added.values():
                self._unsaved_keys.pop((owner, run.key), None)
        return [self._latest(run or added[at]) for at, run in enumerate(earlier)]

    def dry_run(self, principal: Principal, submit: Submit) -> Run:
        """Return the run that a request would make, or raise its refusal. Nothing is queued."""
        granted, awaiting = self._validate(principal, [submit], 0)
        person, request = principal.person, submit.request
        return Run(self._live.next_id, person.id, person.name, request, granted, time.time(), "", awaiting=awaiting)

    def add(self, principal: Principal, submit: Submit, granted: Grant) -> Run:
        """Queue a request that has just passed `dry_run`. The caller commits it together with its own records."""
        run = self._add(principal, submit, granted, self._dependents.resolve(submit.request, principal.person.id))
        del self._unsaved_keys[run.owner, run.key]
        return self._dependents.begin(run)

    def _run_with_key(self, owner: int, key: str | None) -> Run | None:
        if not key:
            return None
        if run_id := self._unsaved_keys.get((owner, key)):
            return self._live[run_id]
        return self._store.run_with_key(owner, key)

    def _latest(self, run: Run) -> Run:
        """Return the run's current state, or `run` if the database is down: an accepted submit must not fail."""
        try:
            return self._live[run.id]
        except Unavailable:
            return run

    def require_room(self) -> None:
        """Refuse if the server's disk is full."""
        if (free := shutil.disk_usage(self._home).free) < RESERVE:
            raise Unavailable(
                f"The disk that holds {self._home} is full ({format_size(free)} left), so nothing was submitted.\n"
                "Free some space and submit again. Runs that the server already has are safe."
            )

    def _validate(self, principal: Principal, batch: Sequence[Submit], at: int) -> tuple[Grant, Dependencies]:
        """Return the grant and the open dependencies of one request of a batch, or refuse it."""
        request, _, _, ignored = batch[at]
        try:
            if request.kind is Kind.RESERVATION and request.name != UNNAMED:
                self._require_free_name(principal, request.name, batch[:at])
            granted = self._admission.grant(principal.person, request, time.time())
            if ignored.refusal and not self._pools[granted.pool].engine.abilities.takes_sbatch_options:
                raise ignored.refusal
            for validate in self._hooks.validate_submit:
                validate(principal.person, request, granted)
            return granted, self._dependents.resolve(request, principal.person.id)
        except RotaError as error:
            if len(batch) == 1:
                raise
            raise type(error)(f"Job {at + 1} of the batch: {error}") from None

    def _require_free_name(self, principal: Principal, name: str, earlier: Sequence[Submit]) -> None:
        own = (run.request for run in self._live if run.owner == principal.person.id)
        for other in (*own, *(each.request for each in earlier)):
            if other.kind is Kind.RESERVATION and same_name(other.name, name):
                raise Refused(
                    f"You already have a reservation named {other.name}.\n"
                    f"Choose another name, or end that one with `rota retire {other.name}`.",
                    existing=other.name,
                )

    def _add(self, principal: Principal, submit: Submit, granted: Grant, awaiting: Dependencies) -> Run:
        request, payload, key, _ = submit
        if request.after.singleton:  # runs of the same name may be earlier in the same batch
            awaiting = self._dependents.resolve(request, principal.person.id)
        variables = payload.named if granted.image else payload.environment
        run = Run(
            id=self._live.new_id(),
            owner=principal.person.id,
            user=principal.person.name,
            request=request,
            grant=granted,
            submitted_at=time.time(),
            environment=self._environments.keep(principal.person.id, variables),
            script=self._store.keep(payload.script) if payload.script else None,
            key=key,
            state=State.PENDING if request.start else State.STOPPED,
            reason="" if request.start else "It has been made, and not yet started.",
            hold=Hold.OWNER if request.hold else None,
            awaiting=awaiting,
            not_before=request.begin if request.begin and request.begin > time.time() else None,
            progress=Progress(request.array.indices) if request.array else None,
        )
        self._unsaved_keys[run.owner, key] = run.id
        return self._live.add(run)

    def _withdraw(self, run: Run) -> None:
        """Cancel a run that could not be saved. Its submitter was told so, and it must not start later."""
        cancel(self._live, self._arrays, self._live[run.id], "It could not be saved, so it was never accepted.")
        self._live.update(replace(self._live[run.id], key=None))


def _require_distinct_keys(batch: Sequence[Submit]) -> None:
    places: dict[str, int] = {}
    for at, submit in enumerate(batch):
        if submit.key and places.setdefault(submit.key, at) != at:
            raise BadInput(f"Job {at + 1} of the batch: Its key is that of an earlier job in the batch.")
