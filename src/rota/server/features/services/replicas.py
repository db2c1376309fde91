"""Keeps each group of replicas at its wanted count and revision.

All lasting state is in the replicas' own runs. So a new server is told what is wanted, checks what runs, and goes on.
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
from rota.server.features.services.health import HealthChecks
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
    """What a group of replicas should be."""

    owner: int
    template: Template
    revision: str
    count: int
    drain: float
    rolling: bool = True  # old replicas take requests until new ones are ready


@dataclass(frozen=True, slots=True)
class ReplicaContext:
    """The parts of the server that a group uses."""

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
    checks: HealthChecks
    watching: asyncio.Task[None]
    retires_at: float | None = None  # it gets no more requests, and is stopped once it has none, or at this time


class Group:
    """The replicas of one service, or one person's query engines on one cluster."""

    def __init__(self, name: str, wanted: Wanted, context: ReplicaContext) -> None:
        self.name, self.wanted, self._context = name, wanted, context
        self.endpoints = Endpoints(self._why_none, self._freed)
        self.failures, self.error_text = 0, ""
        self.failed_run: int | None = None  # the last replica that counted as a failure
        self._not_before = 0.0
        self._replicas: dict[int, _Replica] = {}
        self._changed = asyncio.Event()
        self.closed = ""  # the reason, once it is closed
        for run in context.live:
            if run.request.role and run.request.role.group == name:
                self.on_run_changed(run)
        self.want(wanted)

    def want(self, wanted: Wanted) -> None:
        """Change what the group should be. A new revision clears the count of failures."""
        if wanted.revision != self.wanted.revision:
            self.failures, self.error_text, self._not_before = 0, "", 0
        self.wanted, self.endpoints.expected = wanted, wanted.count > 0 and not self.failing
        for replica in self._replicas.values():
            if not wanted.rolling and replica.role.revision != wanted.revision:
                self._retire(replica)
        self._changed.set()

    def close(self, reason: str) -> None:
        """Stop all the replicas. The group must not be told of changes to its runs after this."""
        self.closed, self.endpoints.expected = reason, False
        while self._replicas:
            run_id, replica = self._replicas.popitem()
            replica.watching.cancel()
            self.endpoints.offer(replica.endpoint, False)
            self._stop(run_id, reason)
        self._changed.set()

    def on_run_changed(self, run: Run) -> None:
        """Follow a change to one of the group's runs."""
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
                    replica, f"Run {run.id} ended. {run.reason} See `rota logs {run.id}`.{self._port_conflict_hint()}"
                )
        self._changed.set()

    async def keep(self) -> None:
        """Start and retire replicas until the group is closed."""
        while not self.closed:
            self._changed.clear()
            if self._step():
                await self._start_one()
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(self._next_due()):
                    await self._changed.wait()

    @property
    def failing(self) -> bool:
        """Whether replicas have failed more than once in a row. One failure may be bad luck."""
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
        """Return each replica's state, for the status of a manifest."""
        return [self._part(self._context.live[run_id], replica) for run_id, replica in self._replicas.items()]

    def why_not_ready(self) -> str:
        """Return what keeps the group from having all its replicas ready."""
        if (left := self._not_before - time.time()) > 0:
            return f"{self.error_text} Next try in {format_duration(max(left, 1))}."
        waits = (part.reason for part in self.parts() if part.state in ("pending", "starting", "unready"))
        return f"{self.error_text} {next(waits, '')}".strip()

    def _part(self, run: Run, replica: _Replica) -> Part:
        state, reason = str(run.state), self._context.explanations.of(run).reason
        if run.state is State.RUNNING and replica.retires_at is not None:
            state, reason = "draining", "It is finishing its requests."
        elif run.state is State.RUNNING and replica.endpoint.ready:
            state = "ready"
        elif run.state is State.RUNNING:
            state, reason = "unready", f"Not ready: {replica.checks.error_text or 'it has yet to be checked'}."
        elif run.state is State.PENDING:
            reason += self._capacity_hint()
        return Part(f"revision {replica.role.revision}", state, run.id, reason)

    def _capacity_hint(self) -> str:
        old = [each for each in self._replicas.values() if each.role.revision != self.wanted.revision]
        if self.wanted.count != 1 or len(old) != 1 or old[0].retires_at is not None:
            return ""
        run_id = old[0].endpoint.run
        return f" Run {run_id} serves meanwhile. `rota cancel {run_id}` frees what it holds, with a gap in service."

    def _port_conflict_hint(self) -> str:
        """Return a hint if another replica has the fixed port, which is a likely cause of a replica's end."""
        if not (holder := next(filter(self._has_fixed_port, self._replicas.values()), None)):
            return ""
        return f" Run {holder.endpoint.run} has port {holder.endpoint.target}: replicas on one machine must use $PORT."

    def _has_fixed_port(self, replica: _Replica) -> bool:
        if replica.endpoint.target != self.wanted.template.port:
            return False
        abilities = self._context.pools[self._context.live[replica.endpoint.run].grant.pool].engine.abilities
        return not (abilities.private_ports or abilities.rents)

    def _conflicts(self, replica: _Replica) -> bool:
        """Return whether a replica holds a volume or a port that its successor needs."""
        held = written_volumes(self._context.live[replica.endpoint.run].request)
        return bool(held & written_volumes(self.wanted.template.request)) or self._has_fixed_port(replica)

    def _why_none(self) -> str:
        """Return why no replica takes requests, with no details, since the client may be anyone."""
        return "No replica is ready." if self.wanted.count else "The service is scaled to no replicas."

    def _adopt(self, run: Run) -> None:
        role = run.request.role
        assert role
        context = self._context
        endpoint = Endpoint(
            context.live, context.exec_endpoints, run.id, role.ports[0] if role.ports else 0, role.token
        )
        checks = HealthChecks(context.live, endpoint, role, partial(self._offer, run.id))
        self._replicas[run.id] = _Replica(role, endpoint, checks, context.spawn(self._watch(run.id, checks)))

    async def _watch(self, run_id: int, checks: HealthChecks) -> None:
        reason = await checks.until_unhealthy()
        replica = self._replicas[run_id]
        self._count_failure(replica, f"Run {run_id} was replaced. {reason}")
        self._retire(replica)
        self._stop(run_id, reason)

    def _offer(self, run_id: int) -> None:
        replica = self._replicas[run_id]
        self.endpoints.offer(replica.endpoint, replica.endpoint.ready and replica.retires_at is None)
        if self.failures and sum(map(self._steady, self._replicas.values())) >= self.wanted.count > 0:
            self.failures, self.error_text, self.endpoints.expected = 0, "", True
        self._changed.set()

    def _steady(self, replica: _Replica) -> bool:
        since = replica.checks.ready_since
        return bool(since and replica.role.revision == self.wanted.revision and time.monotonic() - since > _STEADY)

    def _freed(self, endpoint: Endpoint) -> None:
        if (replica := self._replicas.get(endpoint.run)) and replica.retires_at is not None:
            self._changed.set()

    def _count_failure(self, replica: _Replica, error_text: str) -> None:
        if replica.role.revision == self.wanted.revision:
            self.failures = 0 if self._steady(replica) else self.failures
            self.failed_run = replica.endpoint.run
            self._back_off(error_text)

    def _back_off(self, error_text: str, least: float = 0) -> None:
        self.failures, self.error_text = self.failures + 1, error_text
        self._not_before = time.time() + max(back_off(self.failures), least)
        self.endpoints.expected &= not self.failing

    def _step(self) -> int:
        """Retire and stop the replicas that should go, and return how many to start now."""
        live, now = self._context.live, time.time()
        staying = [(live[run_id], each) for run_id, each in self._replicas.items() if each.retires_at is None]
        staying = [(run, each) for run, each in staying if run.state not in (State.STOPPING, State.FINISHING)]
        moves = next_moves(self.wanted.count, [self._status(run, each, now) for run, each in staying])
        # A new server cannot tell the good from the bad until it has checked them.
        if all(each.checks.checked or run.state is not State.RUNNING for run, each in staying):
            for run_id in moves.retire:
                self._retire(self._replicas[run_id])
        for run_id, each in list(self._replicas.items()):
            if each.retires_at is not None and (not each.endpoint.requests or now >= each.retires_at):
                current = each.role.revision == self.wanted.revision
                self._stop(run_id, "Fewer replicas are wanted." if current else "Replaced by a newer revision.")
        if any(each.retires_at is not None and self._conflicts(each) for each in self._replicas.values()):
            return 0
        return moves.start if now >= self._not_before else 0

    def _status(self, run: Run, replica: _Replica, now: float) -> ReplicaStatus:
        blocked = run.state is State.PENDING and now >= run.submitted_at + _BLOCKED_AFTER
        current = replica.role.revision == self.wanted.revision
        return ReplicaStatus(run.id, current, replica.endpoint.ready, blocked, self._conflicts(replica))

    def _next_due(self) -> float | None:
        """Return the seconds until the next timed step, or None if there is none."""
        times = [self._not_before, *(each.retires_at or 0 for each in self._replicas.values())]
        times += [self._context.live[run_id].submitted_at + _BLOCKED_AFTER for run_id in self._replicas]
        now = time.time()
        # One that fell due a moment ago may have been missed by the pass that has just ended.
        due = min((each for each in times if each > now - 0.1), default=math.inf)
        return None if due == math.inf else max(due - now, 0.05)

    def _retire(self, replica: _Replica) -> None:
        replica.retires_at = replica.retires_at or time.time() + self.wanted.drain
        self._offer(replica.endpoint.run)

    def _stop(self, run_id: int, reason: str) -> None:
        run = self._context.live.get(run_id)
        stop = run.attempt.stop if run and run.attempt else None
        if run and not (run.state is State.FINISHING or (stop and stop.state.ended)):
            stopping.cancel(self._context.live, self._context.arrays, run, reason)

    async def _start_one(self) -> None:
        person = self._context.directory.people[self.wanted.owner]
        try:
            if not person.active:
                raise NotAllowed(f"{person.name} is no longer a user of this server.")
            (run,) = await self._context.submissions.submit(Principal(person), [self._submit()])
            if self.closed:
                self._stop(run.id, self.closed)
        except RotaError as error:
            self._back_off(" ".join(str(error).splitlines()), _AFTER_REFUSAL)

    def _submit(self) -> Submit:
        """Return the submit for a new replica.

        Replicas may share a machine, so each has its own port. One that finds it taken fails, and is replaced.
        """
        template = self.wanted.template
        taken = {port for run in self._context.live if run.request.role for port in run.request.role.ports}
        port = random.choice([port for port in _PORTS if port not in taken] or _PORTS)  # those that wait hold none
        ports = tuple(filter(None, (port, template.port))) if template.health else ()
        token = secrets.token_urlsafe(32)
        role = Role(self.name, self.wanted.revision, ports, template.health or Health(), token)
        variables = {"PYTHONUNBUFFERED": "1", **template.environment, "PORT": str(port), PROXY_TOKEN: token}
        request = replace(template.request, role=role, command=_with_port(template.request.command, port))
        return Submit(request, Payload(variables, template.script, variables))


def _with_port(command: tuple[str, ...], port: int) -> tuple[str, ...]:
    """Fill in $PORT, since an image's command has no shell.

    A word with spaces is a script, and is left to its shell.
    """
    return tuple(_PORT_IN_WORD.sub(str(port), word) if len(word.split()) == 1 else word for word in command)


class Groups:
    """Every group of replicas, by name."""

    def __init__(self, context: ReplicaContext) -> None:
        self._context = context
        self._groups: dict[str, Group] = {}
        context.live.observe(self._on_change)

    def __getitem__(self, name: str) -> Group:
        return self._groups[name]

    def want(self, name: str, wanted: Wanted) -> Group:
        if name in self._groups:
            self._groups[name].want(wanted)
        else:
            self._groups[name] = Group(name, wanted, self._context)
            self._context.spawn(keep_running(self._groups[name].keep))
        return self._groups[name]

    def drop(self, name: str, reason: str) -> None:
        """Remove a group, and stop its replicas at once."""
        self._groups.pop(name).close(reason)

    def end_unwanted(self) -> None:
        """Cancel the replicas, left by an earlier server, that belong to no group."""
        for run in list(self._context.live):
            if run.request.role and run.request.role.group not in self._groups and run.state is not State.STOPPING:
                stopping.cancel(self._context.live, self._context.arrays, run, "It is no longer wanted.")

    def _on_change(self, _: Run | None, run: Run) -> None:
        if run.request.role and (group := self._groups.get(run.request.role.group)):
            group.on_run_changed(run)
