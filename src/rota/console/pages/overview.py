"""The page that a lab keeps open, and the page of one node."""

import asyncio
import heapq
import math
import time
from functools import partial

from markupsafe import Markup
from starlette.background import BackgroundTask
from starlette.responses import Response

from rota.api.context import Context
from rota.api.views import run_view
from rota.console import board
from rota.console.answers import is_refresh
from rota.console.drawings.timeline import Span, timeline
from rota.console.site import Site
from rota.console.visits import Routes, Visit
from rota.console.wording import seconds
from rota.model.people import Person, Principal
from rota.model.states import State

routes = Routes()

_ANYONE = Principal(Person(0, ""))  # the board is shared, so it has only what everyone may see
_SHARED_FOR = 3
_OWN, _WAITING, _RUNNING = 3, 8, 16  # how many runs of each are shown


@routes.get("/")
async def overview(visit: Visit) -> Response:
    drawn = await visit.site.board.get(partial(_board, visit.site), _SHARED_FOR if is_refresh(visit.request) else 0)
    own = [run for run in visit.control.live if run.owner == visit.principal.person.id and not run.task]
    own.sort(key=lambda run: (bool(run.awaiting or run.hold), run.state is not State.PENDING, -run.grant.gpueq))
    shown = [run_view(visit, run) for run in own[:_OWN]]
    response = visit.page("overview.html", board=Markup(drawn), own=shown, more=len(own) - len(shown))
    if not is_refresh(visit.request):
        response.background = BackgroundTask(visit.control.browsing.read_ahead)
    return response


@routes.get("/pools/{pool}/nodes/{name}")
async def node(visit: Visit) -> Response:
    pool = visit.control.pools.with_node(visit.name, visit.request.path_params["pool"]).pool.name
    machines = board.machines(visit.control, time.time())
    machine = next(each for each in machines if (each.pool, each.node.name) == (pool, visit.name))
    return visit.page("node.html", machine=machine, runs=[run_view(visit, run) for run in machine.runs[:100]])


async def _board(site: Site) -> str:
    control, now = site.control, time.time()
    anyone, machines = Context(control, site.server, _ANYONE), board.machines(control, now)
    pending = [run for run in control.live if run.state is State.PENDING or run.unadmitted]
    running = [run for run in control.live if run.attempt and run.state is not State.PENDING]
    first = heapq.nsmallest(_WAITING, pending, key=lambda run: control.queue.claim_of(run.id) is None)
    waiting = sorted((run_view(anyone, run) for run in first), key=lambda view: view["estimated_start"] or "never")
    spans = [
        Span(run, run.started_at or now, board.ends_at(run))
        for run in heapq.nsmallest(_RUNNING, running, key=lambda run: board.ends_at(run) or math.inf)
    ]
    for view in waiting:
        if view["estimated_start"]:
            start = max(seconds(view["estimated_start"]), now)
            spans.append(Span(control.live[view["id"]], start, view["time"] and start + view["time"], planned=True))
    values = {
        "machines": machines,
        "totals": board.totals(machines),
        "troubles": {state.pool.name: state.trouble for state in control.pools if state.trouble},
        "running": len(running),
        "people": len({run.owner for run in running}),
        "pending": len(pending),
        "waiting": waiting,
        "timeline": timeline(spans, now),
        "left_out": max(len(running) - _RUNNING, 0),
    }
    return await asyncio.to_thread(site.templates.render, "board.html", **values)
