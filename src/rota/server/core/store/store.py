"""Reads records back. A look-up of one record sees what the journal has yet to write."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar

from sqlalchemy import BigInteger, ColumnElement, Executable, Select, bindparam, func, or_, select, tuple_, union_all

from rota.model.credits import LedgerLine, Usage
from rota.model.people import AuditEntry
from rota.model.requests import RunRef
from rota.model.runs import Run, Search, share_parts
from rota.server.core.store.attempt_pages import with_pages_read
from rota.server.core.store.checkpoints import Heading, LedgerCheckpoint, Subtotal, Sums, added_up
from rota.server.core.store.damage import read_audit_entry, read_ledger_lines, read_run, read_setting
from rota.server.core.store.database import DamagedRecord, Database
from rota.server.core.store.journal import Journal
from rota.server.core.store.records import LAYOUTS, Blob, Damaged, Setting, dump, load
from rota.server.core.store.tables import audit, blobs, ledger, runs, settings

T = TypeVar("T")

_RUNS, _RUN = select(runs.c.id, runs.c.document), select(runs.c.document)
_RUN_BY_ID = _RUN.where(runs.c.id == bindparam("id"))
_RUN_BY_KEY = _RUN.where(runs.c.key == bindparam("key"), runs.c.owner == bindparam("owner"))
_RUN_BY_TASK = _RUN.where(runs.c.array_id == bindparam("id"), runs.c.array_index == bindparam("index"))
_BLOB = select(blobs.c.data).where(blobs.c.digest == bindparam("digest"))
_CHARGES = select(ledger).where(ledger.c.run.is_not(None))
_HEADING = ledger.c["month", "payer_kind", "payer", "user", "team", "project", "pool"]
_SUBTOTALS = select(
    *_HEADING,
    (ledger.c.granted > 0).label("gift"),
    # PostgreSQL's own sum of integers is a Decimal.
    *(func.sum(money).cast(BigInteger) for money in ledger.c["granted", "from_allowance", "from_grants"]),
    func.sum(ledger.c.seconds * ledger.c.gpueq),
    func.sum(ledger.c.seconds * ledger.c.cpus),
    func.sum(ledger.c.idle_seconds * ledger.c.gpueq),
).group_by(*_HEADING, "gift")


class Store:
    """The database and its journal, with the queries that read them.

    Look-ups by index are quick, and are made on the event loop, so no state changes during one. Any read may raise
    Unavailable.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.journal = Journal(database)
        self._kept: deque[str] = deque(maxlen=64)  # the digests of the latest blobs

    def settings(self, kind: type[T]) -> list[T]:
        query = select(settings.c.key, settings.c.document).where(settings.c.kind == LAYOUTS[kind].kind)
        found = (read_setting(self.database, kind, *row) for row in list(self._rows(query.order_by(settings.c.key))))
        return [setting for setting in found if setting is not None]

    def note_damaged(self, setting: Setting) -> None:
        """Mark a setting as damaged although it parses, because Rota cannot have written it so."""
        row = LAYOUTS[type(setting)].row(setting)
        self.database.damaged[str(row["kind"]), str(row["key"])] = DamagedRecord(dump(setting))

    def note_unreadable(self, kind: str, name: str, data: object) -> None:
        """Mark a script or an environment as damaged, so that what is left of it is set aside."""
        self.database.damaged[kind, name] = DamagedRecord("" if data is None else repr(data))

    def live_runs(self) -> list[Run]:
        rows = self._rows(_RUNS.where(runs.c.live == True).order_by(runs.c.id))  # noqa: E712
        return [share_parts(read_run(self.database, *row)) for row in rows]

    def last_id(self, kind: type) -> int | None:
        with self.database.reading() as connection:
            last: int | None = connection.scalar(select(func.max(LAYOUTS[kind].table.c.id)))
        return last

    def run(self, run_id: int) -> Run | None:
        return self.journal.unsaved(Run, run_id) or self._one_run(_RUN_BY_ID, id=run_id)

    def run_with_key(self, owner: int, key: str) -> Run | None:
        """Return the owner's run with this idempotency key. Only committed runs are found."""
        found = self._one_run(_RUN_BY_KEY, owner=owner, key=key)
        return found and self.run(found.id)

    def task(self, ref: RunRef) -> Run | None:
        if saved := self._one_run(_RUN_BY_TASK, id=ref.id, index=ref.index):
            return self.journal.unsaved(Run, saved.id) or saved
        return next((run for run in self.journal.all_unsaved(Run) if run.task == ref), None)

    def keep(self, value: object) -> str:
        """Store a value as a blob, and return its digest.

        A loop of submits sends the same script each time, so one that was recently committed is not put again.
        """
        blob = Blob.of(value)
        if blob.digest not in self._kept or self.journal.unsaved(Blob, blob.digest) is not None:
            self.journal.put(blob)
            self._kept.append(blob.digest)
        return blob.digest

    def blob(self, kind: type[T], digest: str) -> T | None:
        """Return what was kept under a digest, or None if that is missing or damaged."""
        unsaved = self.journal.unsaved(Blob, digest)
        data = unsaved.data if unsaved else self.database.look_up(_BLOB, {"digest": digest})
        if Blob(digest, data).is_whole:
            return load(kind, data)
        self._kept.clear()  # so that the next submit of the same script puts it anew
        self.note_unreadable("script", digest[:12], data)
        return None

    async def ended_runs(self, owner: int | None, array_id: int | None, before: int | None, limit: int) -> list[Run]:
        """Return ended runs, newest first."""
        query = _RUNS.order_by(runs.c.id.desc()).limit(limit)
        if owner is None:
            query = query.where(runs.c.live == False)  # noqa: E712
        else:  # IS NOT hides the index of live runs, which SQLite might take for as good as the owner's
            query = query.where(runs.c.owner == owner, runs.c.live.is_not(True))
        if array_id is not None:
            # SQLite walks back through history by id, so it is told where the tasks lie.
            last_task = select(func.max(runs.c.id)).where(runs.c.array_id == array_id).correlate(None)
            query = query.where(runs.c.array_id == array_id, runs.c.id > array_id)
            query = query if before else query.where(runs.c.id <= last_task.scalar_subquery())
        if before is not None:
            query = query.where(runs.c.id < before)
        return await asyncio.to_thread(list, (read_run(self.database, *row) for row in self._rows(query)))

    async def search(
        self, search: Search, owners: Sequence[int], after: int, limit: int, known: Callable[[int], Run | None]
    ) -> list[Run]:
        """Return the committed runs that match a search, oldest first.

        `owners` are the ids of the search's users. A run that `known` returns is not read from its document.
        """
        query = _RUNS.where(runs.c.id > after, *_conditions(search, owners))
        rows = self._rows(query.order_by(runs.c.id).limit(limit))
        return await asyncio.to_thread(list, (known(row.id) or read_run(self.database, *row) for row in rows))

    async def audit_entries(self, before: int | None, limit: int) -> list[AuditEntry]:
        """Return entries of the audit log, newest first."""
        query = select(audit.c.id, audit.c.document).order_by(audit.c.id.desc()).limit(limit)
        rows = self._rows(query if before is None else query.where(audit.c.id < before))
        return await asyncio.to_thread(list, (read_audit_entry(*row) for row in rows))

    @cached_property
    def checkpoint(self) -> LedgerCheckpoint:
        return next(iter(self.settings(LedgerCheckpoint)), LedgerCheckpoint())

    def keep_checkpoint(self, checkpoint: LedgerCheckpoint) -> None:
        self.checkpoint = checkpoint
        self.journal.put(checkpoint)

    def subtotals(self, last_id: int) -> list[Subtotal]:
        """Return the ledger's subtotals up to a line: the checkpoint's, and then those of the lines since."""
        checkpoint = self.checkpoint
        if checkpoint.last_line > last_id:  # it was renewed while the caller waited
            checkpoint = LedgerCheckpoint()
        rows = self._rows(_SUBTOTALS.where(ledger.c.id > checkpoint.last_line, ledger.c.id <= last_id))
        split = len(Heading._fields)
        return [*checkpoint.subtotals, *((Heading(*row[:split]), Sums(*row[split:])) for row in rows)]

    def ledger_totals(self) -> Iterator[LedgerLine]:
        """Yield one line for each payer, pool and month, with the sum of their credits. Grants are summed apart."""
        for _ in self._lines(select(ledger).where(ledger.c.id > self.checkpoint.last_line)):
            pass  # reading them notes the damaged ones, which a sum would hide
        subtotals = self.subtotals(self.last_id(LedgerLine) or 0)
        totals = added_up(subtotals, attrgetter("month", "payer_kind", "payer", "pool", "gift"))
        for (month, kind, payer, pool, _), sums in totals.items():
            yield LedgerLine(0, 0, month, kind, payer, sums.granted, sums.from_allowance, sums.from_grants, pool=pool)

    def charges_since(self, time: float) -> Iterator[LedgerLine]:
        return self._lines(_CHARGES.where(ledger.c.at >= time).order_by(ledger.c.at))

    def charges_after(self, line_id: int) -> Iterator[LedgerLine]:
        return self._lines(_CHARGES.where(ledger.c.id > line_id).order_by(ledger.c.id))

    async def usage(
        self, by: Sequence[str], only: Mapping[str, str], last_id: int
    ) -> dict[tuple[str | None, ...], Usage]:
        """Sum the charges up to a line, grouped by the columns `by`. `only` filters on columns' values."""
        charges = [each for each in await asyncio.to_thread(self.subtotals, last_id) if each[0].pool is not None]
        for name, value in only.items():
            charges = [each for each in charges if getattr(each[0], name) == value]
        totals = added_up(charges, lambda heading: tuple([getattr(heading, name) for name in by]))
        return {key: sums.usage for key, sums in totals.items()}

    def _lines(self, query: Executable) -> Iterator[LedgerLine]:
        return read_ledger_lines(self.database, self._rows(query))

    def _rows(self, query: Executable) -> Iterator[Any]:
        with self.database.reading() as connection:
            yield from connection.execute(query)

    def _one_run(self, query: Select[Any], **values: object) -> Run | None:
        if (document := self.database.look_up(query, values)) is None:
            return None
        try:
            return with_pages_read(self.database, load(Run, document))
        except Damaged:
            with self.database.reading(quick=True) as connection:
                run_id = connection.execute(query.with_only_columns(runs.c.id), values).scalar_one()
            return read_run(self.database, run_id, document)


def _conditions(search: Search, owners: Sequence[int]) -> Iterator[ColumnElement[bool]]:
    c = runs.c
    choices = ((c.owner, owners), (c.name, search.names), (c.pool, search.pools), (c.team, search.teams))
    yield from (column.in_(values) for column, values in choices if values)
    if search.until is not None:
        yield c.submitted_at <= search.until
    recent = [] if search.since is None else [c.ended_at.is_(None), c.ended_at >= search.since]
    if search.runs:
        yield any_of(_named(search.runs))
        if recent:
            yield or_(*recent)
    elif recent:
        yield any_of(recent)


def _named(refs: Sequence[RunRef]) -> Iterator[ColumnElement[bool]]:
    c = runs.c
    yield c.id.in_([ref.id for ref in refs])
    if whole := [ref.id for ref in refs if ref.index is None]:
        yield c.array_id.in_(whole)
    if tasks := [(ref.id, ref.index) for ref in refs if ref.index is not None]:
        yield c.array_id.in_({array for array, _ in tasks}) & tuple_(c.array_id, c.array_index).in_(tasks)


def any_of(conditions: Iterable[ColumnElement[bool]]) -> ColumnElement[bool]:
    """Return an OR of conditions in which each uses its own index.

    Given a plain OR, SQLite would scan all of history in the order of its ids.
    """
    return runs.c.id.in_(union_all(*(select(runs.c.id).where(each).correlate(None) for each in conditions)))
