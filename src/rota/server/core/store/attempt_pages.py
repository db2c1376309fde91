"""Stores a run's earlier attempts apart from its record, so that saving it costs the same however many it has had.

An attempt never changes once another follows it. So each full page of such attempts becomes a blob, and the run's
document has only the pages' digests and the attempts after them.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from sqlalchemy import select

from rota.model.runs import ATTEMPTS_A_PAGE, Attempt, Run
from rota.server.core.store.database import Database
from rota.server.core.store.journal import Journal
from rota.server.core.store.records import Blob, Damaged, load
from rota.server.core.store.tables import blobs


@dataclass(frozen=True, slots=True)
class _Page:
    attempts: tuple[Attempt, ...]


def with_pages_stored(journal: Journal, run: Run) -> Run:
    """Store each new full page of a run's attempts, and return the run with the pages' digests."""
    while len(rest := run.unpaged_attempts) > ATTEMPTS_A_PAGE:
        journal.put(page := Blob.of(_Page(rest[:ATTEMPTS_A_PAGE])))
        run = replace(run, attempt_pages=(*run.attempt_pages, page.digest))
    return run


def with_pages_read(database: Database, stored: Run) -> Run:
    """Return a run that was read from its document, with its earlier attempts added. Raises Damaged."""
    if not stored.attempt_pages:
        return stored
    earlier = [attempt for digest in stored.attempt_pages for attempt in _read_page(database, digest)]
    return replace(stored, attempts=(*earlier, *stored.attempts))


@lru_cache(maxsize=256)
def _read_page(database: Database, digest: str) -> tuple[Attempt, ...]:
    with database.reading() as connection:
        data = connection.scalar(select(blobs.c.data).where(blobs.c.digest == digest))
    if not Blob(digest, data).is_whole:
        raise Damaged("a page of its attempts is missing or damaged")
    return load(_Page, data).attempts
