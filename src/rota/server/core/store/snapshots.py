"""Snapshots: all of a server's records as one SQLite file, whichever database they came from."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, func, select
from sqlalchemy.exc import DBAPIError

from rota.model.errors import Refused, RotaError
from rota.server.core.store.database import Database, cause
from rota.server.core.store.sqlite import Sqlite
from rota.server.core.store.tables import metadata, tenure

_TABLES = [table for table in metadata.sorted_tables if table is not tenure]
_BATCH, _PATIENCE = 500, 300


def take(home: Path, url: str | None, target: Path) -> None:
    """Copy the records as of one moment to `target`. A running server is not disturbed."""
    try:
        if url:
            _take_from_postgres(url, target)
        else:
            source = sqlite3.connect(f"{(home / 'rota.db').as_uri()}?mode=rw", uri=True)
            with closing(source), closing(sqlite3.connect(target)) as copy:
                source.backup(copy)
    except (sqlite3.Error, DBAPIError) as error:
        raise RotaError(f"The database cannot be copied: {cause(error)}.") from None


def is_sound(snapshot: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{snapshot.as_uri()}?mode=rw", uri=True)) as database:
            database.execute("SELECT version_num FROM alembic_version")
            return database.execute("PRAGMA quick_check").fetchall() == [("ok",)]
    except sqlite3.Error:
        return False


def load(snapshot: Database, target: Database) -> None:
    """Copy a snapshot into an empty database, in one transaction."""
    try:
        with snapshot.reading() as source, target.writing() as connection:
            if any(connection.scalar(select(func.count()).select_from(table)) for table in _TABLES):
                raise Refused(f"The database {target.name} is not empty. Restore into a new one.")
            _copy(source, connection)
    except DBAPIError as error:
        raise RotaError(f"The database {target.name} cannot be filled: {cause(error)}.") from None


def _take_from_postgres(url: str, target: Path) -> None:
    from rota.server.core.store.postgres import Address

    engine, copy = Address(url).engine(_PATIENCE, isolation_level="REPEATABLE READ"), Sqlite(target)
    try:
        with engine.connect() as source, copy.writing() as connection:
            _copy(source, connection)
    finally:
        engine.dispose()
        copy.dispose()


def _copy(source: Connection, target: Connection) -> None:
    for table in _TABLES:
        for rows in source.execute(select(table).execution_options(yield_per=_BATCH)).mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])
