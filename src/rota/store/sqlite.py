"""SQLite, in a file of the server's folder."""

import sqlite3
from contextlib import AbstractContextManager
from pathlib import Path

from sqlalchemy import URL, Connection, Table, create_engine, event
from sqlalchemy.dialects.sqlite import Insert
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from rota.model.errors import RotaError
from rota.store.database import Database, cause, connected, is_current, migrate


class Sqlite(Database):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        path.touch(mode=0o600)  # it holds people's environments; SQLite's side files take the same mode
        self._engine = create_engine(URL.create("sqlite", database=str(path)))
        event.listen(self._engine, "connect", _configure)
        try:
            with self.writing() as connection:
                if not is_current(connection):
                    connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 would commit each change of schema
                    migrate(connection, self.name)
        except DBAPIError as error:
            raise RotaError(f"The database {path} cannot be opened: {cause(error)}.") from error

    def writing(self) -> AbstractContextManager[Connection]:
        return self._engine.begin()

    def reading(self, *, quick: bool = False) -> AbstractContextManager[Connection]:
        return connected(self._engine)

    def insert(self, table: Table) -> Insert:
        return Insert(table)

    def blames_row(self, error: DBAPIError) -> bool:
        return isinstance(error, DataError | IntegrityError)

    def dispose(self) -> None:
        self._engine.dispose()


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
