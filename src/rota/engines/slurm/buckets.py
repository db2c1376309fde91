"""An attempt's buckets on a cluster, and how the login node resumes a stage-out that the job could not finish."""

import asyncio
from collections.abc import Callable

from rota.engines.protocol import Launch
from rota.engines.remote.connection import last_words
from rota.engines.slurm.cluster import SlurmCommands
from rota.engines.spec import bucket_plan
from rota.node.buckets import resume
from rota.node.buckets.plans import PLAN, BucketPlan
from rota.node.channel import encode
from rota.node.spool import Spool

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15
_RESUME = """
import sys
sys.path.insert(0, sys.argv[1])
from rota.node.buckets import resume
resume.main(sys.argv[2])
"""


def plan_for(cluster: SlurmCommands, launch: Launch) -> BucketPlan:
    top, spread = cluster.surroundings.folder, launch.grant.shape.nodes > 1  # a mount is one node's
    return bucket_plan(launch, f"{top}/buckets/{launch.attempt}", [f"{top}/bin/rclone", "rclone"], spread=spread)


def keep_plan(cluster: SlurmCommands, launch: Launch, copy: Spool) -> None:
    """Keep the bucket plan on the server until the attempt is released. On the cluster, the job could read its keys."""
    if launch.buckets and (plan := plan_for(cluster, launch)).writes:
        copy.write(PLAN, encode(plan))


async def resume_upload(cluster: SlurmCommands, spool: Spool, copy: Spool, on_progress: Callable[[str], None]) -> bool:
    """Finish the stage-out from the login node.

    Return True once the stores have everything, or False if that node cannot send it.
    """
    if not (plan := await asyncio.to_thread(BucketPlan.read, copy)):
        return False
    pause = _FIRST_PAUSE
    while True:
        ran = await cluster.python("-ISc", _RESUME, str(cluster.zipapp), spool.path, stdin=encode(plan).decode())
        if ran.status in (resume.STAGED_OUT, resume.NO_RCLONE):
            return ran.status == resume.STAGED_OUT
        kept = f"They are being sent from {plan.folder} by the cluster's login node"
        on_progress(f"{last_words(ran.stdout or ran.stderr) or kept}.")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)
