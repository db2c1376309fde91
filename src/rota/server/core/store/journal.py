"""Writes records to the database in batches, off the event loop.

The server decides in memory and then tells the journal. Records that were put with no `await` between them commit
together. Nothing is acknowledged, started or forgotten until `commit` has returned.
"""

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Executable, Insert, bindparam, delete
from sqlalchemy.exc import DBAPIError, StatementError

from rota.model.errors import Unavailable
from rota.server.core.store.database import Database, cause
from rota.server.core.store.records import LAYOUTS, Layout, Record, Setting
from rota.server.core.store.tables import settings

log = logging.getLogger(__name__)

R = TypeVar("R")

_RETRY = 0.5
_REMOVE = delete(settings).where(settings.c.kind == bindparam("kind"), settings.c.key == bindparam("key"))


class Removal(NamedTuple):
    """A row to delete from the table of settings."""

    kind: str
    key: str


Key = tuple[type, object]
Batch = dict[Key, Record | Removal]


class _BadRecord(Exception):
    pass


class _RollBack(Exception):
    pass


class Writer:
    """Writes a batch of changes as one transaction, which no bad record can keep from committing."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._upserts = {layout.table: self._upsert(layout) for layout in LAYOUTS.values()}

    def write(self, batch: Batch) -> dict[Key, str]:
        """Write a batch, and return the records that were left out, with the reasons. It is safe to repeat."""
        refusals: dict[Key, str] = {}
        while True:
            keys = [key for key in batch if key not in refusals]
            try:
                with self._database.writing() as connection:
                    self._execute(connection, map(batch.__getitem__, keys))
            except _BadRecord as error:
                key, why = self._first_bad_record(batch, keys, str(error))
                refusals[key] = why
            else:
                return refusals

    def _first_bad_record(self, batch: Batch, keys: Sequence[Key], why: str) -> tuple[Key, str]:
        """Find the first record that makes the batch fail, by bisection in transactions that are rolled back."""
        good, bad = 0, len(keys)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                with suppress(_RollBack), self._database.writing() as connection:
                    self._execute(connection, map(batch.__getitem__, keys[:middle]))
                    raise _RollBack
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
                    layout = LAYOUTS[type(change)]
                    rows.setdefault(self._upserts[layout.table], []).append(layout.row(change))
            for statement, some in rows.items():
                if some:
                    connection.execute(statement, some)
        except (StatementError, OverflowError, TypeError, ValueError) as error:
            if isinstance(error, DBAPIError) and not self._database.blames_row(error):
                raise
            raise _BadRecord(cause(error)) from None

    def _upsert(self, layout: Layout) -> Insert:
        """Return an INSERT that is safe to repeat, since a commit whose answer was lost may have been made."""
        statement = self._database.insert(layout.table)
        if layout.immutable:
            return statement.on_conflict_do_nothing()
        values = {column.name: column for column in statement.excluded if not column.primary_key}
        return statement.on_conflict_do_update(index_elements=layout.table.primary_key, set_=values)


class Journal:
    """The queue of records to write. `put` returns at once, and `commit` waits until they are on disk."""

    def __init__(self, database: Database) -> None:
        self._database, self._writer = database, Writer(database)
        self._waiting: Batch = {}
        self._writing: Batch = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._wake = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "journal")
        self._fault: Exception | None = None
        self._watchers: defaultdict[type, list[Callable[[Any], None]]] = defaultdict(list)
        self.error: str | None = None  # why the latest write failed
        self.refused: Batch = {}  # what the database will never take

    def watch(self, kinds: Iterable[type], watcher: Callable[[Any], None]) -> None:
        """Call `watcher` with each record of these kinds, as it is put or removed."""
        for kind in kinds:
            self._watchers[kind].append(watcher)

    def put(self, record: Record) -> None:
        self._queue(record, record)

    def remove(self, setting: Setting) -> None:
        layout = LAYOUTS[type(setting)]
        self._queue(setting, Removal(layout.kind, json.dumps(layout.key(setting))))

    def remove_row(self, kind: str, key: str) -> None:
        """Remove a setting that cannot be read, by the values of its columns."""
        self._waiting[Removal, (kind, key)] = Removal(kind, key)
        self._wake.set()

    def _queue(self, record: Record, change: Record | Removal) -> None:
        kind = type(record)
        self._waiting[kind, LAYOUTS[kind].key(record)] = change
        self._wake.set()
        for watcher in self._watchers.get(kind, ()):
            watcher(record)

    def abandon(self, fault: Exception) -> None:
        """Stop writing, because the state in memory cannot be trusted. `run` then raises the fault."""
        self._fault = fault
        self._wake.set()

    def unsaved(self, kind: type[R], key: object) -> R | None:
        """Return the record with this key if it was put and is not on disk yet."""
        record = self._waiting.get((kind, key)) or self._writing.get((kind, key)) or self.refused.get((kind, key))
        return record if isinstance(record, kind) else None

    def all_unsaved(self, kind: type[R]) -> Iterator[R]:
        return (record for record in (self._writing | self._waiting).values() if isinstance(record, kind))

    async def commit(self) -> None:
        """Wait until all that was put is on disk. If this raises Unavailable, the journal keeps trying."""
        if self._waiting or self._writing:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            self._wake.set()
            await waiter

    async def commit_if_possible(self) -> None:
        """Commit, but ignore a failure. Readers use it, so that they are answered when the database is full or down."""
        if not self.error:
            with suppress(Unavailable):
                await self.commit()

    async def commit_eventually(self) -> None:
        """Wait until all that was put is on disk, however long the database is down."""
        while True:
            try:
                return await self.commit()
            except Unavailable:
                await asyncio.sleep(_RETRY)

    async def erase(self, delete: Callable[[Connection], int]) -> None:
        """Run a transaction that deletes private rows and returns their number, and leave no copy in the files."""

        def write() -> None:
            with self._database.writing() as connection:
                deleted = delete(connection)
            if deleted:
                self._database.drop_old_pages()

        await self.commit()
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, write)
        except DBAPIError as error:
            raise Unavailable(f"The server cannot write to its database: {cause(error)}.") from None

    async def run(self) -> None:
        """Write batches for ever. Raises Superseded if the database is no longer this server's."""
        loop = asyncio.get_running_loop()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY if self.error else self._database.heartbeat):
                    await self._wake.wait()
            self._wake.clear()
            if self._fault:
                raise self._fault
            self._writing, self._waiting = self._waiting, {}
            waiters, self._waiters = self._waiters, []
            failure = None
            try:
                if self._writing or self._database.heartbeat:
                    failure = self._settle(await loop.run_in_executor(self._thread, self._writer.write, self._writing))
            except DBAPIError as error:
                if not self.error:
                    log.error("The database cannot be written: %s", cause(error))
                failure = self.error = f"The server cannot write to its database: {cause(error)}."
                self._waiting = self._writing | self._waiting
            self._writing = {}
            for waiter in waiters:
                if waiter.done():
                    continue
                if failure:
                    waiter.set_exception(Unavailable(failure))
                else:
                    waiter.set_result(None)

    def _settle(self, refusals: Mapping[Key, str]) -> str | None:
        """Record the result of a commit. Return an error for its waiters if it left a record out."""
        if self.error:
            log.info("The database can be written again")
        self.error = None
        self.refused = {key: change for key, change in self.refused.items() if key not in self._writing}
        for key, why in refusals.items():
            log.error("The database refuses %s %r, which is kept only in memory: %s", key[0].__name__, key[1], why)
            self.refused[key] = self._writing[key]
        return next((f"The server's database refused a record: {why}." for why in refusals.values()), None)
