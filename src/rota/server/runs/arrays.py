"""Makes an array's tasks as they are needed, and ends the array after its last one."""

from collections import Counter, defaultdict
from dataclasses import replace

from rota.model.errors import NotFound
from rota.model.requests import Dependencies, RunRef
from rota.model.runs import Progress, Run
from rota.model.states import State
from rota.model.words import counted
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store


class Arrays:
    def __init__(self, live: LiveRuns, store: Store) -> None:
        self._live, self._store = live, store
        self._tasks: defaultdict[int, dict[int | None, int]] = defaultdict(dict)  # live ones' ids, by index
        live.observe(self._on_change)

    def find(self, ref: RunRef) -> Run:
        """Return the run that `ref` names. A task that does not exist yet is made."""
        run = self._live.find(ref.id)
        if not run:
            raise NotFound(f"There is no run {ref.id}.")
        if ref.index is None:
            return run
        if not (run.progress and run.request.array and ref.index in run.request.array.indices):
            raise NotFound(f"Run {ref.id} has no task {ref.index}.")
        if ref.index in run.progress.unmade:
            return self.make_task(run, ref.index)
        task = self._live.get(self._tasks.get(ref.id, {}).get(ref.index, 0)) or self._store.task(ref)
        assert task
        return task

    def live_tasks(self, array: Run) -> list[Run]:
        return [self._live[task_id] for task_id in self._tasks.get(array.id, {}).values()]

    def make_task(self, array: Run, index: int) -> Run:
        progress = array.progress
        assert progress
        task = replace(
            array,
            id=self._live.new_id(),
            request=replace(array.request, array=None, sweep=None, after=Dependencies()),
            key=None,
            state=State.CANCELLED if progress.cancelled else State.PENDING,
            reason=progress.cancelled or (array.reason if array.hold else ""),
            ended_at=progress.cancelled_at,
            progress=None,
            task=RunRef(array.id, index),
        )
        self._live.update(replace(array, progress=replace(progress, unmade=progress.unmade.without(index))))
        return self._live.add(task)

    def _on_change(self, before: Run | None, task: Run) -> None:
        if not task.task:
            return
        array_id, index = task.task.id, task.task.index
        tasks = self._tasks[array_id]
        tasks[index] = task.id
        if task.state.ended:
            del tasks[index]
        if not tasks:
            del self._tasks[array_id]
        if not ((array := self._live.find(array_id)) and array.progress):
            return  # its record was damaged
        progress = _count(array.progress, before, task)
        if array.request.sweep and index is not None and task.score != progress.scores.get(index):
            scores = {**progress.scores, index: task.score}
            progress = replace(progress, scores={at: score for at, score in scores.items() if score is not None})
        if progress != array.progress:
            self._live.update(with_progress(array, progress, task.ended_at))


def _count(progress: Progress, before: Run | None, task: Run) -> Progress:
    ended = Counter(progress.ended)
    if before and before.state.ended:
        ended[before.state] -= 1
    if task.state.ended:
        ended[task.state] += 1
    codes = [code for code in (progress.exit_code, task.exit_code) if code is not None]
    started_at = progress.started_at or task.started_at
    return replace(progress, ended=dict(+ended), exit_code=max(codes, default=None), started_at=started_at)


def with_progress(array: Run, progress: Progress, now: float | None) -> Run:
    """Return the array with this progress, in the state that its tasks put it in."""
    assert array.request.array
    total = len(array.request.array.indices)
    ended = Counter(progress.ended)
    if progress.cancelled:
        ended += Counter({State.CANCELLED: len(progress.unmade)})
    if ended.total() < total:
        state = State.RUNNING if progress.started_at else State.PENDING
        return replace(array, progress=progress, state=state, reason=array.reason if array.hold else "", ended_at=None)
    tally = ", ".join(f"{count:,} {state}" for state, count in ended.most_common())
    reason = f"{progress.cancelled or ''} Of its {counted(total, 'task')}: {tally}.{_winner(array, progress)}".strip()
    if ended[State.COMPLETED] == total:
        state, progress = State.COMPLETED, replace(progress, exit_code=0)
    else:
        state = State.CANCELLED if progress.cancelled or ended[State.CANCELLED] == total else State.FAILED
    return replace(array, progress=progress, state=state, reason=reason, ended_at=array.ended_at or now)


def _winner(array: Run, progress: Progress) -> str:
    """Return a sentence that names a sweep's best trial. Anyone may read it, so it has no score or parameters."""
    if not (sweep := array.request.sweep):
        return ""
    if (best := sweep.best(progress.scores)) is None:
        return " No trial that completed reported the sweep's metric."
    return f" The best trial is {RunRef(array.id, best)}; see `rota sweep {array.id}`."
