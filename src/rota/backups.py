"""Backs up a server while it runs, and restores one: `python -m rota.backups backup|restore HOME FILE FLAG`."""

import asyncio
import fcntl
import os
import re
import shutil
import sys
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from gzip import BadGzipFile, GzipFile
from pathlib import Path
from tempfile import TemporaryDirectory

from rota.config import database_url, read_config
from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError
from rota.model.nodes import Shape
from rota.model.pools import DEFAULT_POOL
from rota.model.requests import Grant, Request
from rota.model.runs import FIRST_ID, Hold, Run
from rota.model.states import State
from rota.model.words import counted
from rota.store import snapshots
from rota.store.opening import open_database
from rota.store.sqlite import Sqlite
from rota.store.store import Store

_DATABASE, _CONFIG, _PAIRING = "rota.db", "config.toml", "postgres.id"
_KEY = r"[\w-]+[._]key"
_STATE = re.compile(rf"rota\.db|config\.toml|{_KEY}|logs/\d+/\d+\.\d+/[\w][\w.]*")
_MOST_FLUSHED_SINGLY = 1000
_BY_RUN = ("logs/*/*", "artifacts/[0-9]*/*", "artifacts/copies/*/*", "outputs/*", "shipped/*", "spool/*")


def backup(home: Path, archive: Path, with_logs: bool) -> str:
    if not ((home / _DATABASE).exists() or (home / _PAIRING).exists()):
        raise NotFound(f"No server has run in {home}, so there is nothing to back up.")
    if archive.exists():
        raise Refused(f"{archive} is there already. Choose another name.")
    url = _url(home / _CONFIG) if (home / _PAIRING).exists() else None
    if not (url or (home / _DATABASE).exists()):
        raise Refused("This server's records are in PostgreSQL. Set ROTA_DATABASE_URL as the server has it.")
    with TemporaryDirectory(dir=archive.parent, prefix=".rota-") as scratch:
        snapshot, draft = Path(scratch, _DATABASE), Path(scratch, "draft")
        snapshots.take(home, url, snapshot)
        paths = [*home.iterdir(), *(home.glob("logs/*/*/*") if with_logs else ())]
        with draft.open("wb") as file:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=3, dereference=True) as tar:
                tar.add(snapshot, _DATABASE)
                for name in (str(path.relative_to(home)) for path in sorted(paths)):
                    if name != _DATABASE and _STATE.fullmatch(name):
                        with suppress(FileNotFoundError):  # a log has just passed its retention
                            tar.add(home / name, name, recursive=False)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(archive)
    print(archive)
    return "Backed up. It has the key to every secret, so keep it as safe as the server."


def restore(home: Path, archive: Path, force: bool) -> str:
    home.mkdir(parents=True, exist_ok=True)
    with _stopped(home), TemporaryDirectory(dir=home, prefix=".restoring-") as folder:
        scratch = Path(folder)
        if not force and ((home / _DATABASE).exists() or (home / _PAIRING).exists()):
            raise Refused(
                f"{home} has a server's records. Add --force to set them aside, or set ROTA_HOME to a new folder."
            )
        _unpack(archive, scratch)
        snapshot = Sqlite(scratch / _DATABASE)
        held = asyncio.run(_make_safe(Store(snapshot), _last_run_in(home)))
        if (home / _CONFIG).exists():
            (scratch / _CONFIG).unlink(missing_ok=True)
        if url := _url((home if (home / _CONFIG).exists() else scratch) / _CONFIG):
            _fill_postgres(snapshot, url, scratch)
        snapshot.dispose()
        if url:
            (scratch / _DATABASE).unlink()
        aside = _move_in(scratch, home)
    remarks = [
        "Restored. `rota server start` starts the server.",
        held and f"It had {counted(held, 'live run')}, now held, since they may have run since. See `rota ls`.",
        held and "Any that is still running on this machine goes on.",
        aside and f"What was there before is in {aside}.",
    ]
    return "\n".join(str(remark) for remark in remarks if remark)


def _url(config: Path) -> str | None:
    return database_url(config, read_config(config))


@contextmanager
def _stopped(home: Path) -> Iterator[None]:
    with (home / "server.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"A server is running in {home}. Run `rota server stop` first.") from None
        yield


def _unpack(archive: Path, folder: Path) -> None:
    """It takes only the names that a backup has, as plain files."""
    damaged = BadInput(f"{archive} is not a whole backup of Rota's. Nothing was changed.")
    try:
        with GzipFile(archive) as stream:
            with tarfile.open(fileobj=stream, mode="r|") as tar:
                for member in tar:
                    if not (member.isfile() and _STATE.fullmatch(member.name) and (data := tar.extractfile(member))):
                        raise damaged
                    (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(data, file)
            while stream.read(1 << 20):  # its checksum is at its very end
                pass
    except (tarfile.TarError, BadGzipFile, EOFError, zlib.error):
        raise damaged from None
    if not snapshots.is_sound(folder / _DATABASE):
        raise damaged


def _last_run_in(home: Path) -> int:
    ids = (re.fullmatch(r"(\d{4,15})(?:\..*)?", path.name) for pattern in _BY_RUN for path in home.glob(pattern))
    return max((int(match[1]) for match in ids if match), default=0)


async def _make_safe(store: Store, last_on_disk: int) -> int:
    """No run may start a second time unasked, and no new run may have the id, and so the files, of a forgotten one."""
    writing, live = asyncio.create_task(store.journal.run()), store.live_runs()
    for run in live:
        if run.attempt:  # if its engine does not have it, it is then lost, and not started afresh
            run = run.with_attempt(replace(run.attempt, accepted=True))
        store.journal.put(replace(run, hold=run.hold or Hold.RESTORED))
    if last_on_disk > (last := store.last_id(Run) or FIRST_ID - 1):
        reason, now = f"Runs {last + 1} to {last_on_disk} came after the backup that was restored.", time.time()
        grant = Grant(DEFAULT_POOL, Shape(0, 0), None, Fraction(0))
        marker = Run(last_on_disk, 1, "(rota)", Request("forgotten", (), "", requeue=False), grant, now, "")
        store.journal.put(replace(marker, state=State.CANCELLED, reason=reason, ended_at=now))
    await store.journal.commit()
    writing.cancel()
    return len(live)


def _fill_postgres(snapshot: Sqlite, url: str, scratch: Path) -> None:
    with TemporaryDirectory(dir=scratch) as folder:
        database = open_database(Path(folder), url)
        try:
            snapshots.load(snapshot, database)
        finally:
            database.dispose()
        Path(folder, _PAIRING).rename(scratch / _PAIRING)


def _move_in(scratch: Path, home: Path) -> Path | None:
    """Gives the folder that has what was in the way. The database goes out first and comes in last."""
    names = sorted(str(path.relative_to(scratch)) for path in scratch.rglob("*") if path.is_file())
    names.sort(key=lambda name: name in (_DATABASE, _PAIRING))
    aside = home / "backups" / time.strftime("before-restore-%Y%m%dT%H%M%SZ", time.gmtime())
    records = (_DATABASE, f"{_DATABASE}-wal", f"{_DATABASE}-shm", _PAIRING)
    for name in (*records, *(name for name in names if re.fullmatch(_KEY, name))):
        if (home / name).exists():
            aside.mkdir(parents=True, exist_ok=True)
            (home / name).rename(aside / name)
    for name in names:
        if not (home / name).exists():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).rename(home / name)
    _flush(home, names)
    return aside if aside.exists() else None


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


def main(command: str, home: str, archive: str, flag: str) -> int:
    os.umask(0o077)
    try:
        try:
            if os.path.exists(home) and os.stat(home).st_uid != os.geteuid():
                raise NotAllowed(f"Only the owner of {home} may run `rota {command}`. For a shared server, use sudo.")
            work = backup if command == "backup" else restore
            print(work(Path(home), Path(archive), flag == "1"), file=sys.stderr)
        except OSError as error:
            kind = NotFound if isinstance(error, FileNotFoundError) else RotaError
            raise kind(f"The {command} failed: {error.strerror}, at {error.filename or archive}.") from None
    except RotaError as error:
        print(f"rota: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
