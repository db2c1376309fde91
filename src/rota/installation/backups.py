"""Copies the database before an upgrade, and back after one that failed. The server must be stopped."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from rota.installation import layout, settings
from rota.model.errors import RotaError

_DATABASE = layout.HOME / "rota.db"


def back_up() -> Path | None:
    """None for PostgreSQL, whose backups are its operator's."""
    if not _DATABASE.exists() and settings.uses_postgres():
        return None
    backup = layout.HOME / "backups" / time.strftime("before-upgrade-%Y%m%dT%H%M%SZ.db", time.gmtime())
    backup.parent.mkdir(mode=0o700, exist_ok=True)
    backup.touch(mode=0o600, exist_ok=False)
    try:
        _copy(_DATABASE, backup)
    except BaseException:
        backup.unlink()
        raise
    return backup


def undo_migration(backup: Path | None) -> None:
    """A database whose schema did not change stays, with whatever the failed server recorded in it."""
    if backup and _revision(_DATABASE) != _revision(backup):
        _copy(backup, _DATABASE)


def _copy(source: Path, target: Path) -> None:
    """SQLite's own copy takes in what a killed server left in the write-ahead log."""
    try:
        with closing(_open(source)) as reader, closing(_open(target)) as writer:
            reader.backup(writer)
    except sqlite3.Error as error:
        raise RotaError(f"{source} cannot be copied to {target}: {error}.") from None


def _revision(path: Path) -> object:
    try:
        with closing(_open(path)) as database:
            return database.execute("SELECT version_num FROM alembic_version").fetchall()
    except sqlite3.Error:
        return None


def _open(path: Path) -> sqlite3.Connection:
    """Never makes the file, which would then be readable by all."""
    return sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)
