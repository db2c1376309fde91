"""SQLite, in a file of the server's folder."""

import sqlite3
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Select, Table, create_engine, event
from sqlalchemy.dialects.sqlite import Insert, dialect
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from rota.model.errors import RotaError
from rota.server.core.store.database import Database, cause, connected, is_current, migrate, unreadable


class Sqlite(Database):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        path.touch(mode=0o600)  # it holds people's scripts; SQLite's side files take the same mode
        self._engine = create_engine(URL.create("sqlite", database=str(path)))
        event.listen(self._engine, "connect", _configure)
        try:
            with self.writing() as connection:
                if not is_current(connection):
                    connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 would commit each change of schema
                    migrate(connection, self.name)
        except DBAPIError as error:
            raise RotaError(f"The database {path} cannot be opened: {cause(error)}.") from error
        self._look_up_connection = sqlite3.connect(path, check_same_thread=False)
        _configure(self._look_up_connection, None)

    def writing(self) -> AbstractContextManager[Connection]:
        return self._engine.begin()

    def reading(self, *, quick: bool = False) -> AbstractContextManager[Connection]:
        return connected(self._engine)

    def look_up(self, query: Select[Any], values: Mapping[str, object]) -> Any:
        """Query the driver directly, since each submit makes a look-up and SQLAlchemy would be most of its cost."""
        sql, encoders = _prepared(query)
        encoded = {name: encoders[name](value) if name in encoders else value for name, value in values.items()}
        try:
            rows = self._look_up_connection.execute(sql, encoded).fetchall()
        except sqlite3.Error as error:
            raise unreadable(cause(error)) from None
        return rows[0][0] if rows else None

    def drop_old_pages(self) -> None:
        with self._engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout = 100")  # a long reader must not hold up the journal
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            connection.exec_driver_sql("PRAGMA busy_timeout = 5000")

    def insert(self, table: Table) -> Insert:
        return Insert(table)

    def blames_row(self, error: DBAPIError) -> bool:
        return isinstance(error, DataError | IntegrityError)

    def dispose(self) -> None:
        self._look_up_connection.close()
        self._engine.dispose()


@cache
def _prepared(query: Select[Any]) -> tuple[str, dict[str, Callable[[Any], Any]]]:
    """Return a query's SQL, and the function that encodes each parameter for its column's type."""
    compiled = query.compile(dialect=(named := dialect(paramstyle="named")))
    encoders = {name: parameter.type.bind_processor(named) for name, parameter in compiled.binds.items()}
    return str(compiled), {name: encode for name, encode in encoders.items() if encode}


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.text_factory = partial(str, encoding="utf-8", errors="replace")  # a damaged row must not fail its query
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA secure_delete = ON")  # what is deleted must not live on in free pages and backups
    connection.execute("PRAGMA synchronous = FULL")
