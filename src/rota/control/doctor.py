"""The server's account of its own health."""

import shutil
from pathlib import Path

import psutil

from rota.control.pools import Pools
from rota.engines.protocol import Unreachable
from rota.model.checks import Check, Health
from rota.model.sizes import RESERVE
from rota.model.units import GIB
from rota.model.words import format_size
from rota.store.journal import Journal

_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs")


async def examine(home: Path, journal: Journal, pools: Pools) -> list[Check]:
    checks = [_store(home, journal)]
    for state in pools:
        try:
            checks += await state.engine.checks()
        except Unreachable as error:
            checks.append(Check(f"Pool {state.pool.name}", Health.ERROR, f"It is unreachable: {error}."))
    return checks


def _store(home: Path, journal: Journal) -> Check:
    free = shutil.disk_usage(home).free
    where = f"{home} has {format_size(free)} free."
    if journal.error or free < GIB:
        health = Health.ERROR if journal.error or free < RESERVE else Health.WARNING
        return Check("Store", health, journal.error or where, f"Free some space. Old logs are in {home / 'logs'}.")
    mounts = [each for each in psutil.disk_partitions(all=True) if home.is_relative_to(each.mountpoint)]
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""
    if kind.startswith((*_NETWORK_FILESYSTEMS, "tmpfs")):
        detail = f"{home} is on {kind}, where a crash can lose what the database has written."
        return Check("Store", Health.WARNING, detail, "Set ROTA_HOME to a folder on a local disk.")
    return Check("Store", Health.OK, where)
