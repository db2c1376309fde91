"""Keeps the planner's view of the runs up to date, so that a snapshot is only a copy."""

from bisect import bisect_left, insort

from rota.control.live import LiveRuns
from rota.model.runs import Attempt, Run
from rota.policy.snapshot import Ask, Cap, Entry, Group, Holder, Scope


class Queue:
    def __init__(self, live: LiveRuns) -> None:
        self._asks: dict[Ask, Ask] = {}
        self._entries: dict[Ask, list[Entry]] = {}
        self._places: dict[int, tuple[Ask, Entry]] = {}
        self.holders: dict[int, Holder] = {}
        self.array_caps: dict[Scope, list[Cap]] = {}
        live.observe(self._on_change)

    def __len__(self) -> int:
        return len(self._places)

    def groups(self) -> list[Group]:
        return [Group(ask, tuple(entries)) for ask, entries in self._entries.items()]

    def ask_of(self, run_id: int) -> Ask | None:
        """None for a run that is not in the queue."""
        place = self._places.get(run_id)
        return place[0] if place else None

    def _on_change(self, _: Run | None, run: Run) -> None:
        self._leave(run.id)
        if run.unadmitted and not run.hold and not run.awaiting:
            self._join(run)
        if run.attempt:
            self.holders[run.id] = _holder(run, run.attempt)
        else:
            self.holders.pop(run.id, None)
        if run.request.array and run.request.array.at_once:
            scope = _array_scope(run.id)
            self.array_caps[scope] = [Cap(scope, "runs", run.request.array.at_once)]
            if run.state.ended:
                del self.array_caps[scope]

    def _join(self, run: Run) -> None:
        ask = _ask(run)
        ask = self._asks.setdefault(ask, ask)  # one copy, however many wait
        if run.progress:
            rank = (run.id, run.progress.unmade.first)
        else:
            rank = (run.task.id, run.task.index or 0) if run.task else (run.id, 0)
        entry = Entry(rank, run.id, run.submitted_at, run.unadmitted)
        insort(self._entries.setdefault(ask, []), entry)
        self._places[run.id] = ask, entry

    def _leave(self, run_id: int) -> None:
        if place := self._places.pop(run_id, None):
            ask, entry = place
            entries = self._entries[ask]
            del entries[bisect_left(entries, entry)]
            if not entries:
                del self._entries[ask], self._asks[ask]


def _array_scope(array_id: int) -> Scope:
    return Scope("array", str(array_id))


def _ask(run: Run) -> Ask:
    array_id = run.task.id if run.task else run.id if run.progress else None
    scopes = (_array_scope(array_id),) if array_id else ()
    grant = run.grant
    return Ask(grant.pool, grant.shape, grant.time, run.user, grant.gpueq, scopes)


def _holder(run: Run, attempt: Attempt) -> Holder:
    since = attempt.started_at or attempt.admitted_at
    until = since if attempt.stop else run.grant.time and since + run.grant.time
    return Holder(run.id, _ask(run), attempt.shares, since, until)
