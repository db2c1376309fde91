"""Reads records that may be damaged. Each damaged one is noted, and a run or a person gets a placeholder."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, TypeVar, get_type_hints

from sqlalchemy import select

from rota.model.credits import LedgerLine
from rota.model.dependencies import RunRef
from rota.model.nodes import Shape
from rota.model.people import AuditEntry, Membership, Person
from rota.model.requests import Grant, Request
from rota.model.runs import Attempt, AttemptId, Cause, Ending, Hold, Outcome, Run
from rota.model.states import State
from rota.server.core.store.attempt_pages import with_pages_read
from rota.server.core.store.database import DamagedRecord, Database
from rota.server.core.store.records import LAYOUTS, Damaged, load
from rota.server.core.store.tables import runs, settings

T = TypeVar("T")

REASON = (
    "Its record was damaged and has been set aside, so its result is unknown. Submit it anew if it is still wanted."
)

_WITH_AN_ATTEMPT = (State.STARTING, State.RUNNING, State.PAUSED, State.STOPPING)
_LEDGER_TYPES = [int | float if kind is float else kind for kind in get_type_hints(LedgerLine).values()]


def read_run(database: Database, run_id: int, document: str) -> Run:
    """Return the run, or a placeholder made of its other columns."""
    try:
        run = with_pages_read(database, load(Run, document))
        if run.id != run_id or (run.state in _WITH_AN_ATTEMPT and not (run.attempt or run.progress)):
            raise Damaged("its fields contradict one another")
    except Damaged:
        run = _placeholder_run(database, run_id)
        database.damaged["run", str(run_id)] = DamagedRecord(document, run)
    return run


def read_setting(database: Database, kind: type[T], key: str, document: str) -> T | None:
    """Return the setting, or None. A person gets a placeholder, so that their id never goes to someone else."""
    layout = LAYOUTS[kind]
    record: Any = None
    with suppress(Damaged):
        if json.dumps(layout.key(found := load(kind, document))) == key:
            return found
    if kind is Person and key.isdecimal():
        record = Person(int(key), _name_in_runs(database, int(key)), membership=Membership.REMOVED)
    database.damaged[layout.kind, key] = DamagedRecord(document, record)
    return record  # type: ignore[no-any-return]


def read_audit_entry(entry_id: int, document: str) -> AuditEntry:
    """Return the entry, or one that shows what is left of it. The log is never rewritten."""
    try:
        return load(AuditEntry, document)
    except Damaged:
        return AuditEntry(entry_id, 0, "(rota)", "damaged entry", "", str(document))


def read_ledger_lines(database: Database, rows: Iterable[Sequence[Any]]) -> Iterator[LedgerLine]:
    """Yield the lines that are whole. SQLite lets a column hold a value of any type."""
    for row in rows:
        if all(map(isinstance, row, _LEDGER_TYPES)) and math.inf not in row and -math.inf not in row:
            yield LedgerLine(*row)
        else:
            database.damaged["ledger-line", str(row[0])] = DamagedRecord(repr(LedgerLine(*row)))


def _placeholder_run(database: Database, run_id: int) -> Run:
    """A live run's placeholder is held, until the server fails it in the sight of whatever waits for it."""
    with database.reading() as connection:
        row = connection.execute(select(runs).where(runs.c.id == run_id)).one()
    at = row.ended_at or time.time()
    attempt = Attempt(
        AttemptId(run_id, 1), row.submitted_at, outcome=Outcome(Cause.UNKNOWN, at), ending=Ending(State.FAILED, REASON)
    )
    return Run(
        id=run_id,
        owner=row.owner,
        user=_name_of_person(database, row.owner),
        request=Request(row.name, (), "", requeue=False),
        grant=Grant(row.pool, Shape(0, 0), None, Fraction(0), row.team),
        submitted_at=row.submitted_at,
        environment="",
        key=row.key,
        state=State.PENDING if row.live else State.FAILED,
        reason=REASON,
        hold=Hold.ADMIN if row.live else None,
        attempts=(attempt,),  # by which its log is found
        ended_at=None if row.live else at,
        task=RunRef(row.array_id, row.array_index) if row.array_id else None,
    )


def _name_of_person(database: Database, person: int) -> str:
    query = select(settings.c.document).where(settings.c.kind == LAYOUTS[Person].kind, settings.c.key == str(person))
    with database.reading() as connection, suppress(Damaged):
        return load(Person, connection.scalar(query) or "").name
    return _name_in_runs(database, person)


def _name_in_runs(database: Database, person: int) -> str:
    query = select(runs.c.document).where(runs.c.owner == person).order_by(runs.c.id.desc()).limit(1)
    with database.reading() as connection, suppress(Damaged):
        return load(Run, connection.scalar(query) or "").user
    return f"user-{person}"
