"""Checks that a job that was promised a GPU could use one, before it starts. It would otherwise run on the CPU."""

from __future__ import annotations

import os
from typing import NamedTuple

from rota.node.gpus.model import DriverError
from rota.node.gpus.vendor import VENDOR
from rota.node.isolation.mount_sources import as_owner
from rota.node.spool import Spec

SIMULATED = "ROTA_SIMULATED_GPUS"  # set to 1 on a node whose GPUs are only counts


class NoGpu(NamedTuple):
    reason: str
    broken_node: str  # this node's name, unless only the job's owner is kept from the GPUs


def check_gpu(spec: Spec) -> NoGpu | None:
    """Return why the job could use no GPU on this node, or None if it could or needs none."""
    if not spec.needs_gpu or spec.environment.get(SIMULATED) == "1":
        return None
    node = spec.nodes[spec.rank].name if spec.nodes else os.environ.get("SLURMD_NODENAME", os.uname().nodename)
    groups = os.getgroups()
    try:
        with as_owner(spec.identity):
            VENDOR.require_usable(spec.environment)
    except PermissionError as error:
        cause = f"its owner may not open {error.filename}. An admin can add them to that file's group"
        return NoGpu(_reason(node, cause), "")
    except DriverError as error:
        return NoGpu(_reason(node, str(error)), node)
    finally:
        if spec.identity:
            os.setgroups(groups)
    return None


def _reason(node: str, cause: str) -> str:
    return f"It can use no GPU on {node}: {cause}. It was not run, and is not charged."


def cause_in(reason: str) -> str:
    """Return the part of a `NoGpu.reason` that is about the node."""
    return reason.partition(": ")[2].partition(". ")[0]
