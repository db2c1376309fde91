"""Routes that submit and control runs.

Routes that list runs, however many there are.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from operator import attrgetter
from typing import Annotated

from fastapi import APIRouter, Body, Query
from fastapi.responses import StreamingResponse

from rota.model.dependencies import RunRef
from rota.model.errors import BadInput
from rota.model.runs import Run
from rota.model.sizes import MAX_BATCH
from rota.model.states import State
from rota.model.words import format_credits, format_duration
from rota.server.features.notifications.service import Notifications
from rota.server.http.context import Call, Context, Id, Json, PageSize, RunName
from rota.server.http.routing import LazyRoute
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import HOUR, cost
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.pricing import Pricing
from rota.server.runs.changes import Changes
from rota.server.runs.explanations import Explanations
from rota.server.runs.search import Searches
from rota.server.runs.service import Runs
from rota.server.runs.submit.changes import Names, TypedChange, TypedSearch
from rota.server.runs.submit.grants import cautions, memory_warnings, time_warnings
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submissions, Submit
from rota.server.runs.views import cores, optional_timestamp, run_view
from rota.server.scheduler.service import Scheduler
from rota.wire.runs import BatchRunView, DryRunView, PendingGroupView, RefusalView, RunListView, RunView, SubmittedView

router = APIRouter(tags=["runs"], route_class=LazyRoute)

_LONG_RUN = 7 * 86400
# The fields of a request that Rota's own options fill in.
_OPTIONS = (
    *("name", "pool", "compute", "image", "team", "project", "gpus", "millicpus", "memory", "nodes", "time", "array"),
    *("after", "retries", "mounts", "secrets", "publish", "spill", "preemptible"),
)


@router.post("/runs", status_code=201, response_model=SubmittedView)
async def submit(call: Call, submission: Submission) -> Json:
    """Queue a run. It is on disk by the time this answers."""
    wanted, warnings = _read(submission)
    first_new = call.core.live.next_id
    (run,) = await call.core[Submissions].submit(call.principal, [wanted])
    warnings += [*_grant_warnings(call, run, wanted, submission), *_key_warnings(run, wanted, first_new)]
    return Json(SubmittedView(run=run_view(call, run), notes=_notes(call, run), warnings=warnings), 201)


@router.post("/runs/rehearse", response_model=DryRunView)
async def dry_run(call: Call, submission: Submission) -> Json:
    """Say when a run would start, or refuse it as a submit would. Nothing is queued."""
    wanted, warnings = _read(submission)
    run = call.core[Submissions].dry_run(call.principal, wanted)
    warnings += _grant_warnings(call, run, wanted, submission)
    forecast, shape = await call.core[Scheduler].estimate(run), run.grant.shape
    return Json(
        DryRunView(
            id=run.id,
            pool=run.grant.pool,
            nodes=shape.nodes,
            cpus=cores(shape.millicpus),
            reason=forecast.reason,
            estimated_start=optional_timestamp(forecast.start and max(forecast.start, run.request.begin or 0)),
            warnings=warnings,
        )
    )


@router.post("/runs/batch", status_code=201, response_model=list[BatchRunView])
async def submit_batch(call: Call, submissions: Annotated[list[Submission], Body(max_length=MAX_BATCH)]) -> Json:
    """Queue several runs: all of them, or none."""
    batch, warnings = [], []
    for number, submission in enumerate(submissions, 1):
        try:
            wanted, said = _read(submission)
        except BadInput as error:
            raise type(error)(f"Job {number} of the batch: {error}") from None
        batch.append(wanted)
        warnings.append(said)
    first_new = call.core.live.next_id
    runs = await call.core[Submissions].submit(call.principal, batch)
    for run, wanted, submission, said in zip(runs, batch, submissions, warnings, strict=True):
        said.extend([*_grant_warnings(call, run, wanted, submission), *_key_warnings(run, wanted, first_new)])
    return Json([{**run_view(call, run), "warnings": said} for run, said in zip(runs, warnings, strict=True)], 201)


@router.post("/runs/batch/cancel", response_model=list[RefusalView])
async def cancel_batch(call: Call, names: Annotated[Names, Body()]) -> Json:
    """Cancel several runs. The answer has those that were refused, which do not keep the rest from ending."""
    refused = await call.core[Runs].cancel_many(call.principal, [RunRef.parse(name) for name in names])
    return Json([RefusalView(run=str(ref), error=error.code, message=str(error)) for ref, error in refused.items()])


@router.post("/runs/cancel", response_model=list[int])
async def cancel_own(call: Call) -> Json:
    """Cancel all the caller's runs, and give their ids."""
    return Json([run.id for run in await call.core[Runs].cancel_own(call.principal)])


@router.get("/runs/{name}", response_model=RunView)
async def show(
    call: Call,
    name: RunName,
    wait: Annotated[float, Query(ge=0, le=300, description="Wait up to this many seconds for it to end.")] = 0,
) -> Json:
    """One run, with the reason for its state."""
    return await _current(call, await call.core[Runs].wait(RunRef.parse(name), wait))


@router.patch("/runs/{name}", response_model=RunView)
async def change_run(call: Call, name: RunName, change: TypedChange) -> Json:
    """Change a run that has not ended. A new time limit must be within its owner's limits and credits."""
    return await _current(call, await call.core[Changes].apply(call.principal, RunRef.parse(name), change.read()))


@router.post("/runs/{name}/cancel", response_model=RunView)
async def cancel(call: Call, name: RunName, force: bool = False) -> Json:
    """End a run: TERM, the grace period, then KILL. With `force`, an admin frees its slots at once."""
    return await _current(call, await call.core[Runs].cancel(call.principal, RunRef.parse(name), force))


@router.post("/runs/{name}/hold", response_model=RunView)
async def hold(call: Call, name: RunName) -> Json:
    """Keep a waiting run from starting."""
    return await _current(call, await call.core[Runs].hold(call.principal, RunRef.parse(name)))


@router.post("/runs/{name}/release", response_model=RunView)
async def release(call: Call, name: RunName) -> Json:
    """Let a held run start."""
    return await _current(call, await call.core[Runs].release(call.principal, RunRef.parse(name)))


@router.post("/runs/{name}/requeue", response_model=RunView)
async def requeue(call: Call, name: RunName, hold: bool = False) -> Json:
    """Give a running or ended run a new attempt under the same id. With `hold`, that waits to be released."""
    return await _current(call, await call.core[Runs].requeue(call.principal, RunRef.parse(name), hold))


def _read(submission: Submission) -> tuple[Submit, list[str]]:
    request, payload, warnings, unheeded = read_submission(submission)
    return Submit(request, payload, submission.key, unheeded), warnings


def _grant_warnings(call: Call, run: Run, wanted: Submit, submission: Submission) -> list[str]:
    """Those that depend on the pool and the size that it was given."""
    pools, warnings = call.core[Pools], list[str]()
    if not (run.grant.pool in pools and pools[run.grant.pool].engine.abilities.takes_sbatch_options):
        warnings += [*wanted.unheeded.warnings, *call.core[Notifications].unheeded(run)]
    if run.grant.pool in pools and pools[run.grant.pool].pool.engine != "local":
        named = (name for name in ("HOME", "USER", "LOGNAME") if name in submission.env)
        warnings += [f"--env {name} is ignored: pool {run.grant.pool} has its own." for name in named]
    if submission.slurm:
        warnings += memory_warnings(wanted.request, run.grant.shape)
    return warnings + time_warnings(wanted.request, run.grant)


def _key_warnings(run: Run, wanted: Submit, first_new: int) -> list[str]:
    """Warn if the key found an earlier run, which had asked for something else."""
    if run.id >= first_new:
        return []
    had, asked = run.request, wanted.request
    if (had.command, had.script_path) != (asked.command, asked.script_path):
        return [f"Nothing new was submitted: run {run.id} already has this key, with another command."]
    if any(getattr(had, name) != getattr(asked, name) for name in _OPTIONS):
        return [f"Nothing new was submitted: run {run.id} already has this key, with other options."]
    return []


async def _current(call: Call, run: Run) -> Json:
    if run.unadmitted:
        await call.core[Scheduler].settled()
    return Json(run_view(call, call.core.live[run.id]))


def _notes(call: Call, run: Run) -> list[str]:
    grant = run.grant
    who = f"Each task of array {run.id}" if run.progress else f"Run {run.id}"
    time = f"for up to {format_duration(grant.time)}" if grant.time else "with no time limit"
    notes = [f"{who} gets {grant.shape} in pool {grant.pool}, {time}.", *cautions(grant)]
    if sweep := run.progress and run.request.sweep:
        notes.append(f"`rota sweep {run.id}` ranks its trials by {sweep.metric}.")
    if rate := call.core[Pricing].highest_rate(grant.pool, grant.shape):
        most = f", so {format_credits(cost(rate, grant.time))} at most" if grant.time else ""
        most += ", and its launch and teardown on top" if call.core[Pools][grant.pool].engine.abilities.rents else ""
        notes.append(f"It costs {grant.payer} {format_credits(rate)} an hour{most}.")
        left = None if run.request.time else call.core[Ledger].available(grant.payer, run.submitted_at)
        if left is not None and left < cost(rate, grant.time or _LONG_RUN):
            lasts = format_duration(max(left, 0) * HOUR / rate, 2)
            notes.append(f"With no --time it is stopped when the credits end, which at present is after about {lasts}.")
    return [f"Run {run.id} has ended. {run.reason}"] if run.state.ended and not run.attempts else notes


_AT_A_TIME = 250
# What waiting runs must have in common to be one crowd. `squeue` prints these from the first for them all.
_CROWD = attrgetter(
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

User = Annotated[str | None, Query(description="Only this person's runs.")]


@router.get("/runs", response_model=RunListView)
async def list_live(
    call: Call,
    user: User = None,
    waiting: Annotated[int | None, Query(ge=0, description="List at most this many pending runs.")] = None,
) -> StreamingResponse:
    """The runs that have not ended, oldest first."""
    await call.core[Scheduler].settled()
    runs, left_out = call.core[Runs].listed(_owner(call, user), waiting)
    return StreamingResponse(_in_pieces(call, runs, left_out), media_type=Json.media_type)


@router.get("/history", response_model=list[RunView])
async def list_ended(call: Call, user: User = None, array: Id = None, before: Id = None, limit: PageSize = 100) -> Json:
    """Ended runs, newest first. For the next page, give the last id as `before`."""
    runs = await call.core[Runs].history(_owner(call, user), array, before, limit)
    return Json([run_view(call, run) for run in runs])


@router.post("/runs/search", response_model=list[RunView])
async def search(call: Call, wanted: TypedSearch, after: Id = None, limit: PageSize = 100) -> Json:
    """Live and ended runs, oldest first. For the next page, give the last id as `after`."""
    search = wanted.read()
    await call.core[Scheduler].settled()
    return Json([run_view(call, run) for run in await call.core[Searches].page(search, after or 0, limit)])


@router.post("/runs/crowds", response_model=list[PendingGroupView])
async def list_crowds(call: Call, wanted: TypedSearch) -> Json:
    """The runs that have not ended, in brief. It goes by `users`, `names`, `pools` and `teams`."""
    search = wanted.read()
    if search.runs or search.since is not None or search.until is not None:
        raise BadInput("Only /runs/search takes runs, since and until.")
    await call.core[Scheduler].settled()
    crowds: dict[object, PendingGroupView] = {}
    for run in call.core[Searches].live(search):
        kind: object = run.id
        if run.state is State.PENDING and not (run.attempts or run.task or run.progress):
            forecast = call.core[Explanations].of(run)
            kind = _CROWD(run), forecast.awaited, forecast.limit
        if crowd := crowds.get(kind):
            crowd["ids"].append(run.id)
            crowd["names"].append(run.request.name)
        else:
            crowds[kind] = PendingGroupView(run=run_view(call, run), ids=[], names=[])
    return Json(list(crowds.values()))


async def _in_pieces(call: Context, runs: list[Run], left_out: int) -> AsyncIterator[str]:
    """So that a long queue takes little memory, and others are served meanwhile. `rota ls` prints it as it is."""
    yield '{"runs": ['
    comma = ""
    for at in range(0, len(runs), _AT_A_TIME):
        still_live = filter(None, (call.core.live.get(run.id) for run in runs[at : at + _AT_A_TIME]))
        if views := [run_view(call, run) for run in still_live]:
            yield comma + json.dumps(views, check_circular=False)[1:-1]
            comma = ", "
        await asyncio.sleep(0)
    yield f'], "left_out": {left_out}}}'


def _owner(call: Call, user: str | None) -> int | None:
    return None if user is None else call.core[Directory].person(user, past=True).id
