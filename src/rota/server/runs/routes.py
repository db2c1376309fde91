"""Routes that submit, control and list runs, and the bodies that they take."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from datetime import timedelta, timezone
from typing import Annotated, Literal

from fastapi import Body, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from rota.model.errors import BadInput
from rota.model.requests import Dependencies, RunRef
from rota.model.runs import Run, Search
from rota.model.sizes import MAX_BATCH, MAX_TASKS
from rota.model.units import parse_count
from rota.server.http.context import Call, Context, Id, PageSize, RunName
from rota.server.http.replies import Json, cores, optional_timestamp
from rota.server.http.routing import api_router
from rota.server.people.directory import Directory
from rota.server.runs import receipts
from rota.server.runs.changes import Change, Changes, NewTime
from rota.server.runs.search import Searches
from rota.server.runs.service import Runs
from rota.server.runs.submit.fields import MAX_COMMENT, one_line, parse_moment, read_field
from rota.server.runs.submit.parsing import Submission
from rota.server.runs.views import pending_groups, run_view, views_with_costs
from rota.server.scheduler.service import Scheduler
from rota.wire.runs import BatchRunView, DryRunView, PendingGroupView, RefusalView, RunListView, RunView, SubmittedView

Names = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=MAX_BATCH)]
_Moment = Annotated[str | None, Field(max_length=100, examples=["now-2hours", "today", "2030-01-20T12:34"])]


class _Timed(BaseModel):
    """A body with times in it, which are read in the caller's time zone."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    utc_offset: int | None = Field(None, gt=-86400, lt=86400, description="In seconds, of the clock that is meant.")

    def moment(self, text: str | None, past: bool) -> float | None:
        zone = None if self.utc_offset is None else timezone(timedelta(seconds=self.utc_offset))
        return None if text is None else parse_moment(text, time.time(), zone, past)


class TypedSearch(_Timed):
    """A search for runs. A run must match every field that is given, by any one of the field's values."""

    runs: Names = Field([], description="Ids. An array brings its tasks, and a task its array.")
    users: Names = Field([])
    names: Names = Field([])
    pools: Names = Field([], description="Names or aliases.")
    teams: Names = Field([], description="Names or aliases.")
    since: _Moment = Field(None, description="It had not ended before this.")
    until: _Moment = Field(None, description="It had been submitted by this.")

    def read(self) -> Search:
        since, until = self.moment(self.since, past=True), self.moment(self.until, past=True)
        refs = [RunRef.parse(name) for name in self.runs]
        return Search(refs, self.users, self.names, self.pools, self.teams, since, until)


class TypedChange(_Timed):
    """A change to a run. A field that is left out stays as it is."""

    name: str | None = None
    comment: str | None = None
    time: str | None = Field(None, examples=["2h", "+30m", "none"], description="Counted from its start.")
    at_once: str | None = Field(None, description="How many of an array's tasks may run at once; 0 for any number.")
    after: str | None = Field(None, description="In place of its dependencies; empty for none.")
    begin: _Moment = None

    def read(self) -> Change:
        return Change(
            name=read_field("The name", _name, self.name),
            comment=read_field("The comment", lambda text: one_line(text, MAX_COMMENT), self.comment),
            time=read_field("The time limit", NewTime.parse, self.time),
            at_once=read_field("The cap on tasks", lambda text: parse_count(text, 0, MAX_TASKS), self.at_once),
            after=Dependencies() if self.after == "" else read_field("The dependency", Dependencies.parse, self.after),
            begin=self.moment(self.begin, past=False),
        )


def _name(text: str) -> str:
    if not (name := one_line(text)):
        raise BadInput("it cannot be empty.")
    return name


router = api_router("runs")


_RUNS_PER_CHUNK = 250
User = Annotated[str | None, Query(description="Only this person's runs.")]


@router.post("/runs", status_code=201, response_model=SubmittedView)
async def submit(call: Call, submission: Submission) -> Json:
    """Queue a run. It is on disk before the reply is sent."""
    run, warnings = await receipts.submit(call.core, call.principal, receipts.parse(submission))
    return Json(SubmittedView(run=run_view(call, run), notes=receipts.notes(call.core, run), warnings=warnings), 201)


@router.post("/runs/rehearse", operation_id="rehearse", response_model=DryRunView)
async def dry_run(call: Call, submission: Submission) -> Json:
    """Say when a run would start, or refuse it as a submit would. Nothing is queued."""
    run, warnings = receipts.dry_run(call.core, call.principal, receipts.parse(submission))
    forecast, shape = await call.core[Scheduler].estimate(run), run.grant.shape
    return Json(
        DryRunView(
            id=run.id,
            pool=run.grant.pool,
            nodes=shape.nodes,
            cpus=cores(shape.millicpus),
            reason=forecast.reason,
            estimated_start=optional_timestamp(forecast.start),
            warnings=warnings,
        )
    )


@router.post("/runs/batch", status_code=201, response_model=list[BatchRunView])
async def submit_batch(call: Call, submissions: Annotated[list[Submission], Body(max_length=MAX_BATCH)]) -> Json:
    """Queue several runs: all of them, or none."""
    queued = await receipts.submit_batch(call.core, call.principal, submissions)
    return Json([{**run_view(call, run), "warnings": warnings} for run, warnings in queued], 201)


@router.post("/runs/batch/cancel", response_model=list[RefusalView])
async def cancel_batch(call: Call, names: Annotated[Names, Body()]) -> Json:
    """Cancel several runs, and return the refusals. A refusal does not keep the other runs from ending."""
    refused = await call.core[Runs].cancel_many(call.principal, [RunRef.parse(name) for name in names])
    return Json([RefusalView(run=str(ref), error=error.code, message=str(error)) for ref, error in refused.items()])


@router.post("/runs/cancel", response_model=list[int])
async def cancel_own(call: Call) -> Json:
    """Cancel all the caller's runs, and return their ids."""
    return Json([run.id for run in await call.core[Runs].cancel_own(call.principal)])


@router.get("/runs/{name}", response_model=RunView)
async def show(
    call: Call,
    name: RunName,
    wait: Annotated[float, Query(ge=0, le=300, description="Wait up to this many seconds for it to end.")] = 0,
) -> Json:
    """Return one run, with the reason for its state."""
    run = await call.core[Runs].wait(RunRef.parse(name), wait)
    if not run.progress:
        return await _latest_view(call, run)
    await call.core[Scheduler].settled()
    return Json((await views_with_costs(call, [call.core.live[run.id]]))[0])


@router.patch("/runs/{name}", response_model=RunView)
async def change_run(call: Call, name: RunName, change: TypedChange) -> Json:
    """Change a run that has not ended. A new time limit must be within its owner's limits and credits."""
    return await _latest_view(call, await call.core[Changes].apply(call.principal, RunRef.parse(name), change.read()))


@router.post("/runs/{name}/cancel", response_model=RunView)
async def cancel(call: Call, name: RunName, force: bool = False) -> Json:
    """End a run: TERM, the grace period, then KILL. With `force`, an admin frees its slots at once."""
    return await _latest_view(call, await call.core[Runs].cancel(call.principal, RunRef.parse(name), force))


@router.post("/runs/{name}/hold", response_model=RunView)
async def hold(call: Call, name: RunName) -> Json:
    """Keep a waiting run from starting."""
    return await _latest_view(call, await call.core[Runs].hold(call.principal, RunRef.parse(name)))


@router.post("/runs/{name}/release", response_model=RunView)
async def release(call: Call, name: RunName) -> Json:
    """Let a held run start."""
    return await _latest_view(call, await call.core[Runs].release(call.principal, RunRef.parse(name)))


@router.post("/runs/{name}/requeue", response_model=RunView)
async def requeue(call: Call, name: RunName, hold: bool = False) -> Json:
    """Give a running or ended run a new attempt under the same id. With `hold`, it waits to be released."""
    return await _latest_view(call, await call.core[Runs].requeue(call.principal, RunRef.parse(name), hold))


@router.get("/runs", response_model=RunListView)
async def list_live(
    call: Call,
    user: User = None,
    waiting: Annotated[int | None, Query(ge=0, description="How many waiting runs, from the next to start.")] = None,
    order: Annotated[Literal["id", "start"], Query(description="`start` puts those last, in that order.")] = "id",
) -> StreamingResponse:
    """List the runs that have not ended, oldest first."""
    await call.core[Scheduler].settled()
    if waiting is None and order == "id":
        runs, left_out = call.core[Runs].listed(_owner(call, user), None)
    else:
        most = len(call.core.live) if waiting is None else waiting
        others, next_up, left_out = call.core[Searches].queue(_owner(call, user), most)
        runs = [*others, *next_up] if order == "start" else sorted([*others, *next_up], key=lambda run: run.id)
    return StreamingResponse(_run_list_chunks(call, runs, left_out), media_type=Json.media_type)


@router.get("/history", response_model=list[RunView])
async def list_ended(call: Call, user: User = None, array: Id = None, before: Id = None, limit: PageSize = 100) -> Json:
    """List ended runs, newest first. For the next page, give the last id as `before`."""
    runs = await call.core[Runs].history(_owner(call, user), array, before, limit)
    return Json([run_view(call, run) for run in runs])


@router.post("/runs/search", response_model=list[RunView])
async def search(call: Call, wanted: TypedSearch, after: Id = None, limit: PageSize = 100) -> Json:
    """Find live and ended runs, oldest first. For the next page, give the last id as `after`."""
    search = wanted.read()
    await call.core[Scheduler].settled()
    return Json([run_view(call, run) for run in await call.core[Searches].page(search, after or 0, limit)])


@router.post("/runs/crowds", response_model=list[PendingGroupView])
async def list_crowds(call: Call, wanted: TypedSearch) -> Json:
    """List the runs that have not ended, with similar pending runs grouped.

    It filters by `users`, `names`, `pools` and `teams`.
    """
    search = wanted.read()
    if search.runs or search.since is not None or search.until is not None:
        raise BadInput("Only /runs/search takes runs, since and until.")
    await call.core[Scheduler].settled()
    return Json(pending_groups(call, call.core[Searches].live(search)))


async def _run_list_chunks(call: Context, runs: list[Run], left_out: int) -> AsyncIterator[str]:
    """Yield a RunListView as chunks of JSON, which `rota ls` prints unchanged.

    In chunks, a long queue takes little memory, and other requests are served in between.
    """
    yield '{"runs": ['
    comma = ""
    for at in range(0, len(runs), _RUNS_PER_CHUNK):
        still_live = filter(None, (call.core.live.get(run.id) for run in runs[at : at + _RUNS_PER_CHUNK]))
        if views := [run_view(call, run) for run in still_live]:
            yield comma + json.dumps(views, check_circular=False)[1:-1]
            comma = ", "
        await asyncio.sleep(0)
    yield f'], "left_out": {left_out}}}'


def _owner(call: Call, user: str | None) -> int | None:
    return None if user is None else call.core[Directory].person(user, past=True).id


async def _latest_view(call: Call, run: Run) -> Json:
    """Return the run's current view, once the scheduler has considered it."""
    if run.unadmitted:
        await call.core[Scheduler].settled()
    return Json(run_view(call, call.core.live[run.id]))
