"""One attempt as one Slurm job: submitted, watched, stopped or fenced, and its files fetched.

Its stage is not stored apart. It follows from its record, so a later server goes on from the same place:

    stage    its record has       what happens                             a stop
    new      none of the below    it waits in line, then spool and sbatch  ends it at once
    offered  offered              Slurm is asked, then sbatch is retried   ends the retries
    queued   job                  nothing, until there is news             takes the claim, then scancel
    running  report.started_at    its status is read when there is news    goes to its inbox, or else scancel
    over     report.outcome       it waits to be released                  does nothing

Between the last two, Slurm is asked why the job ended unless its status is conclusive, a silent supervisor is fenced,
a stage-out that was cut short is resumed, and the job's files are fetched.

After a power cut, Slurm lists dead jobs as running for a quarter of an hour. So when a supervisor's heartbeat stops,
its node is examined, and if the supervisor is surely dead its job is cancelled and counts as lost.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from rota.engines import spools
from rota.engines.base import retry
from rota.engines.exec_client import Bridges
from rota.engines.protocol import Input, Launch, Message, Notice, Rejected, TimeLimit, Unreachable
from rota.engines.remote import mirrors, tunnel
from rota.engines.slurm import records
from rota.engines.slurm.account_session import AccountSession
from rota.engines.slurm.buckets import keep_plan, resume_upload
from rota.engines.slurm.cluster import SLURM_OUTPUT, Listing, SlurmCommands
from rota.engines.slurm.options import time_limit
from rota.engines.slurm.outcomes import how_it_ended, is_conclusive, note_on, verdict
from rota.engines.slurm.refusals import AtLimit
from rota.engines.slurm.spools import read_allocation, write_spool
from rota.engines.slurm.storage import bring_log, bring_outputs
from rota.engines.slurm.wrappers import WATCH_EVERY
from rota.model.errors import BadInput
from rota.model.runs import Cause, Outcome
from rota.node.remote.slurm import CLAIM
from rota.node.remote.supervisor import FENCE, INBOX
from rota.node.spool import Spool, Status
from rota.slurm_syntax import hostlists

T = TypeVar("T")

_FORGOTTEN = Listing(0, "")
_REQUEST_TIMEOUT = 10  # a supervisor looks every second
_FENCE_TIMEOUT = 60  # past the grace period
# How many early polls a new job gets for its reason to show, and a failed one for Slurm to say why.
_POLLS_FOR_A_REASON, _POLLS_FOR_A_CAUSE = 2, 10
_MISSED_BEATS = 3  # before a supervisor's node is examined
_LONGEST_WAIT = 4  # between two examinations, as a multiple of that


class Job:
    def __init__(self, session: AccountSession, record: records.Record, copy: Spool) -> None:
        self._session, self.record, self.attempt = session, record, record.report.attempt
        self.mirror = mirrors.Mirror(copy, record.attached)
        self._status, self._last_beat = Status(), 0.0
        self._silent_since, self._examined = time.monotonic(), 0  # how often its node was, since its last heartbeat
        self._listing: Listing | None = None
        self._changed = asyncio.Event()
        self._early_polls = 0  # how many more polls are to come early for this job
        self._error = ""
        self._exec_address: tunnel.ExecAddress | None = None
        self._stopping = False
        self.unwanted = record.dead  # its Slurm job is to be cancelled

    def begin(self, launch: Launch | None = None, options: Sequence[str] = ()) -> None:
        """Start the task that drives the job. There is no launch for one that an earlier server began."""
        self._launch, self._options = launch, options
        self.task = asyncio.create_task(self._run())

    @property
    def outcome(self) -> Outcome | None:
        return self.record.report.outcome

    def stop(self) -> None:
        if not (self.record.offered or self.outcome):
            self.task.cancel()
            self.report(outcome=Outcome(Cause.STOPPED, time.time()))
        elif not self._stopping:
            self._stopping = True
            self.wake()

    def wake(self) -> None:
        """Have the job read its spool again."""
        self._changed.set()

    def listed(self, listing: Listing | None) -> None:
        """Take the job's line from a poll that began after it was submitted. None means that Slurm has forgotten it."""
        self._listing, self._early_polls = listing or _FORGOTTEN, max(self._early_polls - 1, 0)
        if self._early_polls:
            self._session.poll_soon()
        if listing and listing.state != "RUNNING":
            self._silent_since = time.monotonic()
        if not listing or listing.state != "PENDING":
            self.wake()
        self.report()

    def report(self, **changes: object) -> None:
        """Apply changes to the attempt's report, bring its note up to date, and publish it if it differs."""
        if self.outcome:
            return
        listing, started = self._listing, self.record.report.started_at
        estimate = listing.start if listing and listing.state == "PENDING" and not started else None
        note = note_on(self.record.job, listing, self._status, self._session.error or self._error)
        report = replace(self.record.report, note=note, estimated_start=estimate, job=self.record.job)
        report = replace(report, **changes)  # type: ignore[arg-type]
        if report != self.record.report:
            self.record.report = report
            if changes:
                self._save()
            self._session.publish(report)

    async def send(self, message: Message) -> None:
        cluster = await self._session.cluster()
        posted = await mirrors.post(cluster.connection, cluster.spool(self.attempt), spools.request_for(message))
        if isinstance(message, TimeLimit):
            seconds = message.seconds and time_limit(message.seconds, bool(self._status.unsent_in))
            if words := await cluster.retime(self.record.job or 0, seconds):
                await self.send(Notice(f"Slurm keeps the time limit that it had: {words}."))
        # The sender of input must wait until the work can take more.
        while (
            isinstance(message, Input)
            and not self.outcome
            and not await mirrors.is_taken(cluster.connection, posted, 1)
        ):
            pass

    async def enter(self, bridges: Bridges) -> socket.socket:
        cluster = await self._session.cluster()
        self._exec_address = self._exec_address or await tunnel.find_exec_address(
            cluster.connection, cluster.spool(self.attempt)
        )
        return await tunnel.open_tunnel(cluster.connection, self._exec_address, bridges)

    async def pull_log(self) -> None:
        if self.record.report.started_at and not self.outcome:
            cluster = await self._session.cluster()
            try:
                await self.mirror.pull_log(cluster.connection, cluster.spool(self.attempt))
            except OSError as error:
                raise Unreachable(f"its log could not be saved on the server: {error.strerror}") from error

    async def pull_metrics(self) -> None:
        if self.record.report.started_at and not self.outcome:
            cluster = await self._session.cluster()
            await self.mirror.pull_metrics(cluster.connection, cluster.spool(self.attempt))

    async def _run(self) -> None:
        if self.outcome:
            return
        try:
            if not self.record.job:
                await self._submit_in_turn()
            if not (self._over or self.record.report.started_at):
                await self._changed.wait()  # so a waiting job costs the cluster nothing
            outcome = await self._retry(self._wait_for_outcome)
        except Rejected as refusal:
            outcome = Outcome(Cause.LAUNCH_FAILED, time.time(), detail=str(refusal))
        if self._status.unsent_in:
            outcome = await self._retry(lambda cluster: self._resume_upload(cluster, outcome))
        if self.record.report.started_at:
            remark = await self._retry(lambda cluster: bring_log(cluster, self.mirror, self.attempt))
            if self.record.parcel:
                outcome = await self._retry(lambda cluster: self._bring_outputs(cluster, outcome))
            outcome = replace(outcome, remark=f"{outcome.remark} {remark}".strip())
        self.report(outcome=outcome, finishing=None, note="")

    async def _retry(self, step: Callable[[SlurmCommands], Awaitable[T]]) -> T:
        """Run a step on the cluster until it succeeds, and show each failure in the attempt's note."""

        async def once() -> T:
            return await step(await self._session.cluster())

        return await retry(once, 1, (Unreachable, OSError), lambda error: self._set_error(str(error)))

    def _set_error(self, error: str) -> None:
        self._error = error
        self.report()

    async def _submit_in_turn(self) -> None:
        """Submit the job in its turn.

        It keeps its place in line only through errors that those behind it would meet too.
        """
        while await self._needs_submit():
            async with self._session.submit_lock(self._options):
                while await self._try_submit() and await self._needs_submit():
                    pass
        self._set_error("")

    async def _needs_submit(self) -> bool:
        """Return whether sbatch must still be called. After a call that gave no id, look for the job first."""
        if self.record.offered and not self.record.job:
            # Slurm may have it. Should that show only after this look, the claim still lets just one job run.
            await asyncio.sleep(self._session.settings.poll / 3)
            await self._retry(lambda _: self._session.poll())
            await self._retry(self._read_status)
        return bool(self._launch) and not (self.record.job or self._stopping)

    async def _try_submit(self) -> bool:
        """Try to submit the job. Return True if that failed in a way that any other job would have too."""
        try:
            await self._submit(await self._session.cluster())
        except (Unreachable, OSError) as error:
            shared = isinstance(error, AtLimit) or bool(self._session.error) or not self._session.login.connected
            self._set_error(str(error))
            await asyncio.sleep(1)
            return shared
        return False

    async def _submit(self, cluster: SlurmCommands) -> None:
        record = self.record
        if record.job or self._stopping or not self._launch:
            return
        if not record.offered:
            keep_plan(cluster, self._launch, self.mirror.copy)
            await write_spool(cluster, self._launch, self._session.settings)
        record.offered = True
        await asyncio.to_thread(records.save_durably, self.mirror.copy, record.encode())
        self._save()
        self.adopt(await cluster.submit(cluster.spool(self.attempt), self._options))
        self._launch, self._early_polls = None, _POLLS_FOR_A_REASON
        self._session.poll_soon(after=self._session.settings.least_gap)

    def adopt(self, job: int) -> None:
        """Record the id of the attempt's Slurm job."""
        if job != self.record.job:
            self.record.job, self._listing = job, None
            self._save()
            self.report()

    @property
    def _over(self) -> bool:
        """Whether the job is over as far as Slurm knows."""
        return not self.record.job or self._listing is _FORGOTTEN or bool(self._listing and self._listing.ended)

    async def _wait_for_outcome(self, cluster: SlurmCommands) -> Outcome:
        told_to_stop = asked_why = False
        while True:
            over = self._over  # before the status is read, so that none is missed
            self._changed.clear()
            await self._read_status(cluster)
            self._set_error("")
            slurm_is_silent = asked_why and not self._early_polls
            if is_conclusive(self._status) or slurm_is_silent or (over and self._over):
                break
            if self._status.cause and not asked_why:
                asked_why, self._early_polls = True, _POLLS_FOR_A_CAUSE
                self._session.poll_soon()
            elif self._stopping and not (told_to_stop or self._status.cause):
                told_to_stop = True
                if not await self._send_request(cluster, {"op": "stop"}):
                    self._cancel()
            elif await self._is_found_dead(cluster):
                self.record.dead = True
                self._save()
                self._cancel()
            await self._changed.wait()
            cluster = await self._session.cluster()
        if not (self._status.cause or self.record.dead):
            await self._fence(cluster)
        outcome = await self._decide_outcome(cluster)
        if (outcome.cause is Cause.LOST or not self._status.cause) and self.record.report.started_at:
            await cluster.remove([cluster.spool(self.attempt).file(INBOX)])  # which ends any step that is left
            await asyncio.sleep(WATCH_EVERY + 1)
        return outcome

    def _cancel(self) -> None:
        self.unwanted, self._early_polls = True, _POLLS_FOR_A_CAUSE
        self._session.poll_soon()

    async def _is_found_dead(self, cluster: SlurmCommands) -> bool:
        """Examine the node of a supervisor that has been silent for a while. Later waits are longer."""
        patience = _MISSED_BEATS * self._session.settings.heartbeat * min(self._examined + 1, _LONGEST_WAIT)
        if self.unwanted or self._status.cause or time.monotonic() - self._silent_since < patience:
            return False
        self._silent_since, self._examined = time.monotonic(), self._examined + 1
        return await cluster.has_lost_supervisor(self.record.job or 0, self._status.pid)

    async def _send_request(self, cluster: SlurmCommands, request: object) -> bool:
        """Post a request, and return whether a supervisor took it. If none has started, this ensures that none will."""
        spool, connection = cluster.spool(self.attempt), cluster.connection
        if not self.record.report.started_at and await connection.call(bool, "claim", path=spool.file(CLAIM)):
            return False
        return await mirrors.is_taken(connection, await mirrors.post(connection, spool, request), _REQUEST_TIMEOUT)

    async def _fence(self, cluster: SlurmCommands) -> None:
        """Tell a silent supervisor to end its work, and wait until it has.

        A node that Slurm has lost may still be running. One that is cut off finds the request when it is back.
        """
        if (self.unwanted and not self.record.report.started_at) or not await self._send_request(cluster, FENCE):
            return
        deadline = time.monotonic() + self.record.grace + _FENCE_TIMEOUT
        while not self._status.cause and time.monotonic() < deadline:
            await asyncio.sleep(0.25)
            await self._read_status(cluster)

    async def _decide_outcome(self, cluster: SlurmCommands) -> Outcome:
        record, listing = self.record, self._listing if self._listing and self._listing.ended else None
        own = spools.report_of(self.attempt, self._status).outcome
        if own and is_conclusive(self._status):
            outcome = own
        elif not record.job:
            detail = "" if self._stopping else "The server restarted before Slurm had it."
            outcome = Outcome(Cause.STOPPED if self._stopping else Cause.REQUEUED, time.time(), detail=detail)
        else:
            said = await cluster.connection.read(cluster.spool(self.attempt).file(SLURM_OUTPUT), -4096, 4096)
            output, started = said.data.decode(errors="replace") if said else "", bool(record.report.started_at)
            state, at = how_it_ended(listing, self._last_beat or record.report.started_at, record.dead and not own)
            outcome = verdict(own, started, state, output, at or time.time(), record.requeue)
        return replace(outcome, at=_between(record.report.started_at or record.made_at, outcome.at))

    async def _resume_upload(self, cluster: SlurmCommands, outcome: Outcome) -> Outcome:
        """Finish the stage-out from the login node. A job that had ended by itself then keeps its own result."""
        ending = self.record.report.finishing or outcome

        def on_progress(note: str) -> None:
            self._status = replace(self._status, sending=note)
            self.report(finishing=ending)

        if await resume_upload(cluster, cluster.spool(self.attempt), self.mirror.copy, on_progress):
            return replace(ending, drained=True)
        kept = f"What it had yet to send to its buckets is in {self._status.unsent_in} on the cluster."
        return replace(outcome, remark=kept)

    async def _bring_outputs(self, cluster: SlurmCommands, outcome: Outcome) -> Outcome:
        outcome = await bring_outputs(cluster, self.mirror, self.attempt, outcome, self._session.home)
        if outcome.outputs_safe and (outcome.cause, outcome.exit_code, self._stopping) == (Cause.EXITED, 0, False):
            await cluster.remove([cluster.run_folder(self.attempt.run)])  # no attempt will follow
        return outcome

    async def _read_status(self, cluster: SlurmCommands) -> None:
        if self._status.cause or not (
            found := await mirrors.read_status(cluster.connection, cluster.spool(self.attempt))
        ):
            return
        if found[1] != self._last_beat:
            self._silent_since, self._examined = time.monotonic(), 0
        (self._status, self._last_beat), report = found, self.record.report
        if self._status.job:
            self.adopt(self._status.job)
        started_at = report.started_at or _between(self.record.made_at, self._status.started_at or 0)
        shares = report.shares or self._session.place(
            self._nodes(), self.record.shape, await read_allocation(cluster, self.attempt)
        )
        if (started_at, shares) != (report.started_at, report.shares):
            self._early_polls = 0
            self.report(started_at=started_at, shares=shares, estimated_start=None)
        own = spools.report_of(self.attempt, self._status)
        if own.finishing and not report.finishing:
            self.report(finishing=replace(own.finishing, at=_between(started_at, own.finishing.at)))
        elif not (own.outcome or own.finishing):
            self.report(mode=own.mode, counters=own.counters, oom_kills=own.oom_kills)

    def _nodes(self) -> list[str]:
        with suppress(BadInput):
            if len(nodes := hostlists.expand(self._status.nodes)) >= self.record.shape.nodes:
                return nodes
        return []

    def _save(self) -> None:
        """Save the record if the disk allows.

        All but `offered` can be learnt again from the cluster, so a full disk need not stop reports.
        """
        with suppress(OSError):
            records.save(self.mirror.copy, self.record.encode())


def _between(earliest: float, moment: float) -> float:
    """Clamp a time to between `earliest` and now, since a node's clock may be wrong."""
    return max(earliest, min(moment, time.time()))
