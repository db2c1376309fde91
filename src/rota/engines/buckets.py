"""Turns a launch's buckets into a plan for its carrier, and into folders for the job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rota.engines.protocol import Launch
from rota.model.mounts import MountKind, of_kind
from rota.storage.space import Resource, room_for_runs, space
from rota.supervisor.buckets.plans import Plan
from rota.supervisor.spool import Identity


def plan_of(
    launch: Launch,
    folder: str,
    programs: Sequence[str],
    owner: Identity | None = None,
    *,
    kept: bool = False,
    copied: bool = False,
    spread: bool = False,
) -> Plan:
    """With `copied`, none is mounted. Nor with `spread`, where several nodes share the folder."""
    orders = [replace(order, copied=order.copied or copied or spread) for order in launch.buckets]
    # Only a root server's own machine has an owner to change to, and there the disk is the database's too.
    keep_free = _margin_of(Path(folder).parents[1]) if owner else 0
    return Plan(folder, orders, list(programs), owner, kept, spread, keep_free)


def _margin_of(home: Path) -> int:
    return space(home, Resource.BYTES).free - room_for_runs(home)


def with_buckets_placed(launch: Launch, plan: Plan) -> Launch:
    """Each is then a folder of the node like any other."""
    placed = {
        mount: replace(mount, kind=MountKind.PATH, source=f"{plan.folder}/{launch.in_buckets[mount.target]}")
        for mount in of_kind(MountKind.BUCKET, launch.mounts)
    }
    return replace(launch, mounts=tuple(placed.get(mount, mount) for mount in launch.mounts))
