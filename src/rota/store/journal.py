"""Writes records to the database in groups, off the event loop.

The server decides in memory and tells the journal. Whatever was put without an `await` in between
commits together. Nothing is acknowledged, started or forgotten until `commit` has returned.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

from sqlalchemy import Engine, Insert
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import DBAPIError

from rota.model.errors import Unavailable
from rota.store.records import LAYOUTS, Record

log = logging.getLogger(__name__)

_RETRY = 0.5

R = TypeVar("R", bound=Record)
Batch = dict[tuple[type, object], Record]


class Journal:
    def __init__(self, database: Engine) -> None:
        self._database = database
        self._waiting: Batch = {}
        self._writing: Batch = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._wake = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "journal")
        self.error: str | None = None  # why the latest write failed

    def put(self, record: Record) -> None:
        kind = type(record)
        self._waiting[kind, LAYOUTS[kind].key(record)] = record
        self._wake.set()

    def unsaved(self, kind: type[R], key: object) -> R | None:
        record = self._waiting.get((kind, key)) or self._writing.get((kind, key))
        return record if isinstance(record, kind) else None

    def all_unsaved(self, kind: type[R]) -> Iterator[R]:
        return (record for record in (self._writing | self._waiting).values() if isinstance(record, kind))

    async def commit(self) -> None:
        """Returns when all that was put is on disk. If it raises, the journal goes on trying."""
        if self._waiting or self._writing:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            self._wake.set()
            await waiter

    async def commit_if_possible(self) -> None:
        """For readers, who should still be answered when the disk is full."""
        if not self.error:
            with suppress(Unavailable):
                await self.commit()

    async def commit_eventually(self) -> None:
        while True:
            try:
                return await self.commit()
            except Unavailable:
                await asyncio.sleep(_RETRY)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._wake.wait()
            self._wake.clear()
            self._writing, self._waiting = self._waiting, {}
            waiters, self._waiters = self._waiters, []
            try:
                if self._writing:
                    await loop.run_in_executor(self._thread, self._write, self._writing.values())
                self.error = None
            except DBAPIError as error:
                if not self.error:
                    log.error("The database cannot be written: %s", error.orig)
                self.error = f"The server cannot write to its database: {error.orig}."
                self._waiting = self._writing | self._waiting
                loop.call_later(_RETRY, self._wake.set)
            self._writing = {}
            for waiter in waiters:
                if waiter.done():
                    continue
                if self.error:
                    waiter.set_exception(Unavailable(self.error))
                else:
                    waiter.set_result(None)

    def _write(self, records: Iterable[Record]) -> None:
        rows: dict[type, list[dict[str, object]]] = {}
        for record in records:
            rows.setdefault(type(record), []).append(dict(LAYOUTS[type(record)].row(record)))
        with self._database.begin() as connection:
            for kind, some in rows.items():
                connection.execute(_upsert(kind), some)


@cache
def _upsert(kind: type) -> Insert:
    layout = LAYOUTS[kind]
    statement = insert(layout.table)
    if layout.immutable:
        return statement.on_conflict_do_nothing()
    values = {column.name: column for column in statement.excluded if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=layout.table.primary_key, set_=values)
