"""Turns a launch's buckets into a plan for its carrier, and into folders for the job."""

from collections.abc import Sequence
from dataclasses import replace

from rota.engines.protocol import Launch
from rota.model.mounts import MountKind, of_kind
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
) -> Plan:
    """With `copied`, none is mounted."""
    orders = [replace(order, copied=order.copied or copied) for order in launch.buckets]
    return Plan(folder, orders, list(programs), owner, kept)


def with_buckets_placed(launch: Launch, plan: Plan) -> Launch:
    """Each is then a folder of the node like any other."""
    placed = {
        mount: replace(mount, kind=MountKind.PATH, source=f"{plan.folder}/{launch.in_buckets[mount.target]}")
        for mount in of_kind(MountKind.BUCKET, launch.mounts)
    }
    return replace(launch, mounts=tuple(placed.get(mount, mount) for mount in launch.mounts))
