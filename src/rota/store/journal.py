"""Writes records to the database in groups, off the event loop.

The server decides in memory and tells the journal. Whatever was put without an `await` in between
commits together. Nothing is acknowledged, started or forgotten until `commit` has returned.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeVar

from sqlalchemy import Engine, Executable, Insert, bindparam, delete
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import DBAPIError

from rota.model.errors import Unavailable
from rota.store.records import LAYOUTS, Record, Setting
from rota.store.tables import settings

log = logging.getLogger(__name__)

_RETRY = 0.5
_REMOVE = delete(settings).where(settings.c.kind == bindparam("kind"), settings.c.key == bindparam("key"))

R = TypeVar("R", bound=Record)


class _Removal(NamedTuple):
    setting: Setting


Batch = dict[tuple[type, object], Record | _Removal]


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

    def remove(self, setting: Setting) -> None:
        kind = type(setting)
        self._waiting[kind, LAYOUTS[kind].key(setting)] = _Removal(setting)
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

    def _write(self, changes: Iterable[Record | _Removal]) -> None:
        rows: dict[Executable, list[Mapping[str, object]]] = {}
        for change in changes:
            record = change.setting if isinstance(change, _Removal) else change
            kind: type = type(record)
            rows.setdefault(_upsert(kind) if record is change else _REMOVE, []).append(LAYOUTS[kind].row(record))
        with self._database.begin() as connection:
            for statement, some in rows.items():
                connection.execute(statement, some)


@cache
def _upsert(kind: type) -> Insert:
    layout = LAYOUTS[kind]
    statement = insert(layout.table)
    if layout.immutable:
        return statement.on_conflict_do_nothing()
    values = {column.name: column for column in statement.excluded if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=layout.table.primary_key, set_=values)
