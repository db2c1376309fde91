"""Queries that give runs' ids alone, for work on their files. They block, so call them in a thread."""

from collections.abc import Iterator

from sqlalchemy import select

from rota.store.database import Database
from rota.store.tables import runs

_PAGE = 10_000


def owners_from(database: Database, first: int) -> Iterator[tuple[int, int]]:
    """Yield each run's id and its owner's, in order, from the id `first`."""
    while True:
        query = select(runs.c.id, runs.c.owner).where(runs.c.id >= first).order_by(runs.c.id).limit(_PAGE)
        with database.reading() as connection:
            rows = connection.execute(query).all()
        yield from ((row.id, row.owner) for row in rows)
        if len(rows) < _PAGE:
            return
        first = rows[-1].id + 1


def ended_runs(database: Database, owner: int, array: int | None, before: float | None) -> set[int]:
    """Return the ids of someone's ended runs: only an array's tasks, or those that ended before a time, if given."""
    query = select(runs.c.id).where(runs.c.owner == owner, runs.c.live.is_(False))
    if array is not None:
        query = query.where(runs.c.array_id == array)
    if before is not None:
        query = query.where(runs.c.ended_at < before)
    with database.reading() as connection:
        return set(connection.execute(query).scalars())
