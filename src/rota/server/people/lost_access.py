"""Stops running work whose owner may no longer use what it was given.

A mount, an open file or a working folder cannot be taken away from a process. So such a run is killed, with no grace
period in which it could go on reading or deleting.
"""

import asyncio
import os
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import psutil

from rota.engines.protocol import Rejected, Signal, Unreachable
from rota.model.errors import RotaError
from rota.model.people import Membership, Person
from rota.model.runs import Run
from rota.model.storage.buckets import Bucket
from rota.model.storage.mounts import Mount, MountKind
from rota.model.storage.volumes import Volume
from rota.model.words import listed
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.runs import stopping
from rota.server.runs.arrays import Arrays
from rota.server.scheduler.queue import Queue

_KILL_TIMEOUT = 10  # seconds for which an admin's command waits for the runs to be gone


class LostAccess:
    def __init__(
        self,
        store: Store,
        live: LiveRuns,
        queue: Queue,
        arrays: Arrays,
        pools: Pools,
        directory: Directory,
        workspaces: Workspaces,
        hooks: Hooks,
    ) -> None:
        self._live, self._queue, self._arrays, self._pools, self._directory = live, queue, arrays, pools, directory
        self._workspaces, self._hooks = workspaces, hooks
        self._writable = {bucket.name for bucket in store.settings(Bucket) if not bucket.read_only}
        self._made_read_only: set[str] = set()  # buckets' names, since runs were last checked
        self._left_a_team: set[int] = set()  # people's ids, since runs were last checked
        self._wake = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()
        store.journal.watch((Person, Bucket, Volume), lambda _: self._wake.set())
        store.journal.watch((Bucket,), self._on_bucket)
        directory.on_person_replaced.append(self._on_person)

    async def run(self) -> None:
        # The last server may have died between saving a change of teams and cancelling the runs.
        self._left_a_team |= {self._live[run_id].owner for run_id in self._queue.holders}
        while True:
            self._wake.clear()
            await self._kill(await self._cancel_runs())
            await self._wake.wait()

    async def stop_runs(self) -> None:
        """Kill every run that has lost access, and wait a while for them to be gone."""
        await self._kill(runs := await self._cancel_runs())
        with suppress(TimeoutError):
            async with asyncio.timeout(_KILL_TIMEOUT):
                for run in runs:
                    while self._live[run.id].attempt:
                        await self._live.changed(run.id)

    async def warning_for_teams(self, person: Person, teams: Sequence[str]) -> str:
        """Say which of a person's runs would be killed if they had only these teams. It is empty if none would."""
        if not set(person.teams) - set(teams):
            return ""
        in_use = await asyncio.to_thread(_paths_in_use, {person.uid}) if person.uid else {}
        after = replace(person, teams=tuple(teams))
        return _warning([run for run in self._holders() if run.owner == person.id and self._loss(run, after, in_use)])

    def warning_for_bucket(self, before: Bucket, after: Bucket) -> str:
        """Say which runs would be killed by a change to a bucket. It is empty if none would."""

        def loses(run: Run) -> bool:
            buckets = (each for each in run.request.mounts if each.kind is MountKind.BUCKET)
            mounts = [each for each in buckets if each.source.partition("/")[0] == before.name]
            writes = not before.read_only and not all(each.read_only for each in mounts)
            shut_out = not after.open_to(self._directory.people[run.owner])
            return bool(mounts) and (shut_out or (after.read_only and writes))

        return _warning(list(filter(loses, self._holders())))

    def _holders(self) -> list[Run]:
        return [self._live[run_id] for run_id in self._queue.holders]

    async def _cancel_runs(self) -> list[Run]:
        async with self._one_at_a_time:
            left, self._left_a_team = self._left_a_team, set()
            uids = {uid for each in left if (uid := self._directory.people[each].uid)}
            paths = await asyncio.to_thread(_paths_in_use, uids) if uids else {}
            lost = self._cancel(paths)
            self._made_read_only.clear()
        return lost

    def _cancel(self, in_use: Mapping[tuple[int | None, int], set[str]]) -> list[Run]:
        """Cancel the runs that have lost access, and return them with those that were already cancelled for it."""
        people = self._directory.people
        lost = [(run, why) for run in self._holders() if (why := self._loss(run, people[run.owner], in_use))]
        for run, why in lost:
            if (attempt := self._live[run.id].attempt) and not (attempt.stop and attempt.stop.state.ended):
                stopping.cancel(self._live, self._arrays, self._live[run.id], f"Stopped, because {why}.")
        return [run for run, _ in lost]

    async def _kill(self, runs: list[Run]) -> None:
        async def kill(run: Run) -> None:
            with suppress(Unreachable, Rejected, RotaError, TimeoutError):  # the cancellation reaches it later
                async with asyncio.timeout(_KILL_TIMEOUT):
                    await self._pools[run.grant.pool].engine.send(run.attempts[-1].id, Signal(signal.SIGKILL))

        await asyncio.gather(*map(kill, runs))

    def _loss(self, run: Run, person: Person, in_use: Mapping[tuple[int | None, int], set[str]]) -> str | None:
        """Return a clause that says what access the run's owner has lost, or None."""
        request = run.request
        if run.slurm_job or not run.attempt:
            return None
        if person.membership is Membership.DELETED:
            return f"the Unix account of {run.user} was deleted"
        shares = run.grant.team or request.role or any(each.kind is not MountKind.PATH for each in request.mounts)
        if person.membership is Membership.REMOVED or (shares and not person.active):
            return f"{run.user} is no longer a user of this server"
        paths = [request.folder, *(each.source for each in request.mounts), *in_use.get((person.uid, run.id), ())]
        confined = person.uid != os.geteuid()  # the server's own account may go anywhere
        for team in (run.grant.team, *map(self._workspaces.team_holding, paths if confined else ())):
            if team and not (person.active and team in person.teams):
                return f"{run.user} is no longer in team {team}, whose files it could still reach"
        return next(filter(None, (self._lost_mount(person, mount) for mount in request.mounts)), None)

    def _lost_mount(self, person: Person, mount: Mount) -> str | None:
        for explain in self._hooks.explain_lost_mount:
            if why := explain(person, mount):
                return why
        name = mount.source.partition("/")[0]
        if mount.kind is MountKind.BUCKET and name in self._made_read_only and not mount.read_only:
            return f"bucket {name} was made read-only, and it could still write there"
        return None

    def _on_bucket(self, bucket: Bucket) -> None:
        if not bucket.read_only:
            self._writable.add(bucket.name)
        elif bucket.name in self._writable:
            self._writable.remove(bucket.name)
            self._made_read_only.add(bucket.name)
            self._cancel({})  # in the same commit, since the next server cannot tell which runs could write

    def _on_person(self, before: Person | None, person: Person) -> None:
        if before and before.active and set(before.teams) - set(person.teams if person.active else ()):
            self._left_a_team.add(person.id)


def _warning(runs: Sequence[Run]) -> str:
    names = listed((f"{run.request.name} ({run.label})" for run in runs), 10) if runs else ""
    return names and f"This at once kills the running work that would lose access: {names}."


def _paths_in_use(uids: Collection[int]) -> dict[tuple[int | None, int], set[str]]:
    """Return the working folders and open files of those users' runs on this machine, by uid and run id."""
    paths: dict[tuple[int | None, int], set[str]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, KeyError, ValueError):
            if (uid := process.uids().real) in uids:
                found = paths.setdefault((uid, int(process.environ()["ROTA_RUN_ID"])), set())
                for link in ("cwd", *(f"fd/{fd}" for fd in os.listdir(f"/proc/{process.pid}/fd"))):
                    with suppress(FileNotFoundError):
                        found.add(os.readlink(f"/proc/{process.pid}/{link}"))
    return paths
