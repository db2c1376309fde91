"""Lets a run into the queue once its dependencies are met."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import replace

from rota.model.errors import Refused, TooLarge
from rota.model.requests import Condition, Dependencies, Request, RunRef, When
from rota.model.runs import Run
from rota.server.core.live import LiveRuns
from rota.server.runs.arrays import Arrays
from rota.server.runs.stopping import cancel

MAX_CORRESPONDING = 2000


class Dependents:
    """Tracks which runs wait for which, and updates the waiting ones as the others start and end."""

    def __init__(self, live: LiveRuns, arrays: Arrays) -> None:
        self._live, self._arrays = live, arrays
        self._waiting_for: defaultdict[int, set[int]] = defaultdict(set)
        self._namesakes: dict[tuple[int, str], list[int]] = {}  # live runs' ids in order, by owner and name
        live.observe(self._on_change)

    def resolve(self, request: Request, owner: int) -> Dependencies:
        """Return a request's dependencies with every run named by its own id. Refuse a run that does not exist."""
        after = request.after
        conditions = [replace(each, run=RunRef(self._arrays.find(each.run).id)) for each in after.conditions]
        if request.array and _corresponds(after) and len(request.array.indices) * len(conditions) > MAX_CORRESPONDING:
            raise TooLarge(
                f"With aftercorr, an array's tasks times its conditions may be {MAX_CORRESPONDING:,} at most."
            )
        if after.singleton:
            conditions += self._singleton(owner, request.name, self._live.next_id)
        return Dependencies(tuple(conditions), after.any_one, patient=after.patient)

    def resolve_anew(self, run: Run, after: Dependencies) -> Dependencies:
        """Return dependencies to replace those of a waiting run.

        If they can never be met the run keeps waiting, so that a mistake can be corrected.
        """
        if run.progress and _corresponds(after):
            raise Refused("An array can be given aftercorr only when it is submitted.")
        named = self.resolve(replace(run.request, after=replace(after, singleton=False)), run.owner)
        conditions = named.conditions + (self._singleton_of(run) if after.singleton else ())
        if self._needs([each.run.id for each in conditions], run):
            raise Refused(f"Run {run.label} would then be waiting for itself.")
        return Dependencies(conditions, after.any_one, patient=True)

    def resolve_again(self, run: Run) -> Dependencies:
        """Return the dependencies of an ended run that is requeued.

        If it had started, it waits only for runs that are live again.
        """
        after = (self._live[run.task.id] if run.task else run).request.after
        conditions = [replace(each, run=RunRef(self._arrays.find(each.run).id)) for each in after.conditions]
        if run.task and run.task.index is not None:
            conditions = [self._for_task(each, run.task.index) for each in conditions]
        if run.attempts:
            conditions = [each for each in conditions if self._live.get(each.run.id)]
        if after.singleton:
            conditions += self._singleton_of(run)
        whole = Dependencies(tuple(conditions), after.any_one, patient=after.patient)
        left: Dependencies | None = whole
        for other in (self._live[each.run.id] for each in conditions):
            left = left.given(other.id, other.state, other.started_at is not None) if left else left
            if left is None:
                raise Refused(
                    f"Run {run.label} needs run {other.label}, which ended as {other.state}. Requeue that first."
                )
        return whole

    def _singleton(self, owner: int, name: str, before: int) -> tuple[Condition, ...]:
        """Return the condition that waits for the latest earlier live run of this name, if there is one."""
        ids = self._namesakes.get((owner, name), [])
        for place in reversed(range(bisect_left(ids, before))):
            if self._live.get(ids[place]):  # the list has yet to hear of changes that observers are making
                return (Condition(When.ENDED, RunRef(ids[place]), singleton=True),)
        return ()

    def _singleton_of(self, run: Run) -> tuple[Condition, ...]:
        return self._singleton(run.owner, run.request.name, _array_or_own_id(run))

    def _needs(self, run_ids: list[int], needed: Run) -> bool:
        """Return whether any of these runs is `needed` or one of its tasks, or waits for it through others."""
        seen = set(run_ids)
        while run_ids:
            if not (run := self._live.get(run_ids.pop())):
                continue
            if needed.id in (run.id, _array_or_own_id(run)):
                return True
            others = {each.run.id for each in run.awaiting.conditions} | {
                task.id for task in self._arrays.live_tasks(run)
            }
            run_ids += others - seen
            seen |= others
        return False

    def begin(self, run: Run) -> Run:
        """Apply to a new run's dependencies what had happened before it was submitted."""
        if not (run.request.array and _corresponds(run.awaiting)):
            return self._review(run, {each.run.id for each in run.awaiting.conditions})
        # Each task waits for something else, so all are made now.
        for index in run.request.array.indices:
            task = self._arrays.make_task(self._live[run.id], index)
            conditions = tuple(self._for_task(each, index) for each in run.awaiting.conditions)
            self.begin(self._live.update(replace(task, awaiting=replace(run.awaiting, conditions=conditions))))
        return self._live.update(replace(self._live[run.id], awaiting=Dependencies()))

    def _for_task(self, condition: Condition, index: int) -> Condition:
        array = self._live[condition.run.id].request.array
        if condition.when is When.SAME_TASK_COMPLETED and array and index in array.indices:
            return Condition(When.COMPLETED, RunRef(self._arrays.find(RunRef(condition.run.id, index)).id))
        return condition

    def _index_name(self, before: Run | None, run: Run) -> None:
        if (old := before and _namesake_key(before)) != (new := _namesake_key(run)):
            if old:
                del self._namesakes[old][bisect_left(self._namesakes[old], run.id)]
                if not self._namesakes[old]:
                    del self._namesakes[old]
            if new:
                insort(self._namesakes.setdefault(new, []), run.id)

    def _on_change(self, before: Run | None, run: Run) -> None:
        self._index_name(before, run)
        if not before or before.state.ended or before.awaiting is not run.awaiting:
            for condition in run.awaiting.conditions:
                if self._live.get(condition.run.id):
                    self._waiting_for[condition.run.id].add(run.id)
        if run.state.ended:
            dependents = self._waiting_for.pop(run.id, set())
        elif run.started_at and before and not before.started_at:
            dependents = self._waiting_for.get(run.id, set())
        else:
            return
        for dependent in sorted(dependents):
            if waiting := self._live.get(dependent):
                self._review(waiting, {run.id})

    def _review(self, run: Run, others: set[int]) -> Run:
        """Update a run's dependencies from the states of `others`. Cancel it or mark it if they cannot be met."""
        left, not_before = run.awaiting, run.not_before
        if left.broken_by:
            return run
        for other in map(self._live.__getitem__, others):
            if other.state.ended:
                left = self._with_singleton_moved(run, left, other.id)
            now_left = left.given(other.id, other.state, other.started_at is not None)
            if now_left is None and left.patient:
                return self._live.update(replace(run, awaiting=replace(left, broken_by=other.id)))
            if now_left is None:
                reason = f"Its dependency can never be met: run {other.label} ended as {other.state}."
                return cancel(self._live, self._arrays, run, reason)
            delays = (each.delay for each in left.conditions if each.run.id == other.id)
            if (delay := max(delays, default=0)) and (since := other.started_at or other.ended_at) and left != now_left:
                not_before = max(not_before or 0, since + delay)
            left = now_left
        return run if left == run.awaiting else self._live.update(replace(run, awaiting=left, not_before=not_before))

    def _with_singleton_moved(self, run: Run, left: Dependencies, ended: int) -> Dependencies:
        """Point a singleton's condition at an earlier namesake, if the one that it named ended before them all."""
        met = Condition(When.ENDED, RunRef(ended), singleton=True)
        if met not in left.conditions or not (earlier := self._singleton_of(run)):
            return left
        return replace(left, conditions=(*(each for each in left.conditions if each != met), *earlier))


def _namesake_key(run: Run) -> tuple[int, str] | None:
    """Return a run's owner and name, for singleton dependencies.

    An ended run has no key. Nor has a task, since its array is live for as long as it is.
    """
    return None if run.state.ended or run.task else (run.owner, run.request.name)


def _array_or_own_id(run: Run) -> int:
    return run.task.id if run.task else run.id


def _corresponds(after: Dependencies) -> bool:
    return any(each.when is When.SAME_TASK_COMPLETED for each in after.conditions)
