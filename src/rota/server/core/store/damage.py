"""Reads records that may be damaged. Each damaged one is noted, and those that others depend on get a placeholder."""

import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import count
from typing import Any, TypeVar, get_type_hints

from sqlalchemy import select

from rota.model.credits import LedgerLine
from rota.model.nodes import Shape
from rota.model.people import UNKNOWN_TEAM, AuditEntry, Membership, Person, Project, Team
from rota.model.pools import DEFAULT_POOL, Pool
from rota.model.requests import Grant, Request, RunRef
from rota.model.runs import Attempt, AttemptId, Cause, Ending, Hold, Outcome, Run
from rota.model.states import State
from rota.server.core.store.attempt_pages import with_pages_read
from rota.server.core.store.database import DamagedRecord, Database
from rota.server.core.store.records import LAYOUTS, Damaged, load
from rota.server.core.store.tables import ledger, runs, settings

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
    """Return the setting. For a damaged one, return a placeholder that gives no new access, or None."""
    layout = LAYOUTS[kind]
    record: Any = None
    with suppress(Damaged):
        if json.dumps(layout.key(found := load(kind, document))) == key:
            return found
    if kind is Person and key.isdecimal():
        record = _placeholder_person(database, int(key), str(document))
    elif kind is Team and (name := _name_in_key(key)):
        record = Team(name, generation=_generation(database, layout.kind, name, str(document)))
    elif kind is Project and (name := _name_in_key(key)):
        record = Project(name, UNKNOWN_TEAM, _generation(database, layout.kind, name, str(document)))
    elif kind is Pool and _name_in_key(key) == DEFAULT_POOL:
        record = Pool(DEFAULT_POOL, teams=(UNKNOWN_TEAM,))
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
    """Return a stand-in for a damaged run, made of its other columns.

    That of a live run is held, until the server fails it in a way that its dependents hear of.
    """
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


def _placeholder_person(database: Database, person: int, document: str) -> Person:
    """Return a removed person who keeps the id, and the name unless a sound record has it."""
    written = re.search(r'"name":"(\w[\w.@-]*)["~]', document)
    name = _name_in_runs(database, person, written[1] if written else "").partition("~")[0]
    namesakes = []
    with database.reading() as connection:
        for text in connection.scalars(select(settings.c.document).where(settings.c.kind == LAYOUTS[Person].kind)):
            with suppress(Damaged):
                if (other := load(Person, text)).name.partition("~")[0] == name and text != document:
                    namesakes.append(other)
    generation = next(number for number in count(1) if all(each.generation != number for each in namesakes))
    if any(each.name == name for each in namesakes):
        name = f"{name}~{generation}"
    return Person(person, name, membership=Membership.REMOVED, generation=generation, damaged=True)


def _name_in_key(key: str) -> str | None:
    with suppress(Damaged):
        if json.dumps(name := load(str, key)) == key:
            return name
    return None


def _generation(database: Database, kind: str, name: str, document: str) -> int:
    """Return a team's or a project's generation, from what is left of its record or else the ledger's latest."""
    if written := re.search(r'"generation":([1-9][0-9]{0,8})[,}]', document):
        return int(written[1])
    query = select(ledger.c.payer).where(ledger.c.payer_kind == kind).union(select(ledger.c[kind]))
    with database.reading() as connection:
        numbers = [str(key).partition("~") for key in connection.scalars(query)]
    return max((int(number) for base, _, number in numbers if base == name and number.isdecimal()), default=1)


def _name_of_person(database: Database, person: int) -> str:
    query = select(settings.c.document).where(settings.c.kind == LAYOUTS[Person].kind, settings.c.key == str(person))
    with database.reading() as connection, suppress(Damaged):
        return load(Person, connection.scalar(query) or "").name
    return _name_in_runs(database, person)


def _name_in_runs(database: Database, person: int, default: str = "") -> str:
    query = select(runs.c.document).where(runs.c.owner == person).order_by(runs.c.id.desc()).limit(1)
    with database.reading() as connection, suppress(Damaged):
        return load(Run, connection.scalar(query) or "").user
    return default or f"user-{person}"
