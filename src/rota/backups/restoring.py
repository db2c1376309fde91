"""Restores a backup into a server's folder. It deletes nothing that is there."""

import asyncio
import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rota.backups import access, runs
from rota.backups.archives import CONFIG, DATABASE, KEY, PAIRING, configured_url, unpack
from rota.backups.replaced import Replaced, keep_later_storage, keep_schedules_served, read_replaced
from rota.engines.parcels import Depot, link_or_copy
from rota.model.errors import Refused
from rota.model.notifications import QueuedMessage
from rota.model.people import AuditEntry
from rota.model.words import counted
from rota.store import snapshots
from rota.store.opening import open_database
from rota.store.sqlite import Sqlite
from rota.store.store import Store

_MOST_FLUSHED_SINGLY = 1000


def restore(home: Path, archive: Path, force: bool) -> str:
    """Return what the admin should know of the restored server."""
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
        _protect_shipments(home, held, aside)
        _move_in(scratch, home, aside)
    remarks = [
        "Restored. `rota server start` starts the server.",
        held and f"It had {counted(len(held), 'live run')}, now held, since they may have run since. See `rota ls`.",
        held and "Any that is still running on this machine goes on.",
        *findings,
        aside.exists() and f"What was there before is in {aside}.",
    ]
    return "\n".join(str(remark) for remark in remarks if remark)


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
    held = runs.hold_live_runs(store, replaced, home)
    findings += runs.reserve_later_ids(store, replaced, home)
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


def _protect_shipments(home: Path, held: list[int], aside: Path) -> None:
    """Keep the outputs that a held run's next attempt would replace, and restart the uploaded folders' retention."""
    depot = Depot(home)
    for outputs in filter(Path.exists, map(depot.kept, held)):
        (kept := aside / outputs.relative_to(home)).parent.mkdir(parents=True)
        link_or_copy(outputs, kept)
    for upload in depot.parcels.glob("*/*"):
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
    """Flushing the whole machine waits for what every job has written, so it is only for a great many logs."""
    if len(names) > _MOST_FLUSHED_SINGLY:
        os.sync()
        return
    for path in {home / each for name in names for each in (Path(name), *Path(name).parents)}:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
