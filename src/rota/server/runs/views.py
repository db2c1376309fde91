"""Runs as JSON, and the times and numbers that every view has."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fractions import Fraction
from functools import lru_cache

from rota.model.credits import CREDIT
from rota.model.requests import Attachment, Redirects, Request, Tasks
from rota.model.runs import ATTEMPTS_A_PAGE, Attempt, Run, Step
from rota.model.states import Awaited, State
from rota.model.units import CORE
from rota.server.attempts.gpu_use import GpuUseTracker
from rota.server.features.reservations.idle_reaper import IdleReaper
from rota.server.features.uploads.service import Uploads
from rota.server.http.context import Context
from rota.server.quotas.credits import cost_so_far
from rota.server.runs.explanations import Explanations
from rota.wire.runs import AttemptView, RedirectsView, RunView, SlurmView, StepView, TasksView, UploadView


def run_view(call: Context, run: Run) -> RunView:
    request, shape, latest = run.request, run.grant.shape, run.latest
    shares = latest.shares if latest and not run.dormant else ()
    use = call.core[GpuUseTracker].counted(latest).gpu_use if latest else None
    forecast = call.core[Explanations].of(run)
    # Command lines can hold secrets.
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
        "reason": forecast.reason if private else _public(forecast.reason, run.attempts[-2:], forecast.awaited),
        "waiting_for": forecast.awaited,
        "waiting_for_limit": forecast.limit,
        "cancelled_by": run.cancelled_by if run.state is State.CANCELLED or run.progress else None,
        "exit_code": run.exit_code,
        "restarts": run.restarts,
        "nodes": [share.node for share in shares],
        "slots": [uuid for share in shares for uuid in share.slots],
        "gpueq": number(sum(share.gpueq for share in shares) if shares else run.grant.gpueq),
        "cost": money(sum(cost_so_far(attempt, time.time()) for attempt in run.attempts)),
        "submitted_at": timestamp(run.submitted_at),
        "started_at": None if run.dormant else optional_timestamp(run.started_at),
        "ended_at": optional_timestamp(run.ended_at),
        "estimated_start": optional_timestamp(forecast.start),
        "node_count": shape.nodes,
        "gpus": shape.gpus.count,
        "gpu_model": shape.gpus.model,
        "cpus": cores(shape.millicpus),
        "memory": shape.memory,
        "time": run.grant.time,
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
        "shipment": _shipment_view(call, run) if private else None,
        "redirects": _redirects_view(request.redirects) if private and request.redirects else None,
        "gpu_utilization": use.utilization and round(use.utilization, 1) if use else None,
        "gpu_peak_memory": use.peak_memory if use else None,
        "idle_since": optional_timestamp(call.core[IdleReaper].idle_since(run)),
        "kept_until": optional_timestamp(run.attempt.kept_until if run.attempt else None),
        "attempts": _attempt_views(run, private),
    }


def _shipment_view(call: Context, run: Run) -> UploadView | None:
    if not (shipment := run.request.shipment):
        return None
    kept = call.core[Uploads].keeps_outputs(run)
    return {"folder": shipment.folder, "host": shipment.host, "kept": kept, "remark": run.remark}


def _public(reason: str, attempts: Sequence[Attempt], awaited: Awaited | None = None) -> str:
    """Without its payer's balance, or an engine's own words, which can name its paths and programs."""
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
class _Page:
    """Earlier attempts, which never change and so are known by their digest."""

    digest: str
    attempts: tuple[Attempt, ...] = field(compare=False)


def _attempt_views(run: Run, private: bool) -> list[AttemptView]:
    views: list[AttemptView] = []
    for digest in run.attempt_pages:
        views += _page_views(_Page(digest, run.attempts[len(views) : len(views) + ATTEMPTS_A_PAGE]), private)
    return views + [_attempt_view(attempt, private) for attempt in run.unpaged_attempts]


@lru_cache(maxsize=512)
def _page_views(page: _Page, private: bool) -> list[AttemptView]:
    return [_attempt_view(attempt, private) for attempt in page.attempts]


def _attempt_view(attempt: Attempt, private: bool) -> AttemptView:
    outcome, reason = attempt.outcome, attempt.ending.reason if attempt.ending else None
    return {
        "number": attempt.id.number,
        "nodes": [share.node for share in attempt.shares],
        "started_at": optional_timestamp(attempt.started_at),
        "ended_at": timestamp(outcome.at) if outcome else None,
        "state": attempt.ending.state if attempt.ending else None,
        "cause": outcome.cause if outcome else None,
        "exit_code": outcome.exit_code if outcome else None,
        "signal": outcome.signal if outcome else None,
        "reason": reason if private else reason and _public(reason, [attempt]),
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


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="microseconds")


def optional_timestamp(at: float | None) -> str | None:
    return None if at is None else timestamp(at)


def file_timestamp(modified: float | None) -> str | None:
    """A job can give its files any time, even one that no date can express."""
    return timestamp(modified) if modified and 0 < modified < 1e11 else None


def number(value: Fraction | int) -> float:
    """Whole numbers stay integers."""
    return value.numerator if value.denominator == 1 else float(value)


def money(millionths: int) -> float:
    return millionths / CREDIT


def cores(millicpus: int) -> float:
    return millicpus / CORE if millicpus % CORE else millicpus // CORE
