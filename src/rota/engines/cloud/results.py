"""Brings an attempt's results home from its first machine."""

import asyncio
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rota.engines.artifacts import keep_artifacts
from rota.engines.cloud.machines import REMOTE
from rota.engines.cloud.records import Record
from rota.engines.cloud.spools import SHIPPED
from rota.engines.links import Link
from rota.engines.mirrors import Mirror
from rota.engines.parcels import deliver
from rota.model.runs import AttemptId, Cause, Outcome
from rota.supervisor.parcels import OUTPUTS
from rota.supervisor.pods.artifacts import ARCHIVE, LEFT_OUT
from rota.supervisor.spool import Spool


async def bring_home(
    home: Path, attempt: AttemptId, record: Record, link: Link, mirror: Mirror, outcome: Outcome
) -> tuple[Outcome, bool]:
    """With whether they are all safe. It may be called again after it raises Unreachable."""
    try:
        await mirror.pull_log(link, REMOTE)
        await mirror.pull_metrics(link, REMOTE)
        archive, *_ = [await mirror.fetch(link, REMOTE, name) for name in (OUTPUTS, ARCHIVE, LEFT_OUT)]
    except OSError as error:
        return replace(outcome, remark=f"Its results could not be brought back: {error.strerror}."), False
    safe = True
    if record.shipped and outcome.cause is not Cause.LAUNCH_FAILED:
        outcome = await deliver(home, attempt, archive, outcome, f"{SHIPPED} on its machine")
        safe = outcome.outputs_safe
    if lack := await asyncio.to_thread(keep_artifacts, home, attempt.run, record.uid, mirror.copy):
        return remarked(outcome, f"Not all of its artifacts came back: {lack}."), False
    return outcome, safe


async def bring_artifacts(home: Path, attempt: AttemptId, record: Record, link: Link) -> str:
    """Add the outputs folder of a machine other than the first to the run's. Return why, if not all of it came."""
    try:
        with TemporaryDirectory(dir=home / "pools", prefix=".artifacts-") as folder:
            mirror = Mirror(Spool(folder), attached=False)
            for name in (ARCHIVE, LEFT_OUT):
                await mirror.fetch(link, REMOTE, name)
            return await asyncio.to_thread(keep_artifacts, home, attempt.run, record.uid, mirror.copy)
    except OSError as error:
        return str(error.strerror)


def failed_for_its_results(outcome: Outcome) -> Outcome:
    """Make a job that exited with 0 fail, with its remark as the reason, since its results did not all arrive."""
    if outcome.unsent or (outcome.cause is Cause.EXITED and not outcome.exit_code):
        return replace(outcome, unsent=f"{outcome.unsent} {outcome.remark.replace(outcome.unsent, '')}".strip())
    return outcome


def remarked(outcome: Outcome, remark: str) -> Outcome:
    return replace(outcome, remark=f"{outcome.remark} {remark}".strip())
