"""Follows the job on an attempt's machines, and brings its results back to the server."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rota.engines import spools
from rota.engines.artifacts import keep_artifacts
from rota.engines.base import all_of, retry
from rota.engines.cloud.attempts import TAKEN, CloudAttempt, Record, ending
from rota.engines.cloud.machines import REMOTE, SHIPPED, Machine
from rota.engines.cloud.messages import Found
from rota.engines.protocol import Unreachable
from rota.engines.remote import mirrors
from rota.engines.remote.connection import HelperConnection
from rota.engines.remote.mirrors import Mirror
from rota.engines.uploads import deliver, undelivered
from rota.model.runs import AttemptId, Cause, Outcome
from rota.node.pods.artifacts import ARCHIVE, LEFT_OUT
from rota.node.remote.cloud import HALTED
from rota.node.spool import Spool
from rota.node.supervisor.uploads import OUTPUTS

_STOP = {"op": "stop"}
_RETRY, _LOOK_EVERY = 2.0, 15


async def watch(attempt: CloudAttempt) -> Outcome:
    """Start the job and follow it, until its results are on the server or out of reach for good."""
    while True:
        try:
            await attempt.head.begin()
            while not await attempt.head.is_done():
                await _catch_up(attempt)
                await attempt.head.news(_LOOK_EVERY)
            return await collect(attempt)
        except Unreachable as error:
            if attempt.gone:
                return ending(Cause.LOST, TAKEN)
            attempt.set_note(f"Its machine does not answer: {error}.")
        await asyncio.sleep(_RETRY)


async def pass_on_stop(attempt: CloudAttempt) -> Outcome:
    """Wait for the attempt to be stopped, and tell its supervisor. It never returns."""
    await attempt.stopping.wait()
    await retry(lambda: attempt.head.post(_STOP), _RETRY)
    return await asyncio.Future()


async def collect(attempt: CloudAttempt) -> Outcome:
    """Collect the results of a job that is done, and return its outcome.

    It may be called again, and records whether anything is left on the machines.
    """
    await _catch_up(attempt)
    await _record_end_time(attempt)
    own = spools.report_of(attempt.id, attempt.status).outcome or ending(Cause.LOST, "It left no status.")
    own = replace(own, detail=own.detail[:1000].encode(errors="replace").decode())
    attempt.set_note("Its results are being brought back.")
    record, connection, others = attempt.record, await attempt.head.connection(), attempt.machines[1:]
    others = [each for each in others if each.connected or not attempt.gone]
    drained = await all_of(*(_finish(each) for each in others))
    # One at a time and the first machine last, so that its file is kept where several have one of the same name.
    lacks = [
        await bring_artifacts(attempt.context.home, attempt.id, record, await each.connection()) for each in others
    ]
    outcome, safe = await bring_results(attempt.context.home, attempt.id, record, connection, attempt.mirror, own)
    if lack := next(filter(None, lacks), ""):
        outcome, safe = with_remark(outcome, f"Not all of its other machines' artifacts came back: {lack}."), False
    if len(others) < len(attempt.machines) - 1 and outcome.cause is Cause.EXITED and not outcome.exit_code:
        outcome = failed_for_its_results(with_remark(outcome, "The cloud took one of its machines, with its outputs."))
    if record.shipped and others:
        outcome = with_remark(outcome, "Of its folder, only the first machine's copy came back.")
    if record.drains and not (own.drained and all(drained)):
        outcome, safe = replace(outcome, unsent="Its writes did not all reach its buckets."), False
    outcome = await blame_a_lost_peer(attempt, outcome)
    attempt.save(keep=not safe)
    return outcome


async def bring_results(
    home: Path, attempt: AttemptId, record: Record, connection: HelperConnection, mirror: Mirror, outcome: Outcome
) -> tuple[Outcome, bool]:
    """Fetch the first machine's log, outputs and artifacts.

    Return the outcome, and whether they are all safe. It may be called again after it raises Unreachable.
    """
    try:
        await mirror.pull_log(connection, REMOTE)
        await mirror.pull_metrics(connection, REMOTE)
        archive, *_ = [await mirror.fetch(connection, REMOTE, name) for name in (OUTPUTS, ARCHIVE, LEFT_OUT)]
    except OSError as error:
        return replace(outcome, remark=f"Its results could not be brought back: {error.strerror}."), False
    safe = True
    if record.shipped and outcome.cause is not Cause.LAUNCH_FAILED:
        outcome = await deliver(home, attempt, archive, outcome, f"{SHIPPED} on its machine")
        safe = outcome.outputs_safe
    if lack := await asyncio.to_thread(keep_artifacts, home, attempt.run, record.uid, mirror.copy):
        return with_remark(outcome, f"Not all of its artifacts came back: {lack}."), False
    return outcome, safe


async def bring_artifacts(home: Path, attempt: AttemptId, record: Record, connection: HelperConnection) -> str:
    """Add the outputs folder of a machine other than the first to the run's. Return why, if not all of it came."""
    try:
        with TemporaryDirectory(dir=home / "pools", prefix=".artifacts-") as folder:
            mirror = Mirror(Spool(folder), attached=False)
            for name in (ARCHIVE, LEFT_OUT):
                await mirror.fetch(connection, REMOTE, name)
            return await asyncio.to_thread(keep_artifacts, home, attempt.run, record.uid, mirror.copy)
    except OSError as error:
        return str(error.strerror)


def failed_for_its_results(outcome: Outcome) -> Outcome:
    """Make a job that exited with 0 fail, with its remark as the reason, since its results did not all arrive."""
    return undelivered(outcome, outcome.remark)


def with_remark(outcome: Outcome, remark: str) -> Outcome:
    return replace(outcome, remark=f"{outcome.remark} {remark}".strip())


async def blame_a_lost_peer(attempt: CloudAttempt, outcome: Outcome) -> Outcome:
    """Turn a failure into a loss if the cloud has taken one of the job's machines.

    A job may fail before the loss is noticed. Call this before the teardown, after which every machine looks lost.
    """
    order, place = attempt.record.order, attempt.record.place
    if place and order.count > 1 and outcome.cause is Cause.EXITED and outcome.exit_code:
        with suppress(Unreachable):
            found = await attempt.context.skypilot.call(list[Found], "machines", regions=[place.region])
            if sum(each.running and each.attempt == order.attempt for each in found) < order.count:
                return replace(outcome, cause=Cause.LOST, detail=TAKEN)
    return outcome


async def _catch_up(attempt: CloudAttempt) -> None:
    """Read the status, and copy what the log has gained, since a spot machine can go at any moment."""
    if found := await mirrors.read_status(connection := await attempt.head.connection(), REMOTE):
        attempt.status = found[0]
        if not attempt.record.started_at:
            attempt.save(started_at=attempt.record.clamped(attempt.status.started_at or 0))
    with suppress(OSError):  # it is tried again at the end
        await attempt.mirror.pull_log(connection, REMOTE)
    await attempt.mirror.pull_metrics(connection, REMOTE)
    attempt.set_note("")


async def _record_end_time(attempt: CloudAttempt) -> None:
    """Record until when the machines ran.

    One that was switched off from outside has no note of when, but ran as long as its job did.
    """
    if not (record := attempt.record).halted_at:
        attempt.save(heard_at=time.time())
        return
    noted = await (await attempt.head.connection()).read(HALTED, most=0)
    said = noted.changed_at if noted else attempt.status.ended_at or 0
    attempt.save(halted_at=max(min(said, record.leased_until), record.halted_at))


async def _finish(other: Machine) -> bool:
    """End the work on a machine other than the first. Return False if some of its writes did not reach its buckets."""
    await other.post(_STOP)
    await other.begin()
    while not await other.is_done():
        await other.news(_LOOK_EVERY)
    found = await mirrors.read_status(await other.connection(), REMOTE)
    return not (found and found[0].unsent_in)
