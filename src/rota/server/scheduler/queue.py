"""Keeps the planner's view of the runs up to date, so that a snapshot is only a copy."""

from bisect import bisect_left, insort
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from rota.model.limits import Scope
from rota.model.pools import NodeChoice
from rota.model.runs import Attempt, Run
from rota.model.storage.mounts import MountKind, of_kind
from rota.planner.snapshot import Ask, Cap, Entry, Holder
from rota.server.core.live import LiveRuns

_AFTER_ALL_TASKS = 10**18


class Claim(NamedTuple):
    """What equal waiting runs have in common: their ask, and what their limits and price depend on."""

    ask: Ask
    project: str | None
    payers: tuple[Scope, ...]
    stated_time: int | None
    movable: bool = False
    choice: NodeChoice = NodeChoice()


class Queue:
    """The waiting runs, grouped by claim, and the runs that hold resources."""

    def __init__(self, live: LiveRuns) -> None:
        self._groups: dict[Claim, tuple[Claim, list[Entry]]] = {}
        self._places: dict[int, tuple[Claim, Entry]] = {}
        self.holders: dict[int, Holder] = {}
        self.array_caps: dict[Scope, list[Cap]] = {}
        live.observe(self._on_change)

    def __len__(self) -> int:
        return len(self._places)

    def groups(self) -> dict[Claim, tuple[Entry, ...]]:
        return {claim: tuple(entries) for claim, entries in self._groups.values()}

    def claim_of(self, run_id: int) -> Claim | None:
        """Return a run's claim, or None if it is not in the queue. Equal runs get the very same object."""
        place = self._places.get(run_id)
        return place[0] if place else None

    def is_behind_an_equal(self, run_id: int) -> bool:
        place = self._places.get(run_id)
        return place is not None and self._groups[place[0]][1][0] != place[1]

    def _on_change(self, _: Run | None, run: Run) -> None:
        self._leave(run.id)
        if run.unadmitted and not (run.hold or run.awaiting or run.not_before or run.slurm_job):
            self._join(run)
        if run.attempt:
            self.holders[run.id] = _holder(run, run.attempt)
        else:
            self.holders.pop(run.id, None)
        if run.request.array:
            scope = Scope("array", str(run.id))
            self.array_caps.pop(scope, None)
            if run.request.array.at_once and not run.state.ended:
                self.array_caps[scope] = [Cap(scope, "runs", run.request.array.at_once)]

    def _join(self, run: Run) -> None:
        claim = claim_for(run)
        claim, entries = self._groups.setdefault(claim, (claim, []))  # one copy of it, however many wait
        if run.progress:
            rank = (run.id, run.progress.unmade.first)
        else:
            rank = (run.task.id, run.task.index or 0) if run.task else (run.id, 0)
        since = run.submitted_at
        if run.rejoined:
            since = run.rejoined.at
            rank = (run.rejoined.behind, _AFTER_ALL_TASKS + int(since * 1e6))
        entry = Entry(rank, run.id, since, run.unadmitted)
        insort(entries, entry)
        self._places[run.id] = claim, entry

    def _leave(self, run_id: int) -> None:
        if place := self._places.pop(run_id, None):
            claim, entry = place
            _, entries = self._groups[claim]
            del entries[bisect_left(entries, entry)]
            if not entries:
                del self._groups[claim]


def claim_for(run: Run) -> Claim:
    # A run that has had an attempt stays in its pool, where its logs and checkpoints are.
    movable = run.request.movable and not run.attempts
    stated_time = run.request.time and run.grant.time
    return Claim(ask_of(run), run.grant.project, run.grant.payers, stated_time, movable, run.grant.choice)


def ask_of(run: Run) -> Ask:
    grant = run.grant
    scopes = [Scope("user", run.user)]
    if grant.team:
        scopes.append(Scope("team", grant.team))
    if grant.project:
        scopes += [Scope("project", grant.project), Scope.member(grant.project, run.user)]
    if run.task or run.progress:
        scopes.append(Scope("array", str(run.task.id if run.task else run.id)))
    volumes = of_kind(MountKind.VOLUME, run.request.mounts)
    scopes += dict.fromkeys(Scope("reader" if each.read_only else "writer", each.source) for each in volumes)
    scopes += [payer.budget for payer in grant.payers]
    return Ask(
        grant.pool,
        grant.shape,
        grant.time,
        run.user,
        grant.gpueq,
        tuple(scopes),
        team=grant.team,
        preemptible=run.request.preemptible,
        only=frozenset(grant.nodes),
    )


def _holder(run: Run, attempt: Attempt) -> Holder:
    ask, since = ask_of(run), attempt.started_at or attempt.admitted_at
    if attempt.shares:  # the grant counts the heaviest slots that fit, and it may have lighter ones
        ask = replace(ask, gpueq=sum((share.gpueq for share in attempt.shares), Fraction(0)))
    until = since if attempt.stop else run.grant.time and since + run.grant.time
    until = min(filter(None, (until, attempt.held_until)), default=None)
    return Holder(run.id, ask, attempt.shares, since, until, leaving=bool(attempt.stop))
