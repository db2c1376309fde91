"""Turns runs into the shapes of `rota.wire.runs`, for the API and the console."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter

from rota.model.errors import Unavailable
from rota.model.requests import Attachment, Redirects, Request, Tasks
from rota.model.runs import ATTEMPTS_A_PAGE, Attempt, Run, Step
from rota.model.states import Awaited, State
from rota.model.units import CORE
from rota.server.attempts.gpu_use import GpuUseTracker
from rota.server.features.reservations.idle_reaper import IdleReaper
from rota.server.features.uploads.service import Uploads
from rota.server.http.context import Context
from rota.server.http.replies import cores, money, number, optional_timestamp, timestamp
from rota.server.quotas.credits import cost_so_far
from rota.server.runs.explanations import Explanations
from rota.server.runs.search import Browsing
from rota.wire.runs import (
    AttemptView,
    PendingGroupView,
    RedirectsView,
    RunView,
    SlurmView,
    StepView,
    TasksView,
    UploadView,
)

# What waiting runs must have in common to form a pending group. `squeue` prints these once for the group.
_GROUP_KEY = attrgetter(
    "user",
    "grant.pool",
    "grant.team",
    "grant.time",
    "grant.shape.nodes",
    "grant.shape.millicpus",
    "grant.shape.memory",
    "grant.shape.gpus.count",
    "grant.shape.gpus.model",
    "request.account",
    "request.qos",
    "request.sizing",
)


def run_view(call: Context, run: Run) -> RunView:
    """Return a run as the caller may see it."""
    request, shape, latest = run.request, run.grant.shape, run.latest
    shares = latest.shares if latest and not run.dormant else ()
    use = call.core[GpuUseTracker].counted(latest).gpu_use if latest else None
    forecast = call.core[Explanations].of(run)
    # Command lines and paths can hold secrets, so only the owner and admins see them.
    private = run.owner == call.principal.person.id or call.principal.admin
    return {
        "id": run.id,
        "name": request.name,
        "kind": request.kind,
        "user": run.user,
        "team": run.grant.team,
        "project": run.grant.project,
        "compute": run.grant.compute,
        "image": run.grant.image,
        "pool": run.grant.pool,
        "state": run.state,
        "reason": forecast.reason if private else _public_reason(forecast.reason, run.attempts[-2:], forecast.awaited),
        "waiting_for": forecast.awaited,
        "waiting_for_limit": forecast.limit,
        "cancelled_by": run.cancelled_by if run.state is State.CANCELLED or run.progress else None,
        "exit_code": run.exit_code,
        "restarts": run.restarts,
        "nodes": [share.node for share in shares],
        "slots": [uuid for share in shares for uuid in share.slots],
        "gpueq": number(sum(share.gpueq for share in shares) if shares else run.grant.gpueq),
        "cost": money(_cost(run)),
        "tasks_cost": None,
        "submitted_at": timestamp(run.submitted_at),
        "started_at": None if run.dormant else optional_timestamp(run.started_at),
        "ended_at": optional_timestamp(run.ended_at),
        "run_seconds": run.run_seconds(time.time()),
        "waiting_since": optional_timestamp(run.waiting_since),
        "estimated_start": optional_timestamp(forecast.start),
        "node_count": shape.nodes,
        "gpus": shape.gpus.count,
        "gpu_model": shape.gpus.model,
        "cpus": cores(shape.millicpus),
        "memory": shape.memory,
        "time": run.grant.time,
        "total_time": run.total_time,
        "tasks": _tasks_view(request.tasks),
        "slurm": _slurm_view(request, private),
        "after": str(run.awaiting) or None,
        "begin": optional_timestamp(request.begin),
        "held": bool(run.hold),
        "foreground": request.attachment is not Attachment.NONE,
        "requeue": request.requeue,
        "comment": request.comment,
        "qos": request.qos,
        "account": request.account,
        "only_nodes": list(request.only_nodes),
        "avoid_nodes": list(request.avoid_nodes),
        "preemptible": request.preemptible,
        "publish": list(request.publish),
        "array": str(request.array) if request.array else None,
        "array_left": str(run.progress.unmade) if run.progress else None,
        "array_at_once": request.array.at_once if request.array else None,
        "array_id": run.task.id if run.task else None,
        "array_index": run.task.index if run.task else None,
        "script": request.script_path if private else None,
        "command": list(request.command) if private else None,
        "folder": request.folder if private else None,
        "shipment": _upload_view(call, run) if private else None,
        "redirects": _redirects_view(request.redirects) if private and request.redirects else None,
        "gpu_utilization": use.utilization and round(use.utilization, 1) if use else None,
        "gpu_peak_memory": use.peak_memory if use else None,
        "idle_since": optional_timestamp(call.core[IdleReaper].idle_since(run)),
        "kept_until": optional_timestamp(run.attempt.kept_until if run.attempt else None),
        "attempts": _attempt_views(run, private),
    }


async def views_with_costs(call: Context, runs: Sequence[Run]) -> list[RunView]:
    """Return runs as `run_view` does, and each array with what its tasks have cost if the database answers."""
    views = {run.id: run_view(call, run) for run in runs}
    with suppress(Unavailable):
        for array, cost in (await call.core[Browsing].array_costs([run for run in runs if run.progress])).items():
            views[array]["tasks_cost"] = money(cost)
    return list(views.values())


def pending_groups(call: Context, runs: Sequence[Run]) -> list[PendingGroupView]:
    """Group the pending runs that are alike and wait for the same thing. Any other run is a group of its own."""
    groups: dict[object, PendingGroupView] = {}
    for run in runs:
        key: object = run.id
        if run.state is State.PENDING and not (run.attempts or run.task or run.progress):
            forecast = call.core[Explanations].of(run)
            key = _GROUP_KEY(run), forecast.awaited, forecast.limit
        if group := groups.get(key):
            group["ids"].append(run.id)
            group["names"].append(run.request.name)
        else:
            groups[key] = PendingGroupView(run=run_view(call, run), ids=[], names=[])
    return list(groups.values())


def _upload_view(call: Context, run: Run) -> UploadView | None:
    if not (upload := run.request.shipment):
        return None
    kept = call.core[Uploads].keeps_outputs(run)
    return {"folder": upload.folder, "host": upload.host, "kept": kept, "remark": run.remark}


def _public_reason(reason: str, attempts: Sequence[Attempt], awaited: Awaited | None = None) -> str:
    """Return a reason as other users may see it.

    It leaves out the payer's balance, and the engine's own messages, which can name the run's paths and programs.
    """
    if awaited is Awaited.CREDITS:
        return "Waiting for credits."
    for outcome in filter(None, (attempt.outcome for attempt in attempts)):
        for words in filter(None, (outcome.detail, outcome.remark)):
            reason = reason.replace(f" {words.strip()}", "")
    return reason


def _tasks_view(tasks: Tasks) -> TasksView:
    return {"count": tasks.count, "per_node": tasks.per_node, "cpus": tasks.cpus, "gpus": tasks.gpus}


def _slurm_view(request: Request, private: bool) -> SlurmView | None:
    if not (sizing := request.sizing):
        return None
    return {
        "gpus_in_all": request.gpus.count if sizing.gpus_in_all else None,
        "cpus_per_gpu": sizing.cpus_per_gpu,
        "least_cpus": sizing.least_millicpus // CORE or None,
        "memory_per_cpu": None if request.memory else sizing.memory_per_cpu,
        "memory_per_gpu": None if request.memory else sizing.memory_per_gpu,
        "exclusive": sizing.whole_nodes,
        "mail_to": list(request.mail.to) if request.mail and private else [],
        "mail_on": list(request.mail.events) if request.mail else [],
    }


def _redirects_view(files: Redirects) -> RedirectsView:
    return {"stdout": files.stdout, "stderr": files.stderr, "stdin": files.stdin}


@dataclass(frozen=True, slots=True)
class _Pages:
    """A run's pages of earlier attempts. They never change, so their digests serve as a cache key."""

    digests: tuple[str, ...]
    attempts: tuple[Attempt, ...] = field(compare=False)  # all of the run's, the unpaged ones too

    @property
    def paged(self) -> tuple[Attempt, ...]:
        return self.attempts[: ATTEMPTS_A_PAGE * len(self.digests)]


def _cost(run: Run) -> int:
    earlier = _paged_cost(_Pages(run.attempt_pages, run.attempts)) if run.attempt_pages else 0
    return earlier + sum(cost_so_far(attempt, time.time()) for attempt in run.unpaged_attempts)


def _attempt_views(run: Run, private: bool) -> list[AttemptView]:
    earlier = _paged_views(_Pages(run.attempt_pages, run.attempts), private) if run.attempt_pages else []
    return earlier + [_attempt_view(attempt, private) for attempt in run.unpaged_attempts]


@lru_cache(maxsize=64)
def _paged_cost(pages: _Pages) -> int:
    return sum(cost_so_far(attempt, time.time()) for attempt in pages.paged)


@lru_cache(maxsize=512)
def _paged_views(pages: _Pages, private: bool) -> list[AttemptView]:
    *earlier, _ = pages.digests
    views = _paged_views(_Pages(tuple(earlier), pages.attempts), private) if earlier else []
    return views + [_attempt_view(attempt, private) for attempt in pages.paged[len(views) :]]


def _attempt_view(attempt: Attempt, private: bool) -> AttemptView:
    outcome, reason = attempt.outcome, attempt.ending.reason if attempt.ending else None
    return {
        "number": attempt.id.number,
        "nodes": [share.node for share in attempt.shares],
        "started_at": optional_timestamp(attempt.started_at),
        "ended_at": timestamp(outcome.at) if outcome else None,
        "run_seconds": attempt.run_seconds(time.time()),
        "state": attempt.ending.state if attempt.ending else None,
        "cause": outcome.cause if outcome else None,
        "exit_code": outcome.exit_code if outcome else None,
        "signal": outcome.signal if outcome else None,
        "reason": reason if private else reason and _public_reason(reason, [attempt]),
        "held_up_seconds": outcome.held_up if outcome else 0,
        "cpu_seconds": outcome.cpu_seconds if outcome else None,
        "peak_memory": outcome.peak_memory if outcome else None,
        "cpu_ids": list(attempt.cpu_ids),
        "steps": [_step_view(step) for step in attempt.steps],
    }


def _step_view(step: Step) -> StepView:
    return {
        "id": step.id,
        "name": step.name,
        "tasks": step.tasks,
        "cpus": step.cpus,
        "started_at": timestamp(step.started_at),
        "ended_at": optional_timestamp(step.ended_at),
        "exit_code": step.exit_code,
        "signal": step.signal,
        "out_of_memory": step.out_of_memory,
        "peak_memory": step.peak_memory,
    }
