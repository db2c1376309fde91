"""Keeps groups of replicas as they are wanted.

All that must last is in the replicas' own runs. So a new server is told what is wanted, checks what runs, and goes on.
"""

import asyncio
import math
import random
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from rota.model.errors import NotAllowed, RotaError
from rota.model.people import Principal
from rota.model.requests import Health, Payload, Role
from rota.model.runs import Run
from rota.model.states import State
from rota.model.words import format_duration
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.attempts.service import Spawn
from rota.server.core.live import LiveRuns
from rota.server.core.tasks import keep_running
from rota.server.features.manifests.model import Part
from rota.server.features.services.endpoints import Endpoint, Endpoints
from rota.server.features.services.health import Checks
from rota.server.features.services.model import PROXY_TOKEN, Template, written_volumes
from rota.server.features.services.policy import ReplicaStatus, back_off, next_moves
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.runs import stopping
from rota.server.runs.arrays import Arrays
from rota.server.runs.explanations import Explanations
from rota.server.runs.submit.service import Submissions, Submit

_PORTS = range(10000, 19000)  # below those of rendezvous and of pods
_STEADY = 60  # seconds of readiness after which earlier failures are forgotten
_BLOCKED_AFTER = 5
_AFTER_REFUSAL = 2
_PORT_IN_WORD = re.compile(r"\$(PORT\b|\{PORT\}|\(PORT\))")


@dataclass(frozen=True, slots=True)
class Wanted:
    owner: int
    template: Template
    revision: str
    count: int
    drain: float
    rolling: bool = True  # old replicas take requests until new ones are ready


@dataclass(frozen=True, slots=True)
class ReplicaContext:
    """What a group works with."""

    live: LiveRuns
    arrays: Arrays
    directory: Directory
    pools: Pools
    submissions: Submissions
    exec_endpoints: ExecEndpoints
    explanations: Explanations
    spawn: Spawn


@dataclass(slots=True)
class _Replica:
    role: Role
    endpoint: Endpoint
    checks: Checks
    watching: asyncio.Task[None]
    retires_at: float | None = None  # it gets no more requests, and is stopped once it has none, or at this time


class Group:
    def __init__(self, name: str, wanted: Wanted, means: ReplicaContext) -> None:
        self.name, self.wanted, self._means = name, wanted, means
        self.endpoints = Endpoints(self._why_none, self._freed)
        self.failures, self.trouble = 0, ""
        self._not_before = 0.0
        self._replicas: dict[int, _Replica] = {}
        self._changed = asyncio.Event()
        self.closed = ""  # why
        for run in means.live:
            if run.request.role and run.request.role.group == name:
                self.hear(run)
        self.want(wanted)

    def want(self, wanted: Wanted) -> None:
        if wanted.revision != self.wanted.revision:
            self.failures, self.trouble, self._not_before = 0, "", 0
        self.wanted, self.endpoints.expected = wanted, wanted.count > 0 and not self.failing
        for replica in self._replicas.values():
            if not wanted.rolling and replica.role.revision != wanted.revision:
                self._retire(replica)
        self._changed.set()

    def close(self, reason: str) -> None:
        """It must hear of its runs no more."""
        self.closed, self.endpoints.expected = reason, False
        while self._replicas:
            run_id, replica = self._replicas.popitem()
            replica.watching.cancel()
            self.endpoints.offer(replica.endpoint, False)
            self._stop(run_id, reason)
        self._changed.set()

    def hear(self, run: Run) -> None:
        """Of a change to one of its runs."""
        if run.id not in self._replicas and not run.state.ended:
            self._adopt(run)
        if not (replica := self._replicas.get(run.id)):
            return
        replica.endpoint.ready &= run.state is State.RUNNING
        self._offer(run.id)
        if run.state.ended:
            del self._replicas[run.id]
            replica.watching.cancel()
            if run.state is not State.CANCELLED and replica.retires_at is None:
                self._count_failure(
                    replica, f"Run {run.id} ended. {run.reason} See `rota logs {run.id}`.{self._clash()}"
                )
        self._changed.set()

    async def keep(self) -> None:
        while not self.closed:
            self._changed.clear()
            if self._move():
                await self._start_one()
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(self._next_due()):
                    await self._changed.wait()

    @property
    def failing(self) -> bool:
        """One failure may be bad luck."""
        return self.failures > 1

    @property
    def busy(self) -> bool:
        return any(each.endpoint.requests for each in self._replicas.values())

    @property
    def outdated(self) -> bool:
        return any(each.role.revision != self.wanted.revision for each in self._replicas.values())

    @property
    def runs(self) -> list[int]:
        return list(self._replicas)

    def parts(self) -> list[Part]:
        return [self._part(self._means.live[run_id], replica) for run_id, replica in self._replicas.items()]

    def hindrance(self) -> str:
        """What keeps it from having all that is wanted."""
        if (left := self._not_before - time.time()) > 0:
            return f"{self.trouble} Next try in {format_duration(max(left, 1))}."
        waits = (part.reason for part in self.parts() if part.state in ("pending", "starting", "unready"))
        return f"{self.trouble} {next(waits, '')}".strip()

    def _part(self, run: Run, replica: _Replica) -> Part:
        state, reason = str(run.state), self._means.explanations.of(run).reason
        if run.state is State.RUNNING and replica.retires_at is not None:
            state, reason = "draining", "It is finishing its requests."
        elif run.state is State.RUNNING and replica.endpoint.ready:
            state = "ready"
        elif run.state is State.RUNNING:
            state, reason = "unready", f"Not ready: {replica.checks.complaint or 'it has yet to be checked'}."
        elif run.state is State.PENDING:
            reason += self._way_to_make_room()
        return Part(f"revision {replica.role.revision}", state, run.id, reason)

    def _way_to_make_room(self) -> str:
        old = [each for each in self._replicas.values() if each.role.revision != self.wanted.revision]
        if self.wanted.count != 1 or len(old) != 1 or old[0].retires_at is not None:
            return ""
        run_id = old[0].endpoint.run
        return f" Run {run_id} serves meanwhile. `rota cancel {run_id}` frees what it holds, with a gap in service."

    def _clash(self) -> str:
        """A likely cause of a replica's end."""
        if not (holder := next(filter(self._has_fixed_port, self._replicas.values()), None)):
            return ""
        return f" Run {holder.endpoint.run} has port {holder.endpoint.target}: replicas on one machine must use $PORT."

    def _has_fixed_port(self, replica: _Replica) -> bool:
        if replica.endpoint.target != self.wanted.template.port:
            return False
        abilities = self._means.pools[self._means.live[replica.endpoint.run].grant.pool].engine.abilities
        return not (abilities.private_ports or abilities.rents)

    def _in_the_way(self, replica: _Replica) -> bool:
        held = written_volumes(self._means.live[replica.endpoint.run].request)
        return bool(held & written_volumes(self.wanted.template.request)) or self._has_fixed_port(replica)

    def _why_none(self) -> str:
        """For a visitor, who may be anyone."""
        return "No replica is ready." if self.wanted.count else "The service is scaled to no replicas."

    def _adopt(self, run: Run) -> None:
        role = run.request.role
        assert role
        means = self._means
        endpoint = Endpoint(means.live, means.exec_endpoints, run.id, role.ports[0] if role.ports else 0, role.token)
        checks = Checks(means.live, endpoint, role, partial(self._offer, run.id))
        self._replicas[run.id] = _Replica(role, endpoint, checks, means.spawn(self._watch(run.id, checks)))

    async def _watch(self, run_id: int, checks: Checks) -> None:
        verdict = await checks.until_unfit()
        replica = self._replicas[run_id]
        self._count_failure(replica, f"Run {run_id} was replaced. {verdict}")
        self._retire(replica)
        self._stop(run_id, verdict)

    def _offer(self, run_id: int) -> None:
        replica = self._replicas[run_id]
        self.endpoints.offer(replica.endpoint, replica.endpoint.ready and replica.retires_at is None)
        if self.failures and sum(map(self._steady, self._replicas.values())) >= self.wanted.count > 0:
            self.failures, self.trouble, self.endpoints.expected = 0, "", True
        self._changed.set()

    def _steady(self, replica: _Replica) -> bool:
        since = replica.checks.ready_since
        return bool(since and replica.role.revision == self.wanted.revision and time.monotonic() - since > _STEADY)

    def _freed(self, endpoint: Endpoint) -> None:
        if (replica := self._replicas.get(endpoint.run)) and replica.retires_at is not None:
            self._changed.set()

    def _count_failure(self, replica: _Replica, trouble: str) -> None:
        if replica.role.revision == self.wanted.revision:
            self.failures = 0 if self._steady(replica) else self.failures
            self._back_off(trouble)

    def _back_off(self, trouble: str, least: float = 0) -> None:
        self.failures, self.trouble = self.failures + 1, trouble
        self._not_before = time.time() + max(back_off(self.failures), least)
        self.endpoints.expected &= not self.failing

    def _move(self) -> int:
        """Retires and stops those that should go, and gives how many to start now."""
        live, now = self._means.live, time.time()
        staying = [(live[run_id], each) for run_id, each in self._replicas.items() if each.retires_at is None]
        staying = [(run, each) for run, each in staying if run.state not in (State.STOPPING, State.FINISHING)]
        moves = next_moves(self.wanted.count, [self._standing(run, each, now) for run, each in staying])
        # A new server cannot tell the good from the bad until it has checked them.
        if all(each.checks.checked or run.state is not State.RUNNING for run, each in staying):
            for run_id in moves.retire:
                self._retire(self._replicas[run_id])
        for run_id, each in list(self._replicas.items()):
            if each.retires_at is not None and (not each.endpoint.requests or now >= each.retires_at):
                current = each.role.revision == self.wanted.revision
                self._stop(run_id, "Fewer replicas are wanted." if current else "Replaced by a newer revision.")
        if any(each.retires_at is not None and self._in_the_way(each) for each in self._replicas.values()):
            return 0
        return moves.start if now >= self._not_before else 0

    def _standing(self, run: Run, replica: _Replica, now: float) -> ReplicaStatus:
        blocked = run.state is State.PENDING and now >= run.submitted_at + _BLOCKED_AFTER
        current = replica.role.revision == self.wanted.revision
        return ReplicaStatus(run.id, current, replica.endpoint.ready, blocked, self._in_the_way(replica))

    def _next_due(self) -> float | None:
        times = [self._not_before, *(each.retires_at or 0 for each in self._replicas.values())]
        times += [self._means.live[run_id].submitted_at + _BLOCKED_AFTER for run_id in self._replicas]
        now = time.time()
        # One that fell due a moment ago may have been missed by the pass that has just ended.
        due = min((each for each in times if each > now - 0.1), default=math.inf)
        return None if due == math.inf else max(due - now, 0.05)

    def _retire(self, replica: _Replica) -> None:
        replica.retires_at = replica.retires_at or time.time() + self.wanted.drain
        self._offer(replica.endpoint.run)

    def _stop(self, run_id: int, reason: str) -> None:
        run = self._means.live.get(run_id)
        stop = run.attempt.stop if run and run.attempt else None
        if run and not (run.state is State.FINISHING or (stop and stop.state.ended)):
            stopping.cancel(self._means.live, self._means.arrays, run, reason)

    async def _start_one(self) -> None:
        person = self._means.directory.people[self.wanted.owner]
        try:
            if not person.active:
                raise NotAllowed(f"{person.name} is no longer a user of this server.")
            (run,) = await self._means.submissions.submit(Principal(person), [self._submit()])
            if self.closed:
                self._stop(run.id, self.closed)
        except RotaError as error:
            self._back_off(" ".join(str(error).splitlines()), _AFTER_REFUSAL)

    def _submit(self) -> Submit:
        """Replicas may share a machine, so each has its own port. One that finds it taken fails, and is replaced."""
        template = self.wanted.template
        taken = {port for run in self._means.live if run.request.role for port in run.request.role.ports}
        port = random.choice([port for port in _PORTS if port not in taken] or _PORTS)  # those that wait hold none
        ports = tuple(filter(None, (port, template.port))) if template.health else ()
        token = secrets.token_urlsafe(32)
        role = Role(self.name, self.wanted.revision, ports, template.health or Health(), token, template.closed)
        variables = {"PYTHONUNBUFFERED": "1", **template.environment, "PORT": str(port), PROXY_TOKEN: token}
        request = replace(template.request, role=role, command=_with_port(template.request.command, port))
        return Submit(request, Payload(variables, template.script, variables))


def _with_port(command: tuple[str, ...], port: int) -> tuple[str, ...]:
    """An image's command has no shell to fill it in. A word with spaces is a script, and is left to its own."""
    return tuple(_PORT_IN_WORD.sub(str(port), word) if len(word.split()) == 1 else word for word in command)


class Groups:
    def __init__(self, means: ReplicaContext) -> None:
        self._means = means
        self._groups: dict[str, Group] = {}
        means.live.observe(self._on_change)

    def __getitem__(self, name: str) -> Group:
        return self._groups[name]

    def want(self, name: str, wanted: Wanted) -> Group:
        if name in self._groups:
            self._groups[name].want(wanted)
        else:
            self._groups[name] = Group(name, wanted, self._means)
            self._means.spawn(keep_running(self._groups[name].keep))
        return self._groups[name]

    def drop(self, name: str, reason: str) -> None:
        """Its replicas are stopped at once."""
        self._groups.pop(name).close(reason)

    def end_unwanted(self) -> None:
        for run in list(self._means.live):
            if run.request.role and run.request.role.group not in self._groups and run.state is not State.STOPPING:
                stopping.cancel(self._means.live, self._means.arrays, run, "It is no longer wanted.")

    def _on_change(self, _: Run | None, run: Run) -> None:
        if run.request.role and (group := self._groups.get(run.request.role.group)):
            group.hear(run)
