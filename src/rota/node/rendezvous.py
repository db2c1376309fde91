"""The port and the variables by which a distributed job's processes find each other."""

from __future__ import annotations

import random
import socket
from typing import Collection, Sequence

# Below the ephemeral range, and below the 29500 that PyTorch programs take unasked.
_PORTS = range(20000, 29500)
# Open MPI 4 and 5 count a run's cores, and would refuse to start more processes than that.
_MPI_DEFAULTS = {"OMPI_MCA_rmaps_base_oversubscribe": "1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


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


def rendezvous(
    nodes: Sequence[str], port: int, gpus: int, rank: int = 0, master: str = "", *, plain: bool = False
) -> dict[str, str]:
    """Return the variables of the node at `rank`. Without `master`, the first node's address, this must be that node.

    Libraries take MASTER_ADDR and MASTER_PORT for the user's own choice, and some refuse to start under Slurm if they
    are set. So only a `plain` run, which is no Slurm job, gets them, and only on several nodes.
    """
    # A lone machine's name often does not resolve, and one node needs no more than loopback.
    address = (master or socket.gethostname()) if len(nodes) > 1 else "127.0.0.1"
    return {
        "ROTA_NODES": ",".join(nodes),
        "ROTA_NODE_RANK": str(rank),
        **({"MASTER_ADDR": address, "MASTER_PORT": str(port)} if plain and len(nodes) > 1 else {}),
        **(_MPI_DEFAULTS if plain else {}),
        "PET_NNODES": str(len(nodes)),
        "PET_NODE_RANK": str(rank),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": str(port),
        "PET_NPROC_PER_NODE": str(gpus or 1),
    }
