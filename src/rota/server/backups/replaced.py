"""Reads the records that a restore replaces, which say what happened after the backup."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from rota.model.errors import RotaError
from rota.model.limits import Scope
from rota.model.people import AuditEntry, Person, Team
from rota.model.pools import DEFAULT_POOL, Pool
from rota.model.runs import Run
from rota.model.storage.images import Image
from rota.model.storage.volumes import Volume
from rota.model.words import listed
from rota.server.backups.archives import CONFIG, DATABASE, PAIRING, configured_url
from rota.server.core.store import snapshots, tables
from rota.server.core.store.attempt_pages import with_pages_read
from rota.server.core.store.records import LAYOUTS, Damaged, load
from rota.server.core.store.sqlite import Sqlite
from rota.server.core.store.store import Store
from rota.server.features.workflows.model import AppliedWorkflow

T = TypeVar("T")


@dataclass(frozen=True)
class Replaced:
    """A later state of the server that the backup was taken from."""

    settings: Mapping[type, Mapping[Any, Any]]  # by kind, then by key
    runs: Mapping[int, Run]  # those that the backup has in another version
    last_run: int
    actions: list[AuditEntry]  # those that the backup lacks
    # Set where an earlier restore went back past the backup. These records never had what it gained after this time.
    diverged_at: float | None

    def of(self, kind: type[T]) -> Mapping[Any, T]:
        return self.settings[kind]

    def lost_track_of(self, made_at: float) -> bool:
        """Return whether these records never had something made at this time, because of an earlier restore."""
        return self.diverged_at is not None and made_at > self.diverged_at


def by_key(store: Store, kind: type[T]) -> dict[Any, T]:
    return {LAYOUTS[kind].key(record): record for record in store.settings(kind)}


def read_replaced(home: Path, scratch: Path, backup: Store) -> Replaced | None:
    """Read the folder's records, on a copy. Return None if there are none, or they are damaged or another server's."""
    with TemporaryDirectory(dir=scratch) as folder:
        copy = Path(folder, DATABASE)
        try:
            # config.toml may already name the new, empty database. The backup's names the old one.
            url = configured_url(scratch / CONFIG) if (home / PAIRING).exists() else None
            snapshots.take(home, url, copy)
            database = Sqlite(copy)
            try:
                return _compare(Store(database), copy, backup, scratch / DATABASE)
            finally:
                database.dispose()
        except (RotaError, DBAPIError, sqlite3.Error, ValueError):
            return None


def _compare(later: Store, later_file: Path, backup: Store, backup_file: Path) -> Replaced | None:
    with closing(sqlite3.connect(later_file)) as database:
        database.execute("ATTACH ? AS backup", (str(backup_file),))
        (shared,) = database.execute("SELECT max(id) FROM audit JOIN backup.audit USING (id, document)").fetchone()
        changed = "SELECT new.document FROM runs new JOIN backup.runs old USING (id) WHERE new.document != old.document"
        runs = {}
        for run in _readable(Run, (document for (document,) in database.execute(changed))):
            with suppress(Damaged):
                runs[run.id] = with_pages_read(later.database, run)
    last_entry = backup.last_id(AuditEntry)
    if last_entry and not shared:
        return None
    with later.database.reading() as connection:
        query = select(tables.audit.c.document).where(tables.audit.c.id >= (shared or 0)).order_by(tables.audit.c.id)
        actions = list(_readable(AuditEntry, connection.scalars(query)))
    return Replaced(
        {kind: by_key(later, kind) for kind, layout in LAYOUTS.items() if layout.kind},
        runs,
        later.last_id(Run) or 0,
        [entry for entry in actions if entry.id != shared],
        None if shared == last_entry else actions[0].at,
    )


def _readable(kind: type[T], documents: Iterator[str]) -> Iterator[T]:
    for document in documents:
        with suppress(ValueError):
            yield load(kind, document)


def keep_later_storage(store: Store, replaced: Replaced) -> list[str]:
    """List volumes and images as they are on disk, which a restore does not take back. Return lines to print."""
    teams, pools = by_key(store, Team), by_key(store, Pool)
    later_pools = replaced.of(Pool).keys() - pools.keys() - {DEFAULT_POOL}
    before, later = by_key(store, Volume), replaced.of(Volume)
    removed = {entry.target for entry in replaced.actions if entry.action == "volume remove"}
    for name in (before.keys() - later.keys()) & removed:
        store.journal.remove(before[name])
    people = by_key(store, Person)
    names = {each.name: people[each.id].name for each in replaced.of(Person).values()}

    def renamed(scope: Scope) -> Scope:
        """Return the restored scope of a later one. A user's name may have gone to someone else in between."""
        return Scope("user", names.get(scope.name, scope.name)) if scope.kind == "user" else scope

    lines = []
    for volume in later.values():
        volume = replace(volume, user=names.get(volume.user, volume.user), payer=renamed(volume.payer))
        if volume.pool in later_pools:
            source = volume.backing.source if volume.backing else volume.id
            lines.append(f"Volume {volume.name} is not listed, since its pool is gone. Its data stays at {source}.")
        elif volume.team and volume.team not in teams:
            store.journal.put(replace(volume, team=None, payer=Scope("user", volume.user)))
            lines.append(f"Volume {volume.name} is now {volume.user}'s own, since team {volume.team} is gone.")
        else:
            store.journal.put(volume)
    for image in replaced.of(Image).values():
        if image.owner.kind == "user" or image.owner.name in teams:
            store.journal.put(replace(image, owner=renamed(image.owner)))
    if later_pools:
        lines.append(
            f"These pools came after the backup, and are forgotten: {listed(sorted(later_pools), len(later_pools))}. "
            "Add each again under its name, or its jobs and rented machines go on unwatched."
        )
    if later_teams := sorted(replaced.of(Team).keys() - teams.keys()):
        lines.append(
            f"These teams came after the backup, and are forgotten: {listed(later_teams, len(later_teams))}. "
            "Their workspaces stay on disk."
        )
    return lines


def keep_schedules_served(store: Store, replaced: Replaced) -> None:
    """Keep a schedule from firing again for a time at which it fired after the backup."""
    for name, applied in by_key(store, AppliedWorkflow).items():
        if (later := replaced.of(AppliedWorkflow).get(name)) and later.served_until > applied.served_until:
            store.journal.put(replace(applied, served_until=later.served_until))
