"""Routes that list runs, however many there are."""

import asyncio
import json
from collections.abc import AsyncIterator
from operator import attrgetter
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from typing_extensions import TypedDict

from rota.api.context import Call, Context, Id, Json, PageSize
from rota.api.routing import LazyRoute
from rota.api.views import RunView, run_view
from rota.formats.queries import TypedSearch
from rota.model.errors import BadInput
from rota.model.runs import Run
from rota.model.states import State

router = APIRouter(tags=["runs"], route_class=LazyRoute)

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


class Listing(TypedDict):
    runs: list[RunView]
    left_out: int


class Crowd(TypedDict):
    """A run, and later ones that wait for the same thing, with the same user, pool, account, qos, size and time."""

    run: RunView
    ids: list[int]
    names: list[str]


@router.get("/runs", response_model=Listing)
async def list_live(
    call: Call,
    user: User = None,
    waiting: Annotated[int | None, Query(ge=0, description="List at most this many pending runs.")] = None,
) -> StreamingResponse:
    """The runs that have not ended, oldest first."""
    await call.control.scheduler.settled()
    runs, left_out = call.control.runs.listed(_owner(call, user), waiting)
    return StreamingResponse(_in_pieces(call, runs, left_out), media_type=Json.media_type)


@router.get("/history", response_model=list[RunView])
async def list_ended(call: Call, user: User = None, array: Id = None, before: Id = None, limit: PageSize = 100) -> Json:
    """Ended runs, newest first. For the next page, give the last id as `before`."""
    runs = await call.control.runs.history(_owner(call, user), array, before, limit)
    return Json([run_view(call, run) for run in runs])


@router.post("/runs/search", response_model=list[RunView])
async def search(call: Call, wanted: TypedSearch, after: Id = None, limit: PageSize = 100) -> Json:
    """Live and ended runs, oldest first. For the next page, give the last id as `after`."""
    search = wanted.read()
    await call.control.scheduler.settled()
    return Json([run_view(call, run) for run in await call.control.searches.page(search, after or 0, limit)])


@router.post("/runs/crowds", response_model=list[Crowd])
async def list_crowds(call: Call, wanted: TypedSearch) -> Json:
    """The runs that have not ended, in brief. It goes by `users`, `names`, `pools` and `teams`."""
    search = wanted.read()
    if search.runs or search.since is not None or search.until is not None:
        raise BadInput("Only /runs/search takes runs, since and until.")
    await call.control.scheduler.settled()
    crowds: dict[object, Crowd] = {}
    for run in call.control.searches.live(search):
        kind: object = run.id
        if run.state is State.PENDING and not (run.attempts or run.task or run.progress):
            forecast = call.control.explanations.of(run)
            kind = _CROWD(run), forecast.awaited, forecast.limit
        if crowd := crowds.get(kind):
            crowd["ids"].append(run.id)
            crowd["names"].append(run.request.name)
        else:
            crowds[kind] = Crowd(run=run_view(call, run), ids=[], names=[])
    return Json(list(crowds.values()))


async def _in_pieces(call: Context, runs: list[Run], left_out: int) -> AsyncIterator[str]:
    """So that a long queue takes little memory, and others are served meanwhile. `rota ls` prints it as it is."""
    yield '{"runs": ['
    comma = ""
    for at in range(0, len(runs), _AT_A_TIME):
        still_live = filter(None, (call.control.live.get(run.id) for run in runs[at : at + _AT_A_TIME]))
        if views := [run_view(call, run) for run in still_live]:
            yield comma + json.dumps(views, check_circular=False)[1:-1]
            comma = ", "
        await asyncio.sleep(0)
    yield f'], "left_out": {left_out}}}'


def _owner(call: Call, user: str | None) -> int | None:
    return None if user is None else call.control.directory.person(user, past=True).id
