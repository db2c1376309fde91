"""What each node of an attempt is told of the others, where it has its nodes or pods to itself."""

from collections.abc import Sequence

from rota.dialect.options import PLAIN_STEP
from rota.engines.protocol import Launch
from rota.model.units import whole_cores
from rota.supervisor.pods import MASTER_PORT, STEPS_PORT
from rota.supervisor.rendezvous import rendezvous
from rota.supervisor.spool import Node


def on_each_node(launch: Launch, command: list[str]) -> list[str]:
    """Wrap a plain command so that it starts on every node. A Slurm script starts its own steps."""
    if (count := len(launch.shares)) == 1 or launch.request.sizing or not command:
        return command
    layout = [f"--nodes={count}", f"--ntasks={count}", "--overlap", "--kill-on-bad-exit"]
    return ["srun", *([] if launch.request.is_slurm_job else [PLAIN_STEP]), *layout, "--", *command]


def gang_variables(launch: Launch, rank: int, master: str, cards: int) -> dict[str, str]:
    share, nodes = launch.shares[rank], [each.node for each in launch.shares]
    variables = rendezvous(nodes, MASTER_PORT, len(share.slots), rank, master, plain=not launch.request.is_slurm_job)
    if cards:  # it has only its own, and srun divides them by this
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(cards)))
    return variables | {"ROTA_SLOTS": ",".join(share.slots)}


def gang_nodes(launch: Launch, addresses: Sequence[str]) -> list[Node]:
    return [
        Node(
            share.node,
            whole_cores(share.millicpus),
            list(range(len(share.slots))),
            (address, STEPS_PORT) if len(addresses) > 1 else None,
        )
        for share, address in zip(launch.shares, addresses, strict=True)
    ]
