"""Turns a batch of changes into one transaction, which no bad record can keep from committing."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection, Executable, Insert, bindparam, delete
from sqlalchemy.exc import DBAPIError, StatementError

from rota.store.database import Database, cause
from rota.store.records import LAYOUTS, Layout, Record
from rota.store.tables import settings

_REMOVE = delete(settings).where(settings.c.kind == bindparam("kind"), settings.c.key == bindparam("key"))


class Removal(NamedTuple):
    """A row to delete from the table of settings."""

    kind: str
    key: str


Key = tuple[type, object]
Batch = dict[Key, Record | Removal]


class _BadRecord(Exception):
    pass


class _RehearsalOver(Exception):
    pass


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._upserts = {kind: self._upsert(layout) for kind, layout in LAYOUTS.items()}

    def write(self, batch: Batch) -> dict[Key, str]:
        """Returns the records that were left out, with the reasons. If it raises, it may be repeated."""
        refusals: dict[Key, str] = {}
        while True:
            keys = [key for key in batch if key not in refusals]
            try:
                with self._database.writing() as connection:
                    self._execute(connection, map(batch.__getitem__, keys))
            except _BadRecord as error:
                key, why = self._culprit(batch, keys, str(error))
                refusals[key] = why
            else:
                return refusals

    def _culprit(self, batch: Batch, keys: Sequence[Key], why: str) -> tuple[Key, str]:
        """The first record that makes the batch fail, found by halving in transactions that are rolled back."""
        good, bad = 0, len(keys)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                with suppress(_RehearsalOver), self._database.writing() as connection:
                    self._execute(connection, map(batch.__getitem__, keys[:middle]))
                    raise _RehearsalOver
                good = middle
            except _BadRecord as error:
                bad, why = middle, str(error)
        return keys[good], why

    def _execute(self, connection: Connection, changes: Iterable[Record | Removal]) -> None:
        rows: dict[Executable, list[Mapping[str, object]]] = {_REMOVE: []}  # a row may be removed and put anew
        try:
            for change in changes:
                if isinstance(change, Removal):
                    rows[_REMOVE].append(change._asdict())
                else:
                    rows.setdefault(self._upserts[type(change)], []).append(LAYOUTS[type(change)].row(change))
            for statement, some in rows.items():
                if some:
                    connection.execute(statement, some)
        except (StatementError, OverflowError, TypeError, ValueError) as error:
            if isinstance(error, DBAPIError) and not self._database.blames_row(error):
                raise
            raise _BadRecord(cause(error)) from None

    def _upsert(self, layout: Layout) -> Insert:
        """Safe to repeat, since a commit whose answer was lost may have been made."""
        statement = self._database.insert(layout.table)
        if layout.immutable:
            return statement.on_conflict_do_nothing()
        values = {column.name: column for column in statement.excluded if not column.primary_key}
        return statement.on_conflict_do_update(index_elements=layout.table.primary_key, set_=values)
