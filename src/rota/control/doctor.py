"""The server's account of its own health."""

import shutil
from pathlib import Path

import psutil

from rota.control.pools import Pools
from rota.engines.protocol import Unreachable
from rota.model.checks import Check, Health
from rota.model.sizes import RESERVE
from rota.model.words import counted, format_size
from rota.storage import quarantine
from rota.store.store import Store

_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs")


async def examine(home: Path, store: Store, pools: Pools) -> list[Check]:
    checks = [_store(home, store), *quarantine.checks(home)]
    for state in pools:
        try:
            checks += await state.engine.checks()
        except Unreachable as error:
            checks.append(Check(f"Pool {state.pool.name}", Health.ERROR, f"It is unreachable: {error}."))
    return checks


def config_check(home: Path, changed: bool) -> Check:
    path = home / "config.toml"
    if changed:
        mend = "Run `rota server restart`. Running work goes on."
        return Check("Config", Health.WARNING, f"{path} has changed since the server read it.", mend)
    return Check(
        "Config", Health.OK, f"{path} is in force." if path.exists() else f"There is no {path}, and none is needed."
    )


def _store(home: Path, store: Store) -> Check:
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
