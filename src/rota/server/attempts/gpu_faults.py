"""Keeps GPU runs off a node on which a supervisor found no usable GPU, so that the node cannot fail a whole queue.

The first run to find that fails, and the node's GPUs are closed. After a pause they open, and the next run tests them.
If they are still broken, that run is requeued, and the pause doubles. None of this is stored: a new server finds it out
again.

On another machine, a job's own image or variables can cause such a finding, and the job could write one itself. So
there the GPUs are closed only to that job's owner, until a second person's run finds the same.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import replace

from rota.engines.protocol import Launch, Postponed, Report
from rota.model.checks import Check, Health
from rota.model.pools import DEFAULT_POOL
from rota.model.requests import Attachment
from rota.model.runs import Attempt, Cause, Ending, Outcome, Run
from rota.model.states import State
from rota.node.supervisor.gpu_check import cause_in
from rota.server.core.pool_state import ALL_MACHINES, GpuFault, PoolState
from rota.server.pools.registry import Pools

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 60, 6 * 3600
_LATEST = 300  # seconds after its start. A job that could write its own status must not be free for longer.


class GpuFaults:
    def __init__(self, pools: Pools) -> None:
        self._pools = pools

    def settle(self, run: Run, attempt: Attempt, outcome: Outcome) -> Attempt:
        """Return an attempt that found no GPU as uncharged, and as requeued if its node was known to be broken."""
        started_at = run.attempts[-1].started_at
        if outcome.cause is not Cause.LAUNCH_FAILED or (started_at and time.time() - started_at > _LATEST):
            return attempt
        state, attempt = self._pools[run.grant.pool], replace(attempt, rate=0, waived_rate=attempt.rate)
        if (node := _broken_node(state, attempt, outcome)) is None:
            return attempt
        known = state.gpu_faults.get(node)
        is_confirmed = state.pool.name == DEFAULT_POOL or (known is not None and known.only_for != run.user)
        only_for = None if is_confirmed else run.user
        is_repeat = known is not None and known.only_for == only_for
        if not (known and known.closed and is_repeat):
            pause = min(2 * known.pause, _LONGEST_PAUSE) if known and is_repeat else _FIRST_PAUSE
            cause = cause_in(outcome.detail)[:300]
            self._close(state, node, GpuFault(f"run {run.id} found that {cause}", time.time(), pause, only_for))
        can_repeat = run.request.requeue or run.grant.shape.nodes == 1  # on another node, it may have begun
        if known and can_repeat and not attempt.stop and run.request.attachment is Attachment.NONE:
            return replace(attempt, stop=Ending(State.PENDING, outcome.detail))
        return attempt

    def _close(self, state: PoolState, node: str, fault: GpuFault) -> None:
        def reopen() -> None:
            if state.gpu_faults.get(node) is fault:
                self._pools.set_gpu_fault(state, node, replace(fault, closed=False))

        where, whom = f"{state.pool.name}/{node}", fault.only_for or "everyone"
        log.warning("The GPUs of %s are closed to %s for %d s: %s", where, whom, fault.pause, fault.reason)
        self._pools.set_gpu_fault(state, node, fault)
        asyncio.get_running_loop().call_later(fault.pause, reopen)

    def hear(self, run: Run, attempt: Attempt, report: Report) -> None:
        """Forget the faults of the nodes on which a later attempt has got past its check."""
        state = self._pools[run.grant.pool]
        passed = report.counters or (report.outcome and report.outcome.cause is Cause.EXITED)
        if state.gpu_faults and passed and run.grant.shape.gpus.count:
            for node in (ALL_MACHINES, *(share.node for share in attempt.shares)):
                if (fault := state.gpu_faults.get(node)) and attempt.admitted_at > fault.at:
                    self._pools.set_gpu_fault(state, node, None)

    def steer(self, run: Run, launch: Launch) -> Launch:
        """Return the launch less the closed nodes, for an engine that chooses nodes itself.

        Raises Postponed if that leaves too few in the run's partition, since the engine would refuse it.
        """
        state = self._pools[run.grant.pool]
        closed = state.closed_gpus() | state.closed_gpus(run.user)
        if launch.shares or not (run.grant.shape.gpus.count and closed):
            return launch
        shape = run.grant.shape
        suitable = [node.name for node in state.nodes_for(run.request.pool) if node.could_hold(shape)]
        if (broken := [name for name in suitable if name in closed]) and len(suitable) - len(broken) < shape.nodes:
            raise Postponed(f"the GPU driver on {broken[0]} is failing: {closed[broken[0]]}")
        return replace(launch, request=replace(launch.request, avoid_nodes=(*launch.request.avoid_nodes, *closed)))

    def checks(self) -> Iterator[Check]:
        for state in self._pools:
            for node, fault in state.gpu_faults.items():
                if node == ALL_MACHINES:
                    where, hint = "its machines", f"Fix that with `rota pool set {state.pool.name} machine-image=...`."
                else:
                    where, hint = node, f"Fix that, and run `rota node resume {state.pool.name}/{node}`."
                detail = f"The GPUs of {where} cannot be used: {fault.reason}."
                if fault.only_for:
                    detail += f" Only {fault.only_for}'s runs have met that, so other people's may still go there."
                yield Check(f"Pool {state.pool.name}", Health.ERROR, detail, hint)


def _broken_node(state: PoolState, attempt: Attempt, outcome: Outcome) -> str | None:
    """Return the node that an outcome blames, provided that the attempt could have been on it."""
    if not outcome.broken_node:
        return None
    if state.engine.abilities.rents:
        return ALL_MACHINES  # the next would have the same image
    names = [share.node for share in attempt.shares] or [node.name for node in state.inventory.nodes]
    return outcome.broken_node if outcome.broken_node in names else None
