"""Brings an ended attempt's files home. What the server's disk cannot hold stays on the cluster."""

from pathlib import Path

from rota.engines.mirrors import Mirror
from rota.engines.parcels import deliver, left_behind
from rota.engines.slurm.cluster import Cluster
from rota.engines.slurm.spools import shipped_folder
from rota.model.runs import AttemptId, Outcome
from rota.supervisor.parcels import OUTPUTS


async def bring_log(cluster: Cluster, mirror: Mirror, attempt: AttemptId) -> str:
    """With its metrics. Gives a remark if it cannot."""
    await mirror.pull_metrics(cluster.link, cluster.spool(attempt))
    try:
        await mirror.pull_log(cluster.link, cluster.spool(attempt))
    except OSError as error:
        path = await cluster.keep_log(attempt)
        return f"Its log could not all be brought back: {error.strerror}. It is at {path} on the cluster."
    return ""


async def bring_outputs(cluster: Cluster, mirror: Mirror, attempt: AttemptId, outcome: Outcome, home: Path) -> Outcome:
    """Those of a shipped folder."""
    where = f"{shipped_folder(cluster, attempt.run)} on the cluster"
    try:
        archive = await mirror.fetch(cluster.link, cluster.spool(attempt), OUTPUTS)
    except OSError as error:
        return left_behind(outcome, error, where)
    return await deliver(home, attempt, archive, outcome, where)
