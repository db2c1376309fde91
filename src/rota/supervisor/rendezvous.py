"""Where a job's processes find each other."""

from __future__ import annotations

import random
import socket
from typing import Collection, Sequence

# Below the ephemeral range, and below the 29500 that PyTorch programs take unasked.
_PORTS = range(20000, 29500)


def free_port(leased: Collection[int] = ()) -> int | None:
    # At random, because other servers and jobs on this machine choose from the same range.
    for _ in range(100):
        if (port := random.choice(_PORTS)) not in leased:
            with socket.socket() as probe:
                try:
                    probe.bind(("", port))
                except OSError:
                    continue
                return port
    return None


def rendezvous(nodes: Sequence[str], port: int, gpus: int, rank: int = 0, master: str = "") -> dict[str, str]:
    """The variables of the node at `rank`. Without `master`, the first node's address, this must be that node."""
    # A lone machine's name often does not resolve, and one node needs no more than loopback.
    address = (master or socket.gethostname()) if len(nodes) > 1 else "127.0.0.1"
    return {
        "ROTA_NODES": ",".join(nodes),
        "ROTA_NODE_RANK": str(rank),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "PET_NNODES": str(len(nodes)),
        "PET_NODE_RANK": str(rank),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": str(port),
        "PET_NPROC_PER_NODE": str(gpus or 1),
    }
