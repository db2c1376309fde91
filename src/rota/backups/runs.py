"""Keeps a restored server from repeating a run, or using again the id of a run or an attempt."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from rota.backups.replaced import Replaced, by_key
from rota.model.nodes import Shape
from rota.model.people import Person
from rota.model.pools import DEFAULT_POOL
from rota.model.requests import Grant, Request
from rota.model.runs import FIRST_ID, Attempt, AttemptId, Cause, Ending, Hold, Outcome, Run
from rota.model.states import State
from rota.store.attempt_pages import with_pages_stored
from rota.store.store import Store

_BY_ATTEMPT = ("logs/*/*", "spool/*", "pods/*/*", "pools/*/*", "pools/*/*/*")
_BY_RUN = (*_BY_ATTEMPT, "artifacts/[!c]*/*", "artifacts/copies/*/*", "outputs/*", "shipped/*")
# Skipped where the later records are lost. A run that printed nothing leaves no file that would give its id away.
_IDS_SKIPPED = 100_000
_FORGOTTEN = "It came after the backup that was restored."


def hold_live_runs(store: Store, replaced: Replaced | None, home: Path) -> list[int]:
    """Hold the backup's live runs, and give each run the attempts that it has had since. Return the held ones' ids."""
    later_runs = replaced.runs if replaced else {}
    last_attempts: dict[int, int] = {}
    for run_id, number in _ids_on_disk(home, _BY_ATTEMPT):
        last_attempts[run_id] = max(number, last_attempts.get(run_id, 0))
    people = replaced.of(Person) if replaced else by_key(store, Person)
    live = {run.id for run in store.live_runs()}
    retried = {run_id for run_id, number in last_attempts.items() if number > 1}
    held = []
    for run in filter(None, map(store.run, sorted(live | retried | later_runs.keys()))):
        later = later_runs.get(run.id)
        if later and later.state.ended and (owner := people.get(run.owner)) and not (owner.active or owner.damaged):
            _put(store, later)
            continue
        run = _with_later_attempts(run, later) if later and not run.slurm_job else run
        run = _with_unrecorded_attempts(run, last_attempts.get(run.id, 0))
        if run.attempt:  # if its engine does not have it, it is then lost, and not started afresh
            run = run.with_attempt(replace(run.attempt, accepted=True))
        if not run.state.ended:
            run = replace(run, hold=run.hold or Hold.RESTORED)
            held.append(run.id)
        _put(store, run)
    return held


def _put(store: Store, run: Run) -> None:
    """Put a run and all its pages of attempts, since the backup lacks the later ones."""
    store.journal.put(with_pages_stored(store.journal, replace(run, attempt_pages=())))


def reserve_later_ids(store: Store, replaced: Replaced | None, home: Path) -> list[str]:
    """Record a cancelled run with the last id that was given out, so that new runs come after it."""
    known = store.last_id(Run) or FIRST_ID - 1
    last = max([known, *(run_id for run_id, _ in _ids_on_disk(home, _BY_RUN))])
    if replaced:
        last = max(last, replaced.last_run)
        reason = f"Runs {known + 1} to {last} came after the backup that was restored."
    else:
        last += _IDS_SKIPPED if (home / "logs").exists() else 0
        reason = f"Ids {known + 1} to {last} are skipped, since runs may have had them after the backup."
    if last == known:
        return []
    grant, now = Grant(DEFAULT_POOL, Shape(0, 0), None, Fraction(0)), time.time()
    marker = Run(last, 1, "(rota)", Request("forgotten", (), "", requeue=False), grant, now, "")
    store.journal.put(replace(marker, state=State.CANCELLED, reason=reason, ended_at=now))
    return [f"{reason} Their logs, outputs and containers stay, and `rota doctor` names them."]


def _ids_on_disk(home: Path, patterns: tuple[str, ...]) -> Iterator[tuple[int, int]]:
    """Yield the run's id and the attempt's number, or 0, from the name of each file that is named for them."""
    for path in (path for pattern in patterns for path in home.glob(pattern)):
        if match := re.fullmatch(r"(\d{4,15})(?:\.(\d{1,5}))?(?:\..*)?", path.name):
            yield int(match[1]), int(match[2] or 0)


def _with_later_attempts(run: Run, later: Run) -> Run:
    if not later.attempts or len(later.attempts) < len(run.attempts):
        return run
    if not run.state.ended and not later.state.ended and later.grant.pool == run.grant.pool:
        return replace(run, attempts=later.attempts, grant=later.grant, state=later.state, reason=later.reason)
    return _with_ended_attempts(run, later.attempts)


def _with_unrecorded_attempts(run: Run, last: int) -> Run:
    numbers = range(len(run.attempts) + 1, last + 1)
    more = [Attempt(AttemptId(run.id, number), time.time()) for number in numbers]
    return _with_ended_attempts(run, (*run.attempts, *more)) if more and not run.progress else run


def _with_ended_attempts(run: Run, attempts: tuple[Attempt, ...]) -> Run:
    """Return the run with these attempts, all ended. If it had ended itself, its files' retention starts again."""
    now = time.time()
    outcome, ending = Outcome(Cause.STOPPED, now, detail=_FORGOTTEN), Ending(State.CANCELLED, _FORGOTTEN)
    ended = tuple(each if each.outcome else replace(each, outcome=outcome, ending=ending) for each in attempts)
    if run.state.ended:
        return replace(run, attempts=ended, ended_at=now if len(ended) > len(run.attempts) else run.ended_at)
    return replace(run, attempts=ended, state=State.STOPPED if run.dormant else State.PENDING, reason="")
