"""Queries of past runs and charges, for the console's pages and for work on runs' files."""

import asyncio
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, func, select

from rota.model.credits import Usage
from rota.model.errors import BadInput
from rota.model.requests import RunRef
from rota.model.runs import Run
from rota.server.core.store.damage import read_run
from rota.server.core.store.database import Database
from rota.server.core.store.store import any_of
from rota.server.core.store.tables import ledger, runs

DAY = 86400
_PAGE = 10_000
# Only a run's own state follows a comma in its document, since an attempt's ending begins with it.
_COMPLETED = ',"state":"completed"'


class Wanted(NamedTuple):
    """The filters of the console's list of runs."""

    words: str = ""  # part of a name, or an id
    or_owners: Sequence[int] = ()  # the users whose names have the words in them
    owner: int | None = None
    live: bool | None = None
    array: int | None = None
    failed: bool = False  # only those that ended without completing


class Spender(NamedTuple):
    """The user, team and project that a charge was for."""

    user: str | None
    team: str | None
    project: str | None


async def newest_runs(
    database: Database, wanted: Wanted, before: int | None, limit: int, known: Callable[[int], Run | None]
) -> list[Run]:
    """Return matching runs, newest first. One that `known` returns is not read from its document."""
    c = runs.c
    exact = ((c.owner, wanted.owner), (c.live, wanted.live), (c.array_id, wanted.array))
    query = select(c.id, c.document).where(*(column == value for column, value in exact if value is not None))
    query = query.where(*_matching(wanted))
    if wanted.failed:
        query = query.where(c.live.is_not(True), ~c.document.contains(_COMPLETED))
    if before is not None:
        query = query.where(c.id < before)
    return await _runs(database, query.order_by(c.id.desc()).limit(limit), known)


async def ended_since(database: Database, pool: str, since: float, limit: int) -> list[Run]:
    """Return a pool's runs that ended since a time, the latest first."""
    query = select(runs.c.id, runs.c.document).where(runs.c.ended_at >= since, runs.c.pool == pool)
    return await _runs(database, query.order_by(runs.c.ended_at.desc()).limit(limit), lambda _: None)


async def daily_charges(
    database: Database, first_day: int, after: int, up_to: int, before_day: int | None = None
) -> list[tuple[int, Spender, Usage]]:
    """Sum the ledger lines between two ids and two days, by day since 1970 and by spender."""
    c = ledger.c
    # A cast rounds in PostgreSQL and truncates in SQLite, which is the same for whole seconds.
    groups = [(c.at.cast(BigInteger) // DAY).label("day"), c.user, c.team, c.project]
    times = (c.seconds * c.gpueq, c.idle_seconds * c.gpueq, c.seconds * c.cpus)
    query = select(*groups, *map(func.sum, times), func.sum(c.from_allowance + c.from_grants).cast(BigInteger))
    # `+ 0` hides a column's index, so that the database uses the more selective one.
    line, at = (c.id, c.at + 0) if after else (c.id + 0, c.at)
    query = query.where(c.pool.is_not(None), line > after, line <= up_to, at >= first_day * DAY)
    if before_day is not None:
        query = query.where(at < before_day * DAY)
    query = query.group_by("day", *groups[1:])
    spender = cache(Spender)  # the same few come every day
    return await asyncio.to_thread(
        lambda: [(row[0], spender(*row[1:4]), Usage(*row[4:])) for row in _rows(database, query)]
    )


async def charged_to_tasks(database: Database, arrays: Sequence[int], up_to: int) -> list[tuple[int, int]]:
    """Return arrays' ids, each with the credits charged to its tasks in the ledger lines up to an id."""
    c, array = ledger.c, runs.c.array_id
    charged = func.sum(c.from_allowance + c.from_grants).cast(BigInteger)
    query: Any = select(array, charged).join(ledger, runs.c.id == c.run)
    return await asyncio.to_thread(_rows, database, query.where(array.in_(arrays), c.id + 0 <= up_to).group_by(array))


def _matching(wanted: Wanted) -> list[ColumnElement[bool]]:
    if not wanted.words:
        return []
    conditions = [_name_contains(wanted.words)]
    with suppress(BadInput):
        ref = RunRef.parse(wanted.words)
        task = (runs.c.array_id == ref.id) & (runs.c.array_index == ref.index)
        conditions.append(runs.c.id == ref.id if ref.index is None else task)
    if wanted.or_owners:
        conditions.append(runs.c.owner.in_(wanted.or_owners))
    return [any_of(conditions)]


def _name_contains(words: str) -> ColumnElement[bool]:
    """Match part of a name, in either case. A database may know the cases of ASCII letters only."""
    name, words = runs.c.name, unicodedata.normalize("NFC", words)
    cases = [{each for each in (char, char.lower(), char.upper()) if len(each) == 1} for char in words]
    if not (foreign := [both for char, both in zip(words, cases, strict=True) if len(both) > 1 and not char.isascii()]):
        return name.icontains(words, autoescape=True)
    pattern = "".join(f"[{''.join(both)}]" if len(both) > 1 else re.escape(*both) for both in cases)
    return any_of(map(name.contains, foreign[0])) & name.regexp_match(pattern)  # the first test is the quick one


async def _runs(database: Database, query: Select[Any], known: Callable[[int], Run | None]) -> list[Run]:
    return await asyncio.to_thread(
        lambda: [known(row.id) or read_run(database, *row) for row in _rows(database, query)]
    )


def _rows(database: Database, query: Select[Any]) -> list[Any]:
    with database.reading() as connection:
        return list(connection.execute(query).all())


def owners_from(database: Database, first: int) -> Iterator[tuple[int, int]]:
    """Yield each run's id and its owner's, in order, from the id `first`. It blocks, so call it in a thread."""
    while True:
        query = select(runs.c.id, runs.c.owner).where(runs.c.id >= first).order_by(runs.c.id).limit(_PAGE)
        with database.reading() as connection:
            rows = connection.execute(query).all()
        yield from ((row.id, row.owner) for row in rows)
        if len(rows) < _PAGE:
            return
        first = rows[-1].id + 1


def ended_runs(database: Database, owner: int, array: int | None, before: float | None) -> set[int]:
    """Return the ids of a user's ended runs. It blocks, so call it in a thread.

    With `array`, return only that array's tasks. With `before`, return only the runs that ended before that time.
    """
    query = select(runs.c.id).where(runs.c.owner == owner, runs.c.live.is_(False))
    if array is not None:
        query = query.where(runs.c.array_id == array)
    if before is not None:
        query = query.where(runs.c.ended_at < before)
    with database.reading() as connection:
        return set(connection.execute(query).scalars())
