"""Streams a run's output and input, and cancels a foreground run whose client has gone."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from rota.engines.protocol import Chunk, Message
from rota.model.errors import NotFound, Refused
from rota.model.people import Principal
from rota.model.requests import Attachment, RunRef
from rota.model.runs import Run
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_owner
from rota.server.pools.registry import Pools, reaching
from rota.server.runs.arrays import Arrays
from rota.server.runs.stopping import cancel

_RESEND_STATUS_EVERY = 5  # a waiting run's reason changes without the run changing


class Streams:
    # How long a foreground run lasts with no client: at first or after a restart, and once it has had one.
    time_to_arrive = 15.0
    time_to_return = 2.0

    def __init__(self, live: LiveRuns, arrays: Arrays, pools: Pools) -> None:
        self._live, self._arrays, self._pools = live, arrays, pools
        self._clients: Counter[int] = Counter()
        self._deadlines: dict[int, asyncio.TimerHandle] = {}
        live.observe(self._on_change)

    def readable(self, principal: Principal, ref: RunRef, attempt: int | None = None) -> Run:
        """Return a run whose log the caller may read."""
        require_owner(principal, self._arrays.find(RunRef(ref.id)), "read")
        run = self._arrays.find(ref)
        if run.request.array:
            first = run.request.array.indices.first
            raise Refused(f"Run {run.id} is an array, and each task has its own log. Name one, as in {run.id}_{first}.")
        if attempt and attempt > len(run.attempts):
            raise NotFound(f"Run {run.label} has had no attempt {attempt}.")
        return run

    def logged(self, principal: Principal, ref: RunRef, attempt: int | None = None) -> Run:
        """Do as `readable` does, but refuse a job submitted directly to Slurm.

        Rota has no log of one, and the caller would take an empty log to mean that nothing was printed.
        """
        run = self.readable(principal, ref, attempt)
        if job := run.slurm_job:
            raise NotFound(
                f"Run {run.label} is Slurm's own job {job}, so Rota has no copy of its output.\n"
                f"That is in the job's --output file on the cluster, by default slurm-{job}.out where it was submitted."
            )
        return run

    async def output(
        self, run_id: int, offset: int = 0, follow: bool = False, only: int | None = None
    ) -> AsyncGenerator[Chunk | Run, None]:
        """Yield the logs of a run's attempts, end to end. With `follow`, also yield the run when its status changes."""
        done = only - 1 if only else 0
        while True:
            run = self._live[run_id]
            attempt = run.attempts[done] if done < len(run.attempts) else None
            if attempt and (attempt.started_at or attempt.outcome):
                if follow and not attempt.outcome:
                    yield run
                engine = self._pools.keeping_logs_of(run.grant.pool)
                with reaching(run.grant.pool):
                    async with aclosing(engine.output(attempt.id, offset, follow)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                    offset = max(offset - await engine.output_size(attempt.id), 0)
                done += 1
                if only:
                    return
            elif not follow:
                return
            else:
                yield run
                if run.state.ended:
                    return
                await self._wait_for_change(run)

    async def size(self, run: Run) -> int:
        """Return the number of bytes that `output` would yield."""
        engine = self._pools.keeping_logs_of(run.grant.pool)
        with reaching(run.grant.pool):
            if (live := run.attempt) and live.started_at:  # a cluster's log is fetched only when someone reads it
                async with aclosing(engine.output(live.id, await engine.output_size(live.id), False)) as chunks:
                    await anext(chunks, None)
            return sum([await engine.output_size(each.id) for each in run.attempts if each.started_at or each.outcome])

    async def attach(self, run: Run, offset: int) -> AsyncGenerator[Chunk | Run, None]:
        """Follow a run's output as its client, for as long as the caller iterates."""
        self._clients[run.id] += 1
        self._expect_client(run.id, None)
        try:
            async with aclosing(self.output(run.id, offset, follow=True)) as items:
                async for item in items:
                    yield item
        finally:
            self._clients -= Counter([run.id])
            if run.request.attachment is not Attachment.NONE and not self._clients[run.id]:
                self._expect_client(run.id, self.time_to_return)

    async def send(self, principal: Principal, ref: RunRef, message: Message) -> None:
        require_owner(principal, self._arrays.find(RunRef(ref.id)), "signal or write to")
        run = self._arrays.find(ref)
        running = [each for each in (run, *self._arrays.live_tasks(run)) if each.attempt and each.started_at]
        if not running:
            raise Refused(f"Run {run.label} is {run.state}, so it has no process.")
        with reaching(run.grant.pool):
            for each in running:
                await self._pools[run.grant.pool].engine.send(each.attempts[-1].id, message)

    async def _wait_for_change(self, seen: Run) -> None:
        if self._live.get(seen.id) is seen:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESEND_STATUS_EVERY):
                    await self._live.changed(seen.id)

    def _on_change(self, before: Run | None, run: Run) -> None:
        if not before and run.request.attachment is not Attachment.NONE:
            self._expect_client(run.id, self.time_to_arrive)

    def _expect_client(self, run_id: int, within: float | None) -> None:
        if deadline := self._deadlines.pop(run_id, None):
            deadline.cancel()
        if within:
            self._deadlines[run_id] = asyncio.get_running_loop().call_later(within, self._abandon, run_id)

    def _abandon(self, run_id: int) -> None:
        del self._deadlines[run_id]
        if run := self._live.get(run_id):
            cancel(self._live, self._arrays, run, "Its client went away. Use `rota submit` for work that should not.")
