"""The server's checks for `rota doctor`.

They cover its database, config and pools, and the files and containers that no record accounts for, such as those that
a restore left.
"""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
from sqlalchemy import select

from rota.engines.protocol import Rejected, RunsContainers, Unreachable
from rota.model.checks import Check, Health
from rota.model.errors import Unavailable
from rota.model.people import Principal
from rota.model.sizes import RESERVE
from rota.model.words import counted, format_size, listed
from rota.server.core.core import Core, result_of
from rota.server.core.store.store import Store
from rota.server.core.store.tables import runs
from rota.server.features.volumes.attachments import Attachments
from rota.server.pools.registry import Pools
from rota.server.runs.damage import Damage
from rota.storage import quarantine

_MARKER = "forgotten"  # the name of the run by which a restore reserves ids
_BY_RUN = ("outputs/*", "shipped/*", "artifacts/[!c]*/*", "artifacts/copies/*/*", "logs/*/*")
_MOST_NAMED = 10
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs")


async def all_checks(core: Core, principal: Principal, config_changed: bool) -> list[Check]:
    """Return every check, the features' included. Damaged records are set aside first, so that the checks name them."""
    core[Damage].set_aside()
    config = _config_check(core.home, config_changed)
    checks = [config, *await _database_and_pool_checks(core.home, core.store, core[Pools]), *core.faults.checks()]
    for more in (*core.hooks.checks, lambda _: _unrecorded_checks(core)):
        try:
            checks += await result_of(more(principal))
        except Unavailable as error:  # the other checks are needed most when the database is down
            if (skipped := Check("Skipped checks", Health.ERROR, str(error))) not in checks:
                checks.append(skipped)
    return checks


async def _database_and_pool_checks(home: Path, store: Store, pools: Pools) -> list[Check]:
    """Return the checks of the database, the quarantine folder and each pool's engine."""
    checks = [_store_check(home, store), *quarantine.checks(home)]
    for state in pools:
        try:
            checks += await state.engine.checks()
        except Unreachable as error:
            checks.append(Check(f"Pool {state.pool.name}", Health.ERROR, f"It is unreachable: {error}."))
    return checks


def _config_check(home: Path, changed: bool) -> Check:
    path = home / "config.toml"
    if changed:
        hint = "Run `rota server restart`. Running work goes on."
        return Check("Config", Health.WARNING, f"{path} has changed since the server read it.", hint)
    return Check(
        "Config", Health.OK, f"{path} is in force." if path.exists() else f"There is no {path}, and none is needed."
    )


def _store_check(home: Path, store: Store) -> Check:
    journal, database = store.journal, store.database
    if journal.refused:
        detail = f"The database refused {counted(len(journal.refused), 'record')}, which a restart would lose."
        return Check("Store", Health.ERROR, detail, "This is a fault in Rota. The server's log names them.")
    if journal.error and database.remote:
        return Check("Store", Health.ERROR, journal.error, "See to PostgreSQL. The server keeps trying.")
    free = shutil.disk_usage(home).free
    where = f"{home} has {format_size(free)} free."
    if journal.error or free < RESERVE:
        hint = "Free some space. `rota storage` shows who uses what."
        return Check("Store", Health.ERROR, journal.error or where, hint)
    if database.remote:
        return Check("Store", Health.OK, f"The database is {database.name}. {where}")
    mounts = [each for each in psutil.disk_partitions(all=True) if home.is_relative_to(each.mountpoint)]
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""
    if kind.startswith((*_NETWORK_FILESYSTEMS, "tmpfs")):
        detail = f"{home} is on {kind}, where a crash can lose what the database has written."
        return Check("Store", Health.WARNING, detail, "Set ROTA_HOME to a folder on a local disk.")
    return Check("Store", Health.OK, where)


async def _unrecorded_checks(core: Core) -> list[Check]:
    """Return a warning for each volume that has no record, and one for all the files of forgotten runs."""
    home = core.home
    folders = await asyncio.to_thread(lambda: sorted(home.glob("volumes/*/")))
    recorded = {volume.id for volume in core[Attachments].saved.values()}
    checks = [_volume_check(path) for path in folders if path.name not in recorded]
    if not (forgotten := await asyncio.to_thread(_forgotten_ids, core.store)):
        return checks
    if paths := await asyncio.to_thread(_files_of, home, forgotten):
        detail = f"A restore forgot the runs that left {counted(len(paths), 'folder')} in {home}: "
        hint = "Give their owners what they need, and remove the rest. An `archive` in outputs/ is a tar.gz."
        checks.append(Check("Restore", Health.WARNING, f"{detail}{listed(paths, _MOST_NAMED)}.", hint))
    for engine in (state.engine for state in core[Pools]):
        if isinstance(engine, RunsContainers) and engine.abilities.images:
            with suppress(Unreachable, Rejected):
                if kept := [str(run) for run in await engine.kept() if any(run in ids for ids in forgotten)]:
                    detail = f"A restore forgot these runs, whose containers are kept: {listed(kept, _MOST_NAMED)}."
                    hint = "Each one's name ends in its run's id. Use `cp`, and then `rm`, of podman or docker."
                    checks.append(Check("Restored containers", Health.WARNING, detail, hint))
    return checks


def _volume_check(folder: Path) -> Check:
    image = folder / "image"
    source = f"`mount -o loop,ro {image} /mnt` shows its files" if image.exists() else f"Its files are in {folder}/data"
    hint = f"{source}. Copy them into a new volume, and then remove {folder}."
    return Check(f"Volume {folder.name}", Health.WARNING, "It is on disk, and no record lists it.", hint)


def _forgotten_ids(store: Store) -> list[range]:
    """Return the range of run ids that each restore lost: from after the last run that it knew, to its marker."""
    markers = select(runs.c.id).where(runs.c.name == _MARKER, runs.c.document.contains('"user":"(rota)"'))
    with store.database.reading() as connection:
        ranges = []
        for marker in connection.scalars(markers).all():
            known = connection.scalar(select(runs.c.id).where(runs.c.id < marker).order_by(runs.c.id.desc()).limit(1))
            ranges.append(range((known or 0) + 1, marker + 1))
        return ranges


def _files_of(home: Path, forgotten: list[range]) -> list[str]:
    named = ((path, path.name.partition(".")[0]) for pattern in _BY_RUN for path in sorted(home.glob(pattern)))
    return [
        str(path.relative_to(home))
        for path, run in named
        if run.isdecimal() and any(int(run) in ids for ids in forgotten)
    ]
