"""Restores a backup into a server's folder, without deleting anything that is there.

The restored server must not repeat a run, or reuse the id of a run or an attempt.
"""

import asyncio
import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

from rota.engines.uploads import UploadStore, link_or_copy
from rota.model.errors import Refused
from rota.model.nodes import Shape
from rota.model.notifications import QueuedMessage
from rota.model.people import AuditEntry, Person
from rota.model.pools import DEFAULT_POOL
from rota.model.requests import Grant, Request
from rota.model.runs import FIRST_ID, Attempt, AttemptId, Cause, Ending, Hold, Outcome, Run
from rota.model.states import State
from rota.model.words import counted
from rota.node.folders import sync_to_disk
from rota.server.backups import access
from rota.server.backups.archives import CONFIG, DATABASE, KEY, PAIRING, configured_url, unpack
from rota.server.backups.replaced import Replaced, by_key, keep_later_storage, keep_schedules_served, read_replaced
from rota.server.core.store import snapshots
from rota.server.core.store.attempt_pages import with_pages_stored
from rota.server.core.store.opening import open_database
from rota.server.core.store.sqlite import Sqlite
from rota.server.core.store.store import Store

_BY_ATTEMPT = ("logs/*/*", "spool/*", "pods/*/*", "pools/*/*", "pools/*/*/*")
_BY_RUN = (*_BY_ATTEMPT, "artifacts/[!c]*/*", "artifacts/copies/*/*", "outputs/*", "shipped/*")
# Skipped where the later records are lost. A run that printed nothing leaves no file that would give its id away.
_IDS_SKIPPED = 100_000
_FORGOTTEN = "It came after the backup that was restored."
_MOST_FLUSHED_SINGLY = 1000


def restore(home: Path, archive: Path, force: bool) -> str:
    """Restore a backup, and return what the admin should know of the restored server."""
    home.mkdir(parents=True, exist_ok=True)
    with _stopped(home), TemporaryDirectory(dir=home, prefix=".restoring-") as folder:
        scratch = Path(folder)
        if not force and ((home / DATABASE).exists() or (home / PAIRING).exists()):
            raise Refused(
                f"{home} has a server's records. Add --force to set them aside, or set ROTA_HOME to a new folder."
            )
        unpack(archive, scratch)
        snapshot = Sqlite(scratch / DATABASE)
        store = Store(snapshot)
        replaced = read_replaced(home, scratch, store)
        held, findings = asyncio.run(_reconcile(store, replaced, home, archive))
        if (home / CONFIG).exists():
            (scratch / CONFIG).unlink(missing_ok=True)
        if url := configured_url((home if (home / CONFIG).exists() else scratch) / CONFIG):
            _fill_postgres(snapshot, url, scratch)
        snapshot.dispose()
        if url:
            (scratch / DATABASE).unlink()
        aside = _new_folder_name(home)
        _protect_uploads(home, held, aside)
        _move_in(scratch, home, aside)
    lines = ["Restored. `rota server start` starts the server."]
    if held:
        lines.append(
            f"It had {counted(len(held), 'live run')}, now held, since they may have run since. See `rota ls`."
        )
        lines.append("Any that is still running on this machine goes on.")
    lines += findings
    if aside.exists():
        lines.append(f"What was there before is in {aside}.")
    return "\n".join(lines)


@contextmanager
def _stopped(home: Path) -> Iterator[None]:
    with (home / "server.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"A server is running in {home}. Run `rota server stop` first.") from None
        yield


async def _reconcile(store: Store, replaced: Replaced | None, home: Path, archive: Path) -> tuple[list[int], list[str]]:
    """Change the backup's records to suit what happened after it. Return the held runs' ids, and lines to print."""
    writing = asyncio.create_task(store.journal.run())
    findings = access.revoke_again(store, replaced) if replaced else []
    await store.journal.commit()
    access.forget_passwd(store)
    findings += access.describe(store, replaced)
    if replaced:
        findings += keep_later_storage(store, replaced)
        keep_schedules_served(store, replaced)
    for message in store.settings(QueuedMessage):  # it was sent after the backup, or is out of date
        store.journal.remove(message)
    held = hold_live_runs(store, replaced, home)
    findings += reserve_later_ids(store, replaced, home)
    entry = AuditEntry((store.last_id(AuditEntry) or 0) + 1, time.time(), "(rota)", "restore", archive.name)
    store.journal.put(entry)
    await store.journal.commit()
    writing.cancel()
    return held, findings


def _fill_postgres(snapshot: Sqlite, url: str, scratch: Path) -> None:
    with TemporaryDirectory(dir=scratch) as folder:
        database = open_database(Path(folder), url)
        try:
            snapshots.load(snapshot, database)
        finally:
            database.dispose()
        Path(folder, PAIRING).rename(scratch / PAIRING)


def _new_folder_name(home: Path) -> Path:
    """Name the folder for what is set aside. An earlier restore's is never used again."""
    while (path := home / "backups" / time.strftime("before-restore-%Y%m%dT%H%M%SZ", time.gmtime())).exists():
        time.sleep(0.1)
    return path


def _protect_uploads(home: Path, held: list[int], aside: Path) -> None:
    """Keep the outputs that a held run's next attempt would replace, and restart the uploaded folders' retention."""
    uploads = UploadStore(home)
    for outputs in filter(Path.exists, map(uploads.kept, held)):
        (kept := aside / outputs.relative_to(home)).parent.mkdir(parents=True)
        link_or_copy(outputs, kept)
    for upload in uploads.archives.glob("*/*"):
        os.utime(upload)


def _move_in(scratch: Path, home: Path, aside: Path) -> None:
    """Move the backup's files in, and what is in their way aside. The database goes out first and comes in last."""
    names = sorted(str(path.relative_to(scratch)) for path in scratch.rglob("*") if path.is_file())
    names.sort(key=lambda name: name in (DATABASE, PAIRING))
    records = (DATABASE, f"{DATABASE}-wal", f"{DATABASE}-shm", PAIRING)
    for name in (*records, *(name for name in names if re.fullmatch(KEY, name))):
        if (home / name).exists():
            aside.mkdir(parents=True, exist_ok=True)
            (home / name).rename(aside / name)
    for name in names:
        if not (home / name).exists():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).rename(home / name)
    _flush(home, names)


def _flush(home: Path, names: list[str]) -> None:
    """Flush the restored files to disk.

    A sync of the whole machine waits for every job's writes, so it is used only for very many logs.
    """
    if len(names) > _MOST_FLUSHED_SINGLY:
        os.sync()
        return
    for path in {home / each for name in names for each in (Path(name), *Path(name).parents)}:
        sync_to_disk(path)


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
